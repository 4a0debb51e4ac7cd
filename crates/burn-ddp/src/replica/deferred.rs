//! Steps that report late, so that the host need not wait for the device.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn_ddp_launch::internal::lock;

use super::step::Request;
use super::{Core, Replica};
use crate::error::Result;
use crate::params::State;
use crate::step::{Confirmation, Effect};
use crate::{DeferredStep, MicroBatch, StepReport};

impl<M: Module> Replica<M> {
    /// A [`step`](Self::step) whose report comes from the next call on the replica. Collective.
    ///
    /// With a [`FusedOptimizer`](crate::FusedOptimizer), the device skips or clips by
    /// itself, and the host waits only for the other ranks' hosts. So a GPU
    /// has the next forward pass to run while this step is confirmed. Any other step waits as `step` does, and only
    /// its report is late. The report's `mode` says why.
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
        let core = self.confirmed()?;
        let report = core.take_step(micro_batch.into(), Request::Deferred(lr.into()))?;
        let known = (!core.driver.is_unconfirmed()).then_some(report);
        let previous = std::mem::replace(&mut core.unread_report, known);
        Ok(DeferredStep { step: report.step, stop: report.stop, previous })
    }

    /// Waits for the last [deferred step](Self::step_deferred), and gives its report once. It starts no call of
    /// its own, so a rank may do this alone.
    pub fn confirm(&mut self) -> Result<Option<StepReport>> {
        Ok(self.confirmed()?.unread_report.take())
    }
}

/// A guarded step whose update is queued on the device. Only its verdict tells which step the tensors are of.
pub(super) struct Secured {
    /// The guard's mark from before the step.
    pub(super) earlier_mark: Option<State>,
}

impl<M: Module> Core<M> {
    /// Waits for the last step if it is unconfirmed, and returns its report.
    pub(super) fn wait_for_deferred(&mut self) -> Result<Option<StepReport>> {
        let Some(Confirmation { effect, report }) = self.driver.confirm(self.model.get()) else {
            return Ok(None);
        };
        if let Effect::Updated(updated) = &effect {
            self.count_update(updated);
        }
        if let (Some(Secured { earlier_mark }), Some(guarded)) = (self.secured.take(), &self.guarded) {
            match effect {
                Effect::Updated(_) => {
                    lock(&guarded.guard).adopt_pending();
                    self.mark_this_step();
                }
                Effect::LeftOut => drop(self.mark(earlier_mark)),
                Effect::Unknown => {}
            }
        }
        let report = report.inspect_err(|error| self.note_error(error, 1))?;
        self.stopping = report.stop.then_some(report);
        Ok(Some(report))
    }
}
