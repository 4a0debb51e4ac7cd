//! Gives each rank its share of a dataset or a stream.

mod assigner;
mod batches;
mod common;
mod config;
mod loader;
mod order;
mod packing;
mod position;
mod rounds;
mod sampler;
mod stream;
mod workers;

use burn::tensor::Device;
use burn_ddp_optim::{BatchGrowth, BatchPlan, LrScaling, LrScalingConfig};

pub use self::batches::Batches;
pub(crate) use self::common::KEEP_BATCH;
pub use self::common::Source;
pub use self::config::{ShardedLoaderConfig, StreamLoaderConfig};
pub use self::loader::ShardedLoader;
pub use self::order::SampleRng;
pub use self::sampler::{DistributedSampler, Remainder};
pub use self::stream::{Items, Stream, StreamLoader, TextLines};
use crate::Checkpointed;
use crate::error::{DdpError, Result};

/// A [`ShardedLoader`] or a [`StreamLoader`], for a loop that serves both.
///
/// ```
/// use burn_ddp::{DdpError, Loader, MicroBatch, Replica, RunConfig};
///
/// fn train<M: burn::module::Module, L: Loader>(
///     replica: &mut Replica<M>,
///     loader: &L,
///     loss: impl Fn(&M, L::Batch) -> MicroBatch,
/// ) -> Result<(), DdpError> {
///     let mut run = RunConfig::new("runs/any").with_epochs(3).init(&mut *replica, &[("loader", loader)])?;
///     for batch in run.batches(loader.cycle()) {
///         let loss = loss(replica.model(), batch?);
///         if loader.ends_step() {
///             run.step(replica, 0.1, loss)?;
///         } else {
///             replica.accumulate(loss)?;
///         }
///     }
///     run.finish(replica).map(drop)
/// }
/// ```
pub trait Loader: Checkpointed {
    /// One micro-batch. A stream's is an `Option`, because a rank's share can run out before the others'.
    type Batch;

    /// The global batch, and the steps in an epoch if the data has a length.
    fn plan(&self) -> BatchPlan;

    /// The number of epochs whose last batch has been handed out.
    fn epoch(&self) -> u64;

    /// Whether the batch just handed out is the last of its step.
    fn ends_step(&self) -> bool;

    /// Whether the batch just handed out is the last of its epoch.
    fn ends_epoch(&self) -> bool;

    /// The next epoch's batches, or after a resume the rest of the interrupted one.
    fn iter(&self) -> impl Iterator<Item = Result<Self::Batch>>;

    /// The batches of epoch after epoch, without end. [`Run::batches`](crate::Run::batches) ends them.
    fn cycle(&self) -> impl Iterator<Item = Result<Self::Batch>>;
}

/// What fitting a batch size to the memory needs of a loader.
pub(crate) trait Resizable {
    type Batch;

    fn global_batch(&self) -> Result<usize>;

    fn is_balanced(&self) -> bool;

    /// How many batches it holds besides the one in use.
    fn batches_ahead(&self) -> usize;

    /// A batch of this size. It does not move the loader.
    fn trial_batch(&self, size: usize) -> Result<Self::Batch>;

    fn resize(&mut self, batch_size: usize, most_that_fits: usize);
}

/// Each loader has the trait's methods itself, so that a program which uses only one kind need not import the trait.
macro_rules! loader_methods {
    ($loader:ident, $batch:ty, I: $($bounds:tt)+) => {
        impl<I: $($bounds)+, O: Send + 'static> $loader<I, O> {
            /// Passes every sample through `augment`, on the workers. Its random numbers depend on neither the ranks
            /// nor the workers. Call it before you take a batch: those that have been read ahead stay as they are.
            #[must_use]
            pub fn with_augmentation(
                mut self,
                augment: impl Fn(I, &mut SampleRng) -> I + Send + Sync + 'static,
            ) -> Self {
                self.core.augmentation = Some(std::sync::Arc::new(augment));
                self
            }

            /// Makes the global batch grow, and gives the learning rate schedule that goes with that. Use it in place of
            /// `schedule.init(loader.plan())`, before the run's `init`. Collective.
            ///
            /// The learning rate follows each size by the schedule's [rule](crate::ScalingRule). The schedule's steps, and a
            /// run's [`max_steps`](crate::RunConfig::with_max_steps), count steps of the first size.
            pub fn grow_batch(&mut self, growth: BatchGrowth, schedule: &LrScalingConfig) -> Result<LrScaling> {
                self.core.grow(&growth, schedule, self.plan())
            }

            /// Sets the device that the batcher gets.
            #[must_use]
            pub fn with_device(mut self, device: Device) -> Self {
                self.core.device = Some(device);
                self
            }

            /// The most samples in a micro-batch.
            pub fn batch_size(&self) -> usize {
                self.core.settings.get().batch_size
            }

            /// Whether the batch just handed out is the last of its step.
            pub fn ends_step(&self) -> bool {
                self.core.ends_step.get()
            }

            /// Whether the batch just handed out is the last of its epoch.
            pub fn ends_epoch(&self) -> bool {
                self.core.ends_epoch.get()
            }
        }

        impl<I: $($bounds)+, O: Send + 'static> Resizable for $loader<I, O> {
            type Batch = O;

            fn global_batch(&self) -> Result<usize> {
                let lacking = "only a global batch's micro-batches can be fitted: set `with_global_batch`";
                self.core.settings.get().global_batch.ok_or(DdpError::Config(lacking.into()))
            }

            fn is_balanced(&self) -> bool {
                self.core.settings.get().balance
            }

            fn batches_ahead(&self) -> usize {
                workers::BATCHES_AHEAD * self.core.settings.get().workers
            }

            fn trial_batch(&self, size: usize) -> Result<O> {
                let samples = workers::Fetched::Samples(self.trial_samples(size)?);
                Ok(self.core.batching.finish(samples, &self.core.device()))
            }

            fn resize(&mut self, batch_size: usize, most_that_fits: usize) {
                self.core.set_batch_size(batch_size);
                self.core.most_that_fits = Some(most_that_fits);
            }
        }

        impl<I: $($bounds)+, O: Send + 'static> Loader for $loader<I, O> {
            type Batch = $batch;

            fn plan(&self) -> BatchPlan {
                self.plan()
            }

            fn epoch(&self) -> u64 {
                self.epoch()
            }

            fn ends_step(&self) -> bool {
                self.ends_step()
            }

            fn ends_epoch(&self) -> bool {
                self.ends_epoch()
            }

            fn iter(&self) -> impl Iterator<Item = Result<Self::Batch>> {
                self.iter()
            }

            fn cycle(&self) -> impl Iterator<Item = Result<Self::Batch>> {
                self.cycle()
            }
        }
    };
}

loader_methods!(ShardedLoader, O, I: Send + Sync + Clone + 'static);
loader_methods!(StreamLoader, Option<O>, I: Send + 'static);

/// The batches of epoch after epoch. Once it has given a batch, its size says that there are more. That is how a run tells
/// it from one epoch's batches.
struct Cycle<I> {
    batches: I,
    has_batches: bool,
}

impl<I: Iterator> Iterator for Cycle<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        let next = self.batches.next();
        self.has_batches = next.is_some();
        next
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.has_batches.into(), None)
    }
}
