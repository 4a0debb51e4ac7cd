//! A step that the device decides, and that the host confirms before the next backward pass.
//!
//! Only forward passes run in between, and the device has left their weights and buffers as a plain step would.
//!
//! The host runs no further ahead than that. One forward pass keeps the device busy, and the plan, the step counts
//! and the errors then stay as in a plain step.

use burn::tensor::Tensor;
use burn_ddp_kernels::pack::SquaredNorm;
use burn_ddp_kernels::update::Scale;
use burn_ddp_kernels::verdict::Contribution;
use burn_ddp_launch::internal::say;

use super::{Driver, State};
use crate::config::NonFinite;
use crate::error::{DdpError, Result};
use crate::params::walk::AnyModel;
use crate::params::{Memory, OwnedTensors, Role};
use crate::step::StepMode;
use crate::step::averaged::{Averaged, Decided, DecidedOn};
use crate::step::backward::Ended;
use crate::step::decide::{Action, Setting, check, decide, policy};
use crate::step::facts::{Facts, Intent};
use crate::step::mode::Conditions;
use crate::step::report::StepReport;
use crate::step::round::{Left, Round};
use crate::step::unconfirmed::{Confirmation, Deferral, Effect, Outcome, Unconfirmed};
use crate::update::Gradients;

impl Driver {
    /// Those conditions of the next step's mode that the driver knows. They are the same on all ranks.
    pub(crate) fn conditions(&self) -> Conditions {
        let catalog = &self.layout().catalog;
        let has_other_buffers = catalog.with_role(Role::Buffer).any(|index| !catalog[index].is_statistic);
        Conditions {
            compresses: self.comm.compresses(),
            has_exact_sums: self.config.exact_sums,
            balances: self.balances(),
            shares_buffers: has_other_buffers && self.comm.group().world_size() > 1,
            is_first_step: self.plan.order.is_none(),
            is_stopping: self.stop.reported_signal.is_some(),
            ..Conditions::default()
        }
    }

    pub(crate) fn is_unconfirmed(&self) -> bool {
        matches!(self.state, State::Unconfirmed(..))
    }

    /// Ends the round, and has the device decide.
    pub(super) fn defer(&mut self, ended: Ended<Round>, intent: &Intent) -> Result<Averaged> {
        let pace = Some(self.monitor.end_lap(ended.step.load()));
        let fingerprints = self.fingerprints(&ended.step);
        let own_facts = Facts { pace, fingerprints, ..ended.step.facts(self.comm.rank(), intent) };
        let (step, Left { divisor, divided_by, header, facts }) = ended.leave(own_facts)?;
        let checked = self.check_batches(&facts);
        let comm = &self.comm;
        let catalog = &self.layout().catalog;
        let has_samples = facts.first_rank_with_samples().is_some();
        if let Err(mistake) =
            checked.and(check(&self.config, catalog, &facts, has_samples).map_err(DdpError::Step))
        {
            header.wait()?;
            return Err(mistake);
        }

        let total = |norms: Vec<_>| SquaredNorm::total_on(&catalog.device, norms);
        let own_norm_sq = self.measures().then(|| total(step.gradients.norms()));
        let loss = step.loss(divided_by);
        let overlapped = step.overlapped;
        let buckets = step.gradients.into_buckets(divided_by);
        let norm_sq = self.needs_norm().then(|| total(comm.norm_shares(&buckets)));
        let own = Contribution { weight: divisor, loss, norm_sq, own_norm_sq };
        let verdict = comm.reach_verdict(own, policy(&self.config))?;

        let present = facts.present(catalog);
        let rates = facts.rates.clone().map(|(_, rates)| rates);
        let unconfirmed = Unconfirmed { header, facts, verdict: None, is_sealed: false, present, overlapped };
        let deferral = Deferral { verdict, rates, unconfirmed };
        Ok(Averaged {
            buckets,
            decided_on: DecidedOn::Device(Box::new(deferral)),
            overlapped,
            kept: Vec::new(),
            learned: Memory::new(),
        })
    }

    /// Commits a step that the device decides. Its report has only the step's number, and whether to stop.
    pub(super) fn commit_deferred(
        &mut self,
        model: &dyn AnyModel,
        values: OwnedTensors,
        Deferral { verdict, rates, unconfirmed }: Deferral,
        spare: Vec<Tensor<1>>,
    ) -> (StepReport, Gradients) {
        if self.config.non_finite == NonFinite::Skip {
            self.buffers.follow(&verdict, model, &self.comm.layout().catalog);
        }
        let plan = self.plan.clone();
        let present = unconfirmed.present.clone();
        self.state = State::Unconfirmed(Box::new(unconfirmed), spare);
        let report = StepReport { step: self.steps(), stop: self.stop.is_due(), ..StepReport::default() };
        (report, Gradients { plan, values, present, scale: Scale::Decided(verdict), rates })
    }

