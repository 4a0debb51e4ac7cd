//! Gives each rank its share of a dataset.

mod config;
mod device;
mod loader;
mod order;
mod packing;
mod permutation;
mod position;
mod prefetch;
mod rng;
mod sampler;

pub use config::ShardedLoaderConfig;
pub(crate) use config::check_sizes;
pub(crate) use device::{train_on, training_device};
pub use loader::{Batches, ShardedLoader};
pub(crate) use permutation::Permutation;
pub use rng::SampleRng;
pub(crate) use rng::below;
pub use sampler::{DistributedSampler, Remainder};
