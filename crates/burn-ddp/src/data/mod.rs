//! Gives each rank its share of a dataset.

mod device;
mod loader;
mod prefetch;
mod rng;
mod sampler;

pub(crate) use device::train_on;
pub use loader::{Batches, ShardedLoader, ShardedLoaderConfig};
pub use rng::SampleRng;
pub use sampler::{DistributedSampler, Remainder};
