//! Makes an averaged step count: its number, its buffers, what it teaches the plan, and its report.

use std::sync::Arc;

use burn_ddp_kernels::update::Scale;

use super::{Driver, State};
use crate::error::Result;
use crate::params::walk::AnyModel;
use crate::step::averaged::{Averaged, Decided, DecidedOn};
use crate::step::decide::Action;
use crate::step::facts::Facts;
use crate::step::report::StepReport;
use crate::step::uses;
use crate::update::Gradients;

impl Driver {
    /// Counts the step, and gives the gradients to apply, unless it is known to be skipped.
    pub(crate) fn commit(
        &mut self,
        model: &dyn AnyModel,
        averaged: Averaged,
    ) -> Result<(StepReport, Option<Gradients>)> {
        let Averaged { buckets, decided_on, overlapped, learned, .. } = averaged;
        let layout = self.layout().clone();
        let values = self.owned(buckets.clone());
        // Kernels write in place only to a buffer that nothing else refers to by then.
        let is_reusable = !layout.is_divided() && !self.config.bf16_wire && !self.config.exact_sums;
        let spare = if is_reusable { buckets } else { Vec::new() };
        self.progress.step += 1;
        self.usage.prepare_seeding();
        self.seeds.start_step(&self.progress);

        let decided = match decided_on {
            DecidedOn::Host(decided) => *decided,
            DecidedOn::Device(deferral) => {
                let (report, gradients) = self.commit_deferred(model, values, *deferral, spare);
                return Ok((report, Some(gradients)));
            }
        };
        self.state = State::Ready(spare);
        self.learn(&decided.facts);
        let report = self.report(&decided, overlapped);
        let Decided { decision, facts, .. } = decided;
        let Action::Update { scale, .. } = decision.action else {
            self.buffers.undo_step(model, &layout.catalog);
            return Ok((report, None));
        };
        self.memory.extend(learned);
        self.keep_buffers(model, facts.rank_with_buffers())?;
        let plan = self.plan.clone();
        let present = facts.present(&layout.catalog);
        let rates = facts.rates.map(|(_, rates)| rates);
        Ok((report, Some(Gradients { plan, values, present, scale: Scale::Known(scale), rates })))
    }

    /// Builds the step's report, and gives the step to the noise meter and the monitor.
    pub(super) fn report(&mut self, decided: &Decided, overlapped: usize) -> StepReport {
        let Decided { decision, mode, facts, weight, norm_sq } = decided;
        let (loss, loss_weight) = facts.loss;
        let mut report = StepReport {
            step: self.steps(),
            skipped: true,
            stop: decision.stop,
            mode: *mode,
            overlapped_buckets: overlapped,
            samples: facts.does_not_count.is_none().then_some(*weight as usize),
            loss: (loss_weight > 0.0).then(|| loss / loss_weight),
            ..StepReport::default()
        };
        if let Action::Update { noise, .. } = decision.action {
            report.skipped = false;
            report.grad_norm = norm_sq.map(f64::sqrt);
            report.noise = noise.map(|[micro_batch, whole]| self.progress.noise.observe(micro_batch, whole));
        }
        self.monitor.note(report, facts);
        report
    }

    /// Gives all ranks the buffers of `root`, since the next forward pass may read them. Batch norm's statistics are
    /// left out, because training does not read those.
    fn keep_buffers(&mut self, model: &dyn AnyModel, root: usize) -> Result<()> {
        let catalog = &self.comm.layout().catalog;
        let read = self.buffers.at_pass().only(catalog, |entry| !entry.is_statistic);
        if self.comm.group().world_size() > 1 && read.0.iter().any(Option::is_some) {
            self.comm.broadcast_buffers(read, root)?.restore(model, catalog);
            self.buffers.keep_pass(model, catalog);
        }
        self.buffers.keep_step();
        Ok(())
    }

    /// Updates the plan from this step. The first step fixes the order of the buckets, and any step can change how
    /// many gradients a parameter is expected to get.
    pub(super) fn learn(&mut self, facts: &Facts) {
        for (index, uses) in uses::learn(&self.plan.uses, &mut self.progress.fewer_uses, facts) {
            Arc::make_mut(&mut self.plan).uses[index] = uses;
        }
        if !facts.order.is_empty() {
            self.replan(Some(facts.order.clone()), self.plan.uses.clone());
        }
    }
}