    /// Comes just before the update, and starts a deferred step's verdict on its way to the host.
    ///
    /// The verdict of a step that `is_secured` is first sealed: it lets the update go ahead only if all of the step's
    /// collectives were sound. So after a fault the tensors are those of this step or of the one before.
    pub(crate) fn finish_verdict(&mut self, gradients: &mut Gradients, is_secured: bool) -> Result<()> {
        let (State::Unconfirmed(step, _), Scale::Decided(verdict)) = (&mut self.state, &mut gradients.scale)
        else {
            return Ok(());
        };
        if is_secured {
            // The guard's merge came after the header's, so this does not wait.
            step.await_header()?;
            *verdict = self.comm.seal(verdict.clone())?;
            step.is_sealed = true;
        }
        step.verdict = Some(verdict.start_reading());
        Ok(())
    }

    /// Waits for the last step. `None` if that was not deferred, or has been confirmed.
    pub(crate) fn confirm(&mut self, model: &dyn AnyModel) -> Option<Confirmation> {
        let confirmation = self.check_deferred()?;
        match confirmation.report {
            Ok(_) => self.buffers.keep_step(),
            Err(_) => self.buffers.undo_step(model, &self.comm.layout().catalog),
        }
        Some(confirmation)
    }

    fn check_deferred(&mut self) -> Option<Confirmation> {
        let step = match std::mem::replace(&mut self.state, State::Busy) {
            State::Unconfirmed(step, spare) => {
                self.state = State::Ready(spare);
                step
            }
            State::Failed(reason) => return Some(self.unknown(reason)),
            confirmed => {
                self.state = confirmed;
                return None;
            }
        };
        Some(match step.wait(&self.comm) {
            Ok(Some(outcome)) => self.compare(outcome),
            Ok(None) => {
                let fault = self.comm.await_fault("a collective of the step broke off");
                Confirmation { effect: Effect::LeftOut, report: Err(self.fail(fault)) }
            }
            Err(error) => {
                self.fail(&error);
                Confirmation { effect: Effect::Unknown, report: Err(error) }
            }
        })
    }

    /// Decides the step on the host, and checks that the device did the same.
    fn compare(&mut self, outcome: Outcome) -> Confirmation {
        let Outcome { mut facts, weight, norm_sq, updated, overlapped } = outcome;
        self.stop.delay(&mut facts);
        let norm_sq = (weight > 0.0 && self.needs_norm()).then_some(norm_sq);
        let setting = Setting { step: self.steps(), ..self.setting(weight, norm_sq) };
        let decision = decide(&setting, &facts);
        self.stop.reported_signal = facts.signal;
        self.learn(&facts);

        let decision = match decision {
            Ok(decision) => decision,
            Err(error) if updated.is_some() => return self.unknown(error),
            Err(error) => return Confirmation { effect: Effect::LeftOut, report: Err(error) },
        };
        if updated.is_some() != matches!(decision.action, Action::Update { .. }) {
            return self.unknown("the device decided otherwise than the host");
        }
        let report =
            self.report(&Decided { decision, mode: StepMode::Deferred, facts, weight, norm_sq }, overlapped);
        let report = self.comm.check().map(|()| report).map_err(DdpError::from);
        Confirmation { effect: updated.map_or(Effect::LeftOut, Effect::Updated), report }
    }

    fn unknown(&mut self, reason: impl ToString) -> Confirmation {
        Confirmation { effect: Effect::Unknown, report: Err(self.fail(reason)) }
    }

    fn fail(&mut self, reason: impl ToString) -> DdpError {
        self.state = State::Failed(reason.to_string());
        match self.comm.check() {
            Ok(()) => DdpError::Unconfirmed { step: self.steps(), reason: reason.to_string() },
            Err(fault) => fault.into(),
        }
    }
}

impl Drop for Driver {
    /// The last step's error must be reported, and rank 0 must stay until the other ranks have its last message.
    fn drop(&mut self) {
        if self.is_unconfirmed()
            && !std::thread::panicking()
            && self.comm.check().is_ok()
            && let Some(Confirmation { report: Err(error), .. }) = self.check_deferred()
        {
            say::error(error.to_string());
        }
        self.comm.group().write_trace_if_failed();
    }
}
