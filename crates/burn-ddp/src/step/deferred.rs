//! A step that the device decides, and that the host confirms before the next backward pass.
//!
//! Only forward passes run in between, and the device has left their weights and buffers as a plain step would.
//!
//! The host runs no further ahead than that. One forward pass keeps the device busy, and the plan, the step counts
//! and the errors then stay as in a plain step.

use burn::tensor::Tensor;
use burn_ddp_allreduce::Reduce;
use burn_ddp_kernels::pack::SquaredNorm;
use burn_ddp_kernels::verdict::{Awaited, Contribution, Verdict};
use burn_ddp_launch::internal::{lock, say};

use super::decide::{Action, Measured, check, decide, policy};
use super::driver::Phase;
use super::pass::Pass;
use super::{Core, Driver, StepMode, StepReport};
use crate::config::NonFinite;
use crate::error::{DdpError, Result};
use crate::params::ReplicaState;
use crate::params::walk::AnyModel;

/// A step whose update is queued on the device. Only its verdict tells which step the tensors are of.
pub(super) struct Unconfirmed {
    /// Without the norms and the loss, which come with the verdict.
    measured: Measured,
    verdict: Awaited,
    /// Whether the verdict itself shows if the step's collectives were sound. It then holds even after a fault.
    is_sealed: bool,
    /// Whether the survivors of a fault may save the step, once it is confirmed.
    pub(super) can_be_saved: bool,
    /// The guard's mark from before the step.
    pub(super) earlier_mark: Option<ReplicaState>,
}

/// What a deferred step did to the weights and the optimizer's state.
enum Effect {
    /// It updated these parameters.
    Updated(Vec<bool>),
    /// They are as before the step.
    LeftOut,
    /// They may be anything.
    Unknown,
}

impl Driver {
    /// Checks what the host can, and has the device decide from all ranks' weights, losses and norms.
    pub(super) fn reach_verdict(
        &mut self,
        pass: Pass,
        measured: &mut Measured,
        buckets: &[Tensor<1>],
    ) -> Result<Verdict> {
        let (comm, summary) = (&self.comm, &measured.summary);
        let has_samples = summary.first_rank_with_samples().is_some();
        let checked = check(comm.config(), comm.catalog(), summary, has_samples).map_err(DdpError::Step);
        if let Err(mistake) = self.same_batches.check(&summary.fingerprints).and(checked) {
            pass.posted.map(|headers| headers.wait()).transpose()?;
            return Err(mistake);
        }

        let device = &comm.catalog().device;
        let total = |norms: Vec<_>| SquaredNorm::total_on(device, norms);
        let own_norm_sq = self.measures().then(|| total(lock(&self.reduction).norms()));
        let own = Contribution {
            // The ranks' terms add up to what the buckets have yet to be divided by, which is 1 for means.
            weight: match pass.own_header {
                Some(header) if pass.holds_sums() => header.weight,
                _ => f64::from(comm.rank() == 0),
            },
            loss: pass.step.loss(pass.divisor()),
            norm_sq: self.needs_norm().then(|| total(SquaredNorm::of_ranges(comm.norm_shares(buckets)))),
            own_norm_sq,
        };
        measured.headers = pass.posted;
        let own = own.into_tensor(comm.rank(), comm.group().world_size(), device);
        Ok(Verdict::reach(comm.calls.all.all_reduce(own, Reduce::Sum).wait()?, policy(comm.config())))
    }

    pub(super) fn commit_deferred(&mut self, model: &dyn AnyModel, verdict: &Verdict) -> StepReport {
        if self.comm.config().non_finite == NonFinite::Skip {
            self.buffers.follow(verdict, model, self.comm.catalog());
        }
        let stop = self.stop.delayed != (false, None);
        StepReport { step: self.progress.step, stop, mode: StepMode::Deferred, ..StepReport::default() }
    }

    /// Comes just before the update, and starts the verdict on its way to the host.
    ///
    /// The verdict of a step that `is_guarded` is first sealed: it lets the update go ahead only if all of every rank's
    /// collectives so far were sound. So after a fault the tensors are those of this step or of the one before.
    pub(super) fn send_verdict(
        &self,
        verdict: &mut Verdict,
        measured: Measured,
        is_guarded: bool,
    ) -> Result<Unconfirmed> {
        if is_guarded && let Some(seal) = self.comm.calls.all.seal()? {
            *verdict = verdict.clone().under(seal);
        }
        let verdict = verdict.start_reading();
        Ok(Unconfirmed { measured, verdict, is_sealed: is_guarded, can_be_saved: false, earlier_mark: None })
    }

