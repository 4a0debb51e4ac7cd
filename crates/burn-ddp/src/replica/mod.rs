//! One rank's copy of the model, with its optimizer.

mod alter;
mod any;
mod apply;
mod boundary;
mod core;
mod deferred;
mod ema;
mod export;
mod handle;
mod sightings;
mod state;
pub(crate) mod step;
mod together;

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ModuleMapper};
use burn::tensor::DType;
use burn_ddp_allreduce::Group;

pub(crate) use self::any::AnyCore;
pub(crate) use self::boundary::InRun;
use self::core::Core;
pub use self::ema::Ema;
pub(crate) use self::export::HeldModel;
pub use self::handle::Replica;
pub(crate) use self::sightings::Version;
pub(crate) use self::step::Guarded;
use self::step::Request;
pub use self::together::Together;
use crate::error::Result;
use crate::params::{Layout, Role};
use crate::{DdpConfig, MicroBatch, Optimizer, StepReport};

impl<M: Module> std::fmt::Debug for Replica<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Replica({:?}, step {})", self.group(), self.steps())
    }
}

impl DdpConfig {
    /// Checks that all ranks built the same model, and gives them rank 0's weights. Collective.
    ///
    /// `optimizer` is any of Burn's, or a [`FusedOptimizer`](crate::FusedOptimizer).
    pub fn init<M: Module>(
        &self,
        group: &Group,
        model: M,
        optimizer: impl Into<Optimizer>,
    ) -> Result<Replica<M>> {
        self.agree(group)?;
        Core::new(self, group, model, optimizer.into()).map(Replica::new)
    }
}

impl<M: Module> Replica<M> {
    /// The group that it trains in.
    pub fn group(&self) -> &Group {
        self.driver().comm().group()
    }

    /// The number of steps so far, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.driver().steps()
    }

    /// The dtype that the model computes in, which its inputs must have.
    pub fn dtype(&self) -> DType {
        let catalog = &self.layout().catalog;
        let first = catalog.with_role(Role::Trainable).next().expect("start-up checked that one trains");
        self.driver().config().precision.of(catalog[first].dtype)
    }

    /// Runs backward, and keeps the gradient for the next [`step`](Self::step).
    ///
    /// It does not communicate, unless gradients are sharded. Ranks need not make equally many calls.
    #[doc(alias("no_sync"))]
    pub fn accumulate(&mut self, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        self.note_next_step();
        step::accumulate(&mut [self.confirmed()?], micro_batch.into())
    }

    /// Runs backward, averages all ranks' micro-batches, and updates the weights. Collective.
    pub fn step(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<StepReport> {
        self.confirmed()?.take_step(micro_batch.into(), Request::Step(vec![lr.into()], None))
    }

    /// A [`step`](Self::step) in which `gradients` may change each averaged gradient before it is clipped.
    /// Collective.
    ///
    /// The mapper sees them as it would weights in [`change_weights`](Self::change_weights), without those
    /// that no rank had. It is not called in a step that is skipped.
    pub fn step_with(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        micro_batch: impl Into<MicroBatch>,
        gradients: &mut impl ModuleMapper,
    ) -> Result<StepReport> {
        self.confirmed()?.take_step(micro_batch.into(), Request::Step(vec![lr.into()], Some(gradients)))
    }

    /// For ranks with unequal numbers of batches: takes part with no samples in the steps that
    /// others still have, and returns once all are here, or once a step has said to stop. `lr` is
    /// called once for each such step, and the last one's report is returned. Collective.
    pub fn join<L: Into<ModuleLearningRate>>(
        &mut self,
        mut lr: impl FnMut() -> L,
    ) -> Result<Option<StepReport>> {
        let mut last = self.confirmed()?.stopping;
        while let Some(report) = self.join_step(&mut lr)? {
            last = Some(report);
        }
        Ok(last)
    }

    /// One step of [`join`](Self::join), for a loop that has more to do after each, such as saving or
    /// averaging a metric. `None` means that `join` would return, and `lr` is then not called. Collective.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::SgdConfig};
    /// # let group = burn_ddp::GroupConfig::new().init()?;
    /// # let model = LinearConfig::new(4, 1).init(&group.device().autodiff());
    /// # let mut replica = burn_ddp::DdpConfig::new().init(&group, model, SgdConfig::new().init())?;
    /// while let Some(report) = replica.join_step(|| 0.1)? {
    ///     // The calls that the other ranks make after their step, with no samples.
    ///     println!("step {}: loss {}", report.step, group.mean(0.0, 0)?);
    /// }
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn join_step<L: Into<ModuleLearningRate>>(
        &mut self,
        lr: impl FnOnce() -> L,
    ) -> Result<Option<StepReport>> {
        let request = Request::Join(Box::new(|| vec![lr().into()]));
        let core = self.confirmed()?;
        let reports = step::step(&mut [&mut *core], MicroBatch::empty(), request)?;
        let Some(report) = reports.first() else { return Ok(None) };
        Ok(Some(core.wait_for_deferred()?.unwrap_or(*report)))
    }

    /// Calls `run` with the model in inference mode and with rank 0's buffers. Collective.
    ///
    /// Ranks may run different numbers of batches. Combine their metrics after this returns. Its
    /// random numbers are its own, so evaluating does not change training.
    pub fn evaluate<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        let core = self.confirmed()?;
        core.sightings.note_evaluation(core.driver.steps(), Version::Live);
        core.run_in_inference(run)
    }

    /// The tensor bytes that this rank has received from those that hold copies of its shard.
    #[doc(hidden)]
    pub fn bytes_across_copies(&self) -> u64 {
        self.driver().comm().bytes_across_copies()
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        self.driver().layout()
    }

    /// Whether a forward pass has to gather weights.
    #[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
    pub(crate) fn gathers_weights(&self) -> bool {
        self.driver().comm().gatherer().is_some()
    }
}
