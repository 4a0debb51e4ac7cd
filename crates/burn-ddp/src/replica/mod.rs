//! One rank's copy of the model, with its optimizer.

mod export;
mod together;

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ModuleMapper, ParamGroup};
use burn::tensor::DType;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;

pub use self::export::Ema;
pub(crate) use self::export::HeldModel;
pub use self::together::Together;
use crate::error::Result;
use crate::job::clock::{self, Activity};
use crate::params::{Layout, Role};
use crate::step::{Core, CoreWith, Models, Request, Version};
use crate::update::Rates;
use crate::{DdpConfig, DeferredStep, MicroBatch, Optimizer, StepMode, StepReport};

/// A model that trains in step with the other ranks' replicas. [`DdpConfig::init`](crate::DdpConfig::init) builds it.
///
/// All ranks must call the methods marked *collective* together. While a replica lives, the first
/// SIGTERM or Ctrl-C sets [`StepReport::stop`](crate::StepReport::stop), and the second kills the process.
#[derive(derive_more::Debug)]
#[doc(alias("DistributedDataParallel", "DDP"))]
#[debug("Replica({:?}, step {})", self.group(), self.steps())]
pub struct Replica<M: Module> {
    /// Whatever changes it, or saves it, goes through [`Self::confirmed`].
    core: CoreWith<Models<M>>,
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
        Ok(Replica { core: CoreWith::new(self, group, model, optimizer.into())? })
    }
}

impl<M: Module> Replica<M> {
    /// The model, for computing a loss. For a copy to keep, take [`whole_model`](Self::whole_model).
    ///
    /// Under [`Sharding::Parameters`](crate::Sharding::Parameters) its forward passes communicate, so follow each with
    /// [`accumulate`](Self::accumulate) or [`step`](Self::step), and use
    /// [`evaluate`](Self::evaluate) for the rest.
    pub fn model(&self) -> &M {
        self.core.model.training.get()
    }

    /// Sets `stop` in every rank's report on the next step, or on the one after if that is deferred.
    pub fn request_stop(&mut self) {
        self.core.driver.stop.is_requested = true;
    }

    /// The group that it trains in.
    pub fn group(&self) -> &Group {
        self.core.driver.comm.group()
    }

