//! Steps that report late, so that the host need not wait for the device.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;

use super::Replica;
use super::step::Request;
use crate::error::Result;
use crate::{DeferredStep, MicroBatch, StepReport};

impl<M: Module> Replica<M> {
    /// A [`step`](Self::step) whose report comes from the next call on the replica. Collective.
    ///
    /// With a [`FusedOptimizer`](crate::FusedOptimizer), the device skips or clips by
    /// itself, and the host waits only for the other ranks' hosts. So a GPU
    /// has the next forward pass to run while this step is confirmed. Any other step, and one that is
    /// [guarded](crate::Run::guard_step), waits as `step` does, and only its report is late. The
    /// report's `mode` says why.
    ///
    /// [`DdpError::NonFinite`](crate::DdpError::NonFinite) leaves the weights and buffers as they were, though the
    /// step counts. A mistake of the program's, such as rates that differ by rank, is an error at once, as in `step`.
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
        let report = self.take_step(micro_batch.into(), Request::Deferred(lr.into()))?;
        let known = (!self.driver.is_unconfirmed()).then_some(report);
        let previous = std::mem::replace(&mut self.unread_report, known);
        Ok(DeferredStep { step: report.step, stop: report.stop, previous })
    }

    /// Waits for the last [deferred step](Self::step_deferred), and gives its report once. It starts no call of
    /// its own, so a rank may do this alone.
    pub fn confirm(&mut self) -> Result<Option<StepReport>> {
        self.catch_up()?;
        Ok(self.unread_report.take())
    }

    /// Confirms a deferred step, and keeps its report. Every call that reads or changes the replica's state starts
    /// with this.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        self.unread_report = self.wait_for_deferred()?.or(self.unread_report);
        Ok(())
    }

    /// Waits for the last step if it is unconfirmed, and returns its report.
    pub(super) fn wait_for_deferred(&mut self) -> Result<Option<StepReport>> {
        let Some((report, updated)) = self.driver.confirm(self.model.get())? else { return Ok(None) };
        self.count_update(&updated);
        self.stopping = report.stop.then_some(report);
        Ok(Some(report))
    }
}
