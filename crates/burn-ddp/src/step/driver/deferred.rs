//! A step that the device decides, and that the host confirms before the next backward pass.
//!
//! Only forward passes run in between, and the device has left their weights and buffers as a plain step would.

use burn_ddp_kernels::pack::SquaredNorm;
use burn_ddp_kernels::update::Scale;
use burn_ddp_kernels::verdict::Contribution;

use burn_ddp_launch::internal::say;

use super::Driver;
use crate::config::NonFinite;
use crate::error::{DdpError, Result};
use crate::params::walk::AnyModel;
use crate::params::{OwnedTensors, Role};
use crate::step::averaged::{Averaged, Decided, Ruling};
use crate::step::backward::Ended;
use crate::step::decide::{Action, Setting, decide, policy};
use crate::step::facts::{Facts, Intent};
use crate::step::report::StepReport;
use crate::step::round::{Left, Round};
use crate::step::unconfirmed::{Deferral, Heard, Unconfirmed};
use crate::update::Gradients;

/// What the host has yet to learn of the last step.
#[derive(Default)]
pub(super) enum Doubt {
    #[default]
    None,
    Unconfirmed(Box<Unconfirmed>),
    /// The step changed the weights, and should not have, for this reason.
    Refuted(String),
}

impl Driver {
    /// Whether the device can decide the next step for a fused optimizer. All ranks get the same answer.
    pub(crate) fn can_defer(&self) -> bool {
        let catalog = &self.layout().catalog;
        // Only the ranks' counts tell whose buffers these are to follow.
        let broadcasts_buffers = self.comm.group().world_size() > 1
            && catalog.with_role(Role::Buffer).any(|index| !catalog[index].is_statistic);
        // The first step shows how often each parameter is used.
        let knows_the_graph = self.plan.order.is_some();
        knows_the_graph
            && !broadcasts_buffers
            && !self.config.shards_gradients()
            && self.stop.reported_signal.is_none()
    }

    pub(crate) fn is_unconfirmed(&self) -> bool {
        matches!(self.doubt, Doubt::Unconfirmed(_))
    }

    /// Ends the round, and has the device decide.
    pub(super) fn defer(&mut self, ended: Ended<Round>, intent: &Intent) -> Result<Averaged> {
        let pace = Some(self.monitor.end_lap());
        let (comm, catalog) = (&self.comm, &self.layout().catalog);
        let own_facts = Facts { pace, ..ended.step.facts(comm.rank(), intent) };
        let (mut step, Left { weight, header, facts }) = ended.leave(own_facts)?;

        let total = |norms: Vec<_>| SquaredNorm::total_on(&catalog.device, norms);
        let own_norm_sq = self.measures().then(|| total(step.gradients.take_norms().collect()));
        let (loss, overlapped, buckets) = (step.loss(), step.overlapped, step.gradients.into_buckets());
        let norm_sq = self.needs_norm().then(|| total(comm.norm_shares(&buckets)));
        let own = Contribution { weight, loss, norm_sq, own_norm_sq };
        let verdict = comm.reach_verdict(own, policy(&self.config))?;

        let present = facts.present(catalog);
        let rates = facts.rates.clone().map(|(_, rates)| rates);
        let unconfirmed =
            Unconfirmed { header, facts, verdict: verdict.start_reading(), present, overlapped };
        let deferral = Deferral { verdict, rates, unconfirmed };
        Ok(Averaged { buckets, ruling: Ruling::Device(Box::new(deferral)), overlapped, kept: Vec::new() })
    }

    /// The report has only the step's number, and whether to stop.
    pub(super) fn commit_deferred(
        &mut self,
        model: &dyn AnyModel,
        values: OwnedTensors,
        Deferral { verdict, rates, unconfirmed }: Deferral,
    ) -> (StepReport, Gradients) {
        if self.config.non_finite == NonFinite::Skip {
            self.buffers.follow(&verdict, model, &self.comm.layout().catalog);
        }
        let (plan, present) = (self.plan.clone(), unconfirmed.present.clone());
        self.doubt = Doubt::Unconfirmed(Box::new(unconfirmed));
        let report = StepReport { step: self.steps(), stop: self.stop.is_due(), ..StepReport::default() };
        (report, Gradients { plan, values, present, scale: Scale::Decided(verdict), rates })
    }

    /// Waits for the last step, if it was deferred. Beside its report come the parameters that it updated.
    pub(crate) fn confirm(&mut self, model: &dyn AnyModel) -> Result<Option<(StepReport, Vec<bool>)>> {
        let confirmed = self.resolve_doubt();
        match &confirmed {
            Ok(None) => {}
            Ok(Some(_)) => self.buffers.keep_step(),
            Err(_) => self.buffers.undo_step(model, &self.comm.layout().catalog),
        }
        confirmed
    }

    fn resolve_doubt(&mut self) -> Result<Option<(StepReport, Vec<bool>)>> {
        let mut heard = match std::mem::take(&mut self.doubt) {
            Doubt::None => return Ok(None),
            Doubt::Refuted(reason) => return Err(self.refute(reason)),
            Doubt::Unconfirmed(step) => step.hear(&self.comm).inspect_err(|error| _ = self.refute(error))?,
        };
        self.stop.delay(&mut heard.facts);
        let Heard { facts, weight, norm_sq, updated, overlapped } = heard;
        let norm_sq = (weight > 0.0 && self.needs_norm()).then_some(norm_sq);
        let setting = Setting { step: self.steps(), ..self.setting(weight, norm_sq) };
        let decision = decide(&setting, &facts);
        self.stop.reported_signal = facts.signal;
        self.learn(&facts);

        let decision = match decision {
            Err(error) if updated.is_some() => return Err(self.refute(error)),
            decision => decision?,
        };
        if updated.is_some() != matches!(decision.action, Action::Update { .. }) {
            return Err(self.refute("the device decided otherwise than the host"));
        }
        let report = self.report(&Decided { decision, facts, weight, norm_sq }, overlapped);
        Ok(Some((report, updated.unwrap_or_default())))
    }

    fn refute(&mut self, reason: impl ToString) -> DdpError {
        self.doubt = Doubt::Refuted(reason.to_string());
        match self.comm.check() {
            Ok(()) => DdpError::Unconfirmed { step: self.steps(), reason: reason.to_string() },
            Err(fault) => fault.into(),
        }
    }
}

impl Drop for Driver {
    /// The last step's error must not go unsaid, and rank 0 must not leave before the others have heard.
    fn drop(&mut self) {
        if self.is_unconfirmed()
            && !std::thread::panicking()
            && self.comm.check().is_ok()
            && let Err(error) = self.resolve_doubt()
        {
            say::error(error.to_string());
        }
        self.comm.group().write_trace_if_failed();
    }
}
