//! What the loaders of datasets and of streams have in common.

use burn_ddp_optim::BatchPlan;

use crate::error::Result;
use crate::{Checkpointed, ShardedLoader, StreamLoader};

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

/// Each loader has these methods itself, so that a program which uses only one kind need not import the trait.
macro_rules! own_methods {
    () => {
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
    };
}

impl<I: Send + Sync + Clone + 'static, O: Send + 'static> Loader for ShardedLoader<I, O> {
    type Batch = O;

    own_methods!();
}

impl<I: Send + 'static, O> Loader for StreamLoader<I, O> {
    type Batch = Option<O>;

    own_methods!();
}
