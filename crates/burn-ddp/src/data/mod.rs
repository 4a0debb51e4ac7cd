//! Gives each rank its share of a dataset.

mod loader;
mod prefetch;
mod rng;
mod sampler;

pub use loader::{Batches, ShardedLoader, ShardedLoaderConfig};
pub use rng::SampleRng;
pub use sampler::{DistributedSampler, Remainder};
