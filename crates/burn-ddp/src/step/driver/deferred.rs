//! A step that the device decides, and that the host confirms before the next backward pass.
//!
//! Only forward passes run in between, and the device has left their weights and buffers as a plain step would.

use burn_ddp_kernels::pack::SquaredNorm;
use burn_ddp_kernels::update::Scale;
use burn_ddp_kernels::verdict::Contribution;

use burn_ddp_launch::internal::say;

use super::{Driver, State};
use crate::config::NonFinite;
use crate::error::{DdpError, Result};
use crate::params::walk::AnyModel;
use crate::params::{OwnedTensors, Role};
use crate::step::StepMode;
use crate::step::averaged::{Averaged, Decided, DecidedOn};
use crate::step::backward::Ended;
use crate::step::decide::{Action, Setting, check, decide, policy};
use crate::step::facts::{Facts, Intent};
use crate::step::mode::Conditions;
use crate::step::report::StepReport;
use crate::step::round::{Left, Round};
use crate::step::unconfirmed::{Deferral, Outcome, Unconfirmed};
use crate::update::Gradients;
use burn::tensor::Tensor;

impl Driver {
    /// Those conditions of the next step's mode that the driver knows. They are the same on all ranks.
    pub(crate) fn conditions(&self) -> Conditions {
        let catalog = &self.layout().catalog;
        let has_other_buffers = catalog.with_role(Role::Buffer).any(|index| !catalog[index].is_statistic);
        Conditions {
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
        let pace = Some(self.monitor.end_lap());
        let comm = &self.comm;
        let catalog = &self.layout().catalog;
        let own_facts = Facts { pace, ..ended.step.facts(comm.rank(), intent) };
        let (mut step, Left { divisor, divided_by, header, facts }) = ended.leave(own_facts)?;
        if let Err(mistake) = check(&self.config, catalog, &facts, facts.first_rank_with_samples().is_some())
        {
            header.wait()?;
            return Err(DdpError::Step(mistake));
        }

        let total = |norms: Vec<_>| SquaredNorm::total_on(&catalog.device, norms);
        let own_norm_sq = self.measures().then(|| total(step.gradients.take_norms().collect()));
        let loss = step.loss(divided_by);
        let overlapped = step.overlapped;
        let buckets = step.gradients.into_buckets();
        let norm_sq = self.needs_norm().then(|| total(comm.norm_shares(&buckets)));
        let own = Contribution { weight: divisor, loss, norm_sq, own_norm_sq };
        let verdict = comm.reach_verdict(own, policy(&self.config))?;

        let present = facts.present(catalog);
        let rates = facts.rates.clone().map(|(_, rates)| rates);
        let unconfirmed =
            Unconfirmed { header, facts, verdict: verdict.start_reading(), present, overlapped };
        let deferral = Deferral { verdict, rates, unconfirmed };
        Ok(Averaged {
            buckets,
            decided_on: DecidedOn::Device(Box::new(deferral)),
            overlapped,
            kept: Vec::new(),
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

    /// Waits for the last step, if it was deferred. Beside its report come the parameters that it updated.
    pub(crate) fn confirm(&mut self, model: &dyn AnyModel) -> Result<Option<(StepReport, Vec<bool>)>> {
        let confirmed = self.check_deferred();
        match &confirmed {
            Ok(None) => {}
            Ok(Some(_)) => self.buffers.keep_step(),
            Err(_) => self.buffers.undo_step(model, &self.comm.layout().catalog),
        }
        confirmed
    }

    fn check_deferred(&mut self) -> Result<Option<(StepReport, Vec<bool>)>> {
        let step = match std::mem::replace(&mut self.state, State::Busy) {
            State::Unconfirmed(step, spare) => {
                self.state = State::Ready(spare);
                step
            }
            State::Failed(reason) => return Err(self.fail(reason)),
            confirmed => {
                self.state = confirmed;
                return Ok(None);
            }
        };
        let Outcome { mut facts, weight, norm_sq, updated, overlapped } = match step.wait(&self.comm) {
            Ok(outcome) => outcome,
            Err(error) => {
                self.fail(&error);
                return Err(error);
            }
        };
        self.stop.delay(&mut facts);
        let norm_sq = (weight > 0.0 && self.needs_norm()).then_some(norm_sq);
        let setting = Setting { step: self.steps(), ..self.setting(weight, norm_sq) };
        let decision = decide(&setting, &facts);
        self.stop.reported_signal = facts.signal;
        self.learn(&facts);

        let decision = match decision {
            Err(error) if updated.is_some() => return Err(self.fail(error)),
            decision => decision?,
        };
        if updated.is_some() != matches!(decision.action, Action::Update { .. }) {
            return Err(self.fail("the device decided otherwise than the host"));
        }
        let report =
            self.report(&Decided { decision, mode: StepMode::Deferred, facts, weight, norm_sq }, overlapped);
        Ok(Some((report, updated.unwrap_or_default())))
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
            && let Err(error) = self.check_deferred()
        {
            say::error(error.to_string());
        }
        self.comm.group().write_trace_if_failed();
    }
}
