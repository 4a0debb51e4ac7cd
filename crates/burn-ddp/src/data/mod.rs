//! Gives each rank its share of a dataset.

mod batches;
mod config;
mod device;
mod loader;
mod order;
mod packing;
mod permutation;
mod place;
mod position;
mod prefetch;
mod rng;
mod sampler;
mod source;
mod usage;

pub use batches::Batches;
pub use config::ShardedLoaderConfig;
pub(crate) use config::check_sizes;
pub(crate) use device::{train_on, training_device};
pub use loader::ShardedLoader;
pub(crate) use permutation::Permutation;
pub use rng::SampleRng;
pub(crate) use rng::below;
pub use sampler::{DistributedSampler, Remainder};
pub use source::Source;
pub(crate) use source::check_unchanged;
pub(crate) use usage::{StartedEpochs, Usage};
