//! Gives each rank its share of a dataset.

mod batches;
mod batching;
mod config;
mod cycle;
mod dealer;
mod loader;
mod look_ahead;
mod order;
mod packing;
mod permutation;
mod place;
mod position;
mod prefetch;
mod rng;
mod rounds;
mod sampler;
mod source;
mod step_size;

pub use batches::Batches;
pub use config::ShardedLoaderConfig;
pub(crate) use cycle::Cycle;
pub(crate) use dealer::{Dealer, Sizes};
pub use loader::ShardedLoader;
pub(crate) use look_ahead::LookAhead;
pub(crate) use permutation::Permutation;
pub use rng::SampleRng;
pub(crate) use rng::below;
pub use sampler::{DistributedSampler, Remainder};
pub use source::Source;
pub(crate) use source::check_unchanged;
pub(crate) use step_size::{KEEP_BATCH, StepSize};