    /// The number of steps so far, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.core.driver.progress.step
    }

    /// The dtype that the model computes in, which its inputs must have.
    pub fn dtype(&self) -> DType {
        let catalog = &self.layout().catalog;
        let first = catalog.with_role(Role::Trainable).next().expect("start-up checked that one trains");
        self.core.driver.comm.config().precision.of(catalog[first].dtype)
    }

    /// Runs backward, and keeps the gradient for the next [`step`](Self::step).
    ///
    /// It does not communicate, unless gradients are sharded. Ranks need not make equally many calls.
    #[doc(alias("no_sync"))]
    pub fn accumulate(&mut self, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        // The loop is done with its last step, even if confirming that step finds a fault.
        self.core.run.iter().for_each(|run| lock(&run.boundary).go_on());
        self.confirmed()?.accumulate(micro_batch.into())
    }

    /// Runs backward, averages all ranks' micro-batches, and updates the weights. Collective.
    pub fn step(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<StepReport> {
        self.take_step(lr.into(), micro_batch.into(), Request::default())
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
        self.take_step(
            lr.into(),
            micro_batch.into(),
            Request { change: Some(gradients), ..Request::default() },
        )
    }

    /// A [`step`](Self::step) whose report comes from the next call on the replica. Collective.
    ///
    /// With a [`FusedOptimizer`](crate::FusedOptimizer), the device skips or clips by
    /// itself, and the host waits only for the other ranks' hosts. So a GPU
    /// has the next forward pass to run while this step is confirmed. Any other step waits as `step` does, and only
    /// its report is late. The report's `mode` says why.
    ///
    /// [`DdpError::NonFinite`](crate::DdpError::NonFinite) leaves the weights and buffers as they were, though the
    /// step counts. A mistake of the program's, such as learning rates that differ by rank, is an error at once, as in `step`.
    /// Saving, exporting and evaluating all confirm first.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, tensor::Tensor};
    /// # let group = burn_ddp::GroupConfig::new().init()?;
    /// # let device = group.device().autodiff();
    /// # let (model, optimizer) = (LinearConfig::new(4, 1).init(&device), burn_ddp::FusedSgdConfig::new().init()?);
    /// # let mut replica = burn_ddp::DdpConfig::new().init(&group, model, optimizer)?;
    /// let mut reports = Vec::new();
    /// for _ in 0..10 {
    ///     let loss = replica.model().forward(Tensor::<2>::ones([8, 4], &device)).square().mean();
    ///     reports.extend(replica.step_deferred(0.1, loss)?.previous);
    /// }
    /// reports.extend(replica.confirm()?);
    /// assert!(reports[9].loss < reports[0].loss);
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn step_deferred(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<DeferredStep> {
        let report =
            self.take_step(lr.into(), micro_batch.into(), Request { may_defer: true, ..Request::default() })?;
        let known = (report.mode != StepMode::Deferred).then_some(report);
        let previous = std::mem::replace(&mut self.core.unread_report, known);
        Ok(DeferredStep { step: report.step, stop: report.stop, previous })
    }

    /// Waits for the last [deferred step](Self::step_deferred), and gives its report once. It starts no call of
    /// its own, so a rank may do this alone.
    pub fn confirm(&mut self) -> Result<Option<StepReport>> {
        Ok(self.confirmed()?.unread_report.take())
    }

    /// For ranks with unequal numbers of batches: takes part with no samples in the steps that
    /// others still have, and returns once all are here, or once a step has said to stop. `lr` is
    /// called once for each such step, and the last one's report is returned. Collective.
    pub fn join<L: Into<ModuleLearningRate>>(
        &mut self,
        mut lr: impl FnMut() -> L,
    ) -> Result<Option<StepReport>> {
        let mut last = self.confirmed()?.driver.stop.report;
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
        let core = self.confirmed()?;
        let request = Request { is_joining: true, may_defer: true, ..Request::default() };
        let Some(report) = core.step(MicroBatch::empty(), request, Box::new(|| lr().into()))? else {
            return Ok(None);
        };
        Ok(Some(core.await_deferred()?.unwrap_or(report)))
    }

    /// Calls `run` with the model in inference mode and with rank 0's buffers. Collective.
    ///
    /// Ranks may run different numbers of batches. Combine their metrics after this returns. Its
    /// random numbers are its own, so evaluating does not change training.
    pub fn evaluate<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        self.confirmed()?;
        self.run_in_inference(Version::Live, run)
    }

    /// Passes every weight through `mapper`, to clamp or prune it. Optimizer state stays. Collective.
    ///
    /// At every stage the mapper sees whole weights in full precision, in the model's order, under their
    /// ids. `enter_module` gets each one's whole path. All ranks continue from rank 0's result, so it may draw
    /// random numbers. If it changes a shape or a dtype, that is an error and nothing changes.
    ///
    /// ```
    /// # use burn::{module::{ModuleMapper, Param}, nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
    /// # let group = burn_ddp::GroupConfig::new().init()?;
    /// # let model = LinearConfig::new(4, 1).init(&group.device().autodiff());
    /// # let mut replica = burn_ddp::DdpConfig::new().init(&group, model, SgdConfig::new().init())?;
    /// struct Clamp(f32);
    ///
    /// impl ModuleMapper for Clamp {
    ///     fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    ///         param.map(|weight| weight.clamp(-self.0, self.0))
    ///     }
    /// }
    ///
    /// replica.change_weights(&mut Clamp(0.01))?;
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn change_weights(&mut self, mapper: &mut impl ModuleMapper) -> Result<()> {
        self.confirmed()?.change_weights(mapper)
    }

    /// Stops training `group`, as Burn's `freeze_group` does, so its dropout and batch norm also act as in
    /// inference. Its optimizer state waits for [`unfreeze`](Self::unfreeze). Collective.
    ///
    /// Checkpoints keep what these two calls did, and resuming does it again.
    pub fn freeze(&mut self, group: ParamGroup) -> Result<()> {
        self.confirmed()?.set_training(&group, false)
    }

    /// Trains `group` from the next step on, whether it was built frozen or was frozen later. Collective.
    pub fn unfreeze(&mut self, group: ParamGroup) -> Result<()> {
        self.confirmed()?.set_training(&group, true)
    }

    /// The tensor bytes that this rank has received from those that hold copies of its shard.
    #[doc(hidden)]
    pub fn bytes_across_copies(&self) -> u64 {
        self.core.driver.comm.calls.copies.as_ref().map_or(0, |copies| copies.counters().bytes)
    }

    pub(crate) fn config(&self) -> &DdpConfig {
        self.core.driver.comm.config()
    }

    /// Accumulates so many micro-batches, and then undoes all that they did. Collective.
    pub(crate) fn rehearse(
        &mut self,
        count: usize,
        mut micro_batch: impl FnMut(&M) -> Result<MicroBatch>,
    ) -> Result<()> {
        let rehearsal = self.confirmed()?.driver.begin_rehearsal()?;
        let outcome = (0..count).try_for_each(|_| self.accumulate(micro_batch(self.model())?));
        self.core.driver.end_rehearsal(rehearsal, self.core.model.training.get());
        outcome
    }

    /// What this rank will hold besides its weights and a micro-batch: its optimizer state, and on the host a
    /// checkpoint's copy of all that a step changes.
    pub(crate) fn bytes_to_come(&self) -> Result<usize> {
        let layout = self.layout();
        let names = self.core.updater.state_names().map_err(crate::DdpError::Model)?;
        let is_on_host = layout.catalog.device == burn::tensor::Device::flex();
        let averages = usize::from(self.core.average.is_some());
        let of_weight = |index: usize| {
            let states = names[index].iter().filter(|name| !name.ends_with("time")).count();
            let copies = if is_on_host { 1 + states + averages } else { 0 };
            layout.own_range(index).len() * layout.catalog[index].dtype.size() * (states + copies)
        };
        Ok(layout.catalog.with_role(Role::Trainable).map(of_weight).sum())
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        self.core.driver.comm.layout()
    }

    /// Whether a forward pass has to gather weights.
    #[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
    pub(crate) fn gathers_weights(&self) -> bool {
        self.core.driver.comm.gatherer.is_some()
    }

    fn confirmed(&mut self) -> Result<&mut Core<'_>> {
        Core::confirmed(&mut self.core)
    }

    fn take_step(
        &mut self,
        lr: ModuleLearningRate,
        micro_batch: MicroBatch,
        request: Request,
    ) -> Result<StepReport> {
        let core = self.confirmed()?;
        let rates = Some(Rates::of(&lr, core.driver.comm.catalog()));
        let report = core.step(micro_batch, Request { rates, ..request }, Box::new(|| lr))?;
        Ok(report.expect("a rank that is not joining gets a step"))
    }

    /// The model must have the weights of this `version`.
    fn run_in_inference<T>(&mut self, version: Version, run: impl FnOnce(&M) -> T) -> Result<T> {
        let CoreWith { driver, model, last_evaluated, run: link, .. } = &mut self.core;
        last_evaluated.note(driver.progress.step, version, false);
        link.iter().for_each(|link| lock(&link.boundary).note_evaluation());
        clock::during(&driver.comm.group().clone(), Activity::Aside, || {
            driver.agree_on_buffers(model.training.get())?;
            driver.evaluate(|| run(&model.training.get().valid()))
        })
    }
}

impl<M: Module> Drop for Replica<M> {
    fn drop(&mut self) {
        Core::confirm_on_drop(&mut self.core);
        Core::save_on_drop(&mut self.core);
    }
}