    /// Waits for the device, and adds its numbers to `measured`. It says whether the device has updated the weights.
    ///
    /// `None` means that a collective broke, so the seal has kept the device from updating.
    fn await_verdict(
        &self,
        measured: &mut Measured,
        verdict: Awaited,
        is_sealed: bool,
    ) -> Result<Option<bool>> {
        // The headers have come before the trailer, so they can be had even after a fault.
        if let Some(headers) = measured.headers.take() {
            measured.weight = headers.wait()?.weight;
        }
        let outcome = verdict.wait();
        if !is_sealed {
            // An aborted collective may have left any values in the verdict.
            self.comm.check()?;
        }
        let Some(outcome) = outcome.map_err(|error| self.comm.abort(DdpError::Device(error)))? else {
            return Ok(None);
        };
        let Measured { summary, weight, norm_sq, .. } = measured;
        for (rank, norms_sq) in outcome.own_norms_sq.iter().enumerate() {
            summary.note_norms(rank, *norms_sq);
        }
        summary.totals.loss = outcome.loss * *weight;
        summary.totals.loss_weight = *weight;
        *norm_sq = (*weight > 0.0 && self.needs_norm()).then_some(outcome.norm_sq);
        Ok(Some(outcome.goes))
    }

    /// Decides the step on the host, and checks that the device did the same. A step can have a known effect and still
    /// give an error.
    fn confirm(
        &mut self,
        mut measured: Measured,
        verdict: Awaited,
        is_sealed: bool,
    ) -> (Effect, Result<StepReport>) {
        let has_updated = match self.await_verdict(&mut measured, verdict, is_sealed) {
            Ok(Some(has_updated)) => has_updated,
            Ok(None) => {
                // The fault may not have come here yet, and an abort would blame this rank. Only a fault ends this call.
                let fault = self.comm.job().meet("wait for a fault").err();
                let fault = fault.unwrap_or_else(|| self.comm.abort("a collective of the step broke off"));
                return (Effect::LeftOut, Err(self.fail(fault)));
            }
            Err(error) => {
                self.fail(&error);
                return (Effect::Unknown, Err(error));
            }
        };
        let summary = &mut measured.summary;
        (summary.stop, summary.signal) =
            std::mem::replace(&mut self.stop.delayed, (summary.stop, summary.signal));
        let (config, catalog) = (self.comm.config(), self.comm.catalog());
        let action = decide(config, catalog, self.progress.step, self.is_interrupted(), &measured);
        let effect =
            if has_updated { Effect::Updated(measured.summary.present(catalog)) } else { Effect::LeftOut };
        self.stop.reported_signal = measured.summary.signal;
        self.learn_plan(&measured.summary);
        match action.map(|action| matches!(action, Action::Update(_))) {
            Err(error) if has_updated => (Effect::Unknown, Err(self.fail(error))),
            Err(error) => (effect, Err(error)),
            Ok(is_update) if is_update != has_updated => {
                (Effect::Unknown, Err(self.fail("the device decided otherwise than the host")))
            }
            Ok(is_update) => {
                let report = self.report(&measured, is_update);
                (effect, self.comm.check().map(|()| report).map_err(DdpError::from))
            }
        }
    }

    fn fail(&mut self, reason: impl ToString) -> DdpError {
        self.phase = Phase::Failed(reason.to_string());
        match self.comm.check() {
            Ok(()) => DdpError::Unconfirmed { step: self.progress.step, reason: reason.to_string() },
            Err(fault) => fault.into(),
        }
    }
}

impl Core<'_> {
    /// Waits for the last step if it is unconfirmed, and returns its report.
    pub(crate) fn await_deferred(&mut self) -> Result<Option<StepReport>> {
        let driver = &mut self.driver;
        let step = match std::mem::replace(&mut driver.phase, Phase::Ready) {
            Phase::Unconfirmed(step) => *step,
            Phase::Failed(reason) => return Err(driver.fail(reason)),
            confirmed => {
                driver.phase = confirmed;
                return Ok(None);
            }
        };
        let (effect, report) = driver.confirm(step.measured, step.verdict, step.is_sealed);
        match report {
            Ok(_) => driver.buffers.keep_step(),
            Err(_) => driver.buffers.undo_step(self.model.get(), driver.comm.catalog()),
        }
        match effect {
            Effect::Updated(updated) => {
                self.count_update(&updated);
                if step.can_be_saved {
                    self.guard().iter().for_each(|guard| lock(guard).adopt_pending());
                    self.mark_this_step();
                }
            }
            Effect::LeftOut if step.can_be_saved => drop(self.mark(step.earlier_mark)),
            Effect::LeftOut | Effect::Unknown => {}
        }
        let report = report.inspect_err(|error| self.note_error(error, 1))?;
        self.driver.stop.report = report.stop.then_some(report);
        Ok(Some(report))
    }

    /// The last step's error must be reported, and rank 0 must stay until the other ranks have its last message. After
    /// a fault, only the verdict tells which step the survivors can save.
    pub(crate) fn confirm_on_drop(&mut self) {
        let Phase::Unconfirmed(step) = &self.driver.phase else { return };
        let has_failed = self.driver.comm.check().is_err();
        if has_failed && step.can_be_saved {
            // The error can only be the fault, or come after it.
            let _ = self.await_deferred();
        } else if !has_failed
            && !std::thread::panicking()
            && let Err(error) = self.await_deferred()
        {
            say::error(error.to_string());
        }
    }
}
