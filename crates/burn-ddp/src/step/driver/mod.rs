//! Owns a step from its first micro-batch to its decision, and what lasts from one step to the next.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn_ddp_allreduce::internal::Patience;
use burn_ddp_launch::internal::say;

use super::admit::{Admitted, Count, Origin};
use super::averaged::Averaged;
use super::backward::{Backward, Ended, Hold, Outlet};
use super::decide::{Action, Setting, decide};
use super::facts::{Facts, Intent};
use super::open::OpenStep;
use super::report::{MicroBatch, StepReport};
use super::round::Round;
use super::seeds::Seeds;
use super::stop::Stop;
use super::uses;
use crate::autodiff::DepthHints;
use crate::autodiff::tap::{self, Kept, Sink};
use crate::comm::Comm;
use crate::config::{DdpConfig, NonFinite};
use crate::error::{DdpError, Result};
use crate::params::buffers::Rollback;
use crate::params::walk::AnyModel;
use crate::params::{OwnedTensors, Plan, Progress, Role};
use crate::update::{Change, Gradients, change};

mod between;

enum Phase {
    /// No micro-batch has come. The last step's buckets may be here, as memory to reuse.
    Between(Vec<Tensor<1>>),
    Accumulating(Box<OpenStep>),
    /// The step is with a pass, or with the caller as an [`Averaged`].
    Lent,
}

pub(crate) struct Driver {
    config: DdpConfig,
    comm: Comm,
    hints: Arc<DepthHints>,
    plan: Arc<Plan>,
    progress: Progress,
    phase: Phase,
    buffers: Rollback,
    seeds: Seeds,
    stop: Stop,
    has_checked_statistics: bool,
    /// Until the first step has compiled its kernels.
    patience: Option<Patience>,
}

/// The step, in its order.
impl Driver {
    /// Checks a micro-batch of `model`, whose forward pass is done.
    pub(crate) fn admit<'a>(&self, model: &'a dyn AnyModel, micro_batch: MicroBatch) -> Result<Admitted<'a>> {
        Admitted::check(&[(model, &self.comm)], micro_batch)
    }

    /// Takes a micro-batch that is not the step's last, and gives the gradients that are for other replicas.
    pub(crate) fn accumulate(&mut self, micro_batch: Admitted) -> Result<Vec<Kept>> {
        let mut step = self.begin(&micro_batch)?;
        let Admitted { count, origin, .. } = micro_batch;
        let (step, kept) = if self.config.shards_gradients() {
            let round = Round::open(&self.comm, &mut step, false)?;
            let (ended, kept) = self.backward(step, round, count, origin)?;
            (ended.close(|_| unreachable!("this rank has more to come"))?.0, kept)
        } else {
            let (ended, kept) = self.backward(step, Hold, count, origin)?;
            (ended.close(), kept)
        };
        self.phase = Phase::Accumulating(Box::new(step));
        Ok(kept)
    }

    /// Takes the last micro-batch, and decides. `None` means that all ranks were joining.
    pub(crate) fn average(
        &mut self,
        micro_batch: Admitted,
        intent: Intent,
        change: Option<Change>,
    ) -> Result<Option<Averaged>> {
        let intent = Intent { changes: change.is_some(), ..self.stop.add_to(intent) };
        let measures = self.config.non_finite != NonFinite::Ignore || self.config.noise_scale;
        let (mut step, mut kept) = (self.begin(&micro_batch)?, Vec::new());
        let Admitted { model, count, mut origin, .. } = micro_batch;
        // While another rank has more micro-batches, this one brings nothing to their rounds.
        let facts = loop {
            let round = Round::open(&self.comm, &mut step, true)?;
            let (ended, for_others) = self.backward(step, round, count, std::mem::take(&mut origin))?;
            kept.extend(for_others);
            let facts;
            (step, facts) = ended.close(|step| step.facts(self.comm.rank(), &intent, measures))?;
            if let Some(facts) = facts {
                break facts;
            }
        };
        self.comm.end_step();
        self.patience = None;
        let averaged = self.decide(step, facts, change);
        if !matches!(averaged, Ok(Some(_))) {
            self.abandon(model);
        }
        Ok(averaged?.map(|averaged| Averaged { kept, ..averaged }))
    }

    fn begin(&mut self, micro_batch: &Admitted) -> Result<OpenStep> {
        let mut step = match std::mem::replace(&mut self.phase, Phase::Lent) {
            Phase::Between(spare) => OpenStep::new(self.layout(), &self.plan, spare),
            Phase::Accumulating(step) => *step,
            Phase::Lent => return Err(DdpError::Step("an earlier step broke off halfway".into())),
        };
        let Admitted { model, count, mixed_statistics, origin } = micro_batch;
        step.held += count.weight();
        step.tally.note_loss(*count);
        if !matches!(origin, Origin::Nowhere) {
            step.held_over += count.scale();
        }
        let catalog = &self.comm.layout().catalog;
        match count {
            // A forward pass over no samples leaves NaN in the running statistics.
            Count::Empty => self.buffers.undo_pass(*model, catalog, mixed_statistics),
            _ => self.buffers.keep_pass(*model, catalog),
        }
        Ok(step)
    }

    fn backward<O: Outlet>(
        &self,
        step: OpenStep,
        outlet: O,
        count: Count,
        origin: Origin,
    ) -> Result<(Ended<O>, Vec<Kept>)> {
        let overlaps = self.config.overlap && matches!(origin, Origin::Loss { .. });
        let mut pass = Backward::new(step, outlet, count.scale(), overlaps);
        let (mut kept, mut objection) = (Vec::new(), None);
        match origin {
            Origin::Nowhere => {}
            Origin::Loss { loss, targets, collectives } => {
                let run = || tap::backward(loss, &targets, pass);
                ((pass, kept), objection) = self.comm.during_backward(count.scale(), collectives, run);
            }
            Origin::Kept(gradients) => {
                gradients.into_iter().for_each(|(index, gradient)| pass.arrive(index, gradient));
            }
        }
        self.hints.end_pass();
        self.comm.end_backward();
        let mut ended = pass.end()?;
        ended.step.tally.note_objection(objection);
        Ok((ended, kept))
    }

    fn decide(&mut self, step: OpenStep, facts: Facts, change: Option<Change>) -> Result<Option<Averaged>> {
        let (config, weight, overlapped) = (&self.config, step.sent, step.overlapped);
        let mut buckets = step.gradients.into_buckets();
        let needs_norm = weight > 0.0 && (config.max_grad_norm.is_some() || config.noise_scale);
        let norm_sq = needs_norm.then(|| self.comm.norm_sq(&buckets)).transpose()?;
        let mut setting = Setting {
            config,
            catalog: &step.layout.catalog,
            step: self.steps() + 1,
            has_reported_signal: self.stop.has_reported_signal,
            weight,
            norm_sq,
            changed_norm_sq: None,
        };
        let mut decision = decide(&setting, &facts);
        match (decision.as_ref().map(|decision| (decision.action, decision.stop)), facts.changer) {
            (Ok((Action::None, stop)), _) => {
                self.stop.is_requested = stop;
                return Ok(None);
            }
            (Ok((Action::Update { .. }, _)), Some(root)) => {
                buckets = self.change_gradients(buckets, &facts, root, change)?;
                setting.changed_norm_sq = Some(self.comm.norm_sq(&buckets)?);
                decision = decide(&setting, &facts);
            }
            _ => {}
        }
        self.stop.has_reported_signal = facts.signalled;
        let norm_sq = norm_sq.map(|before| setting.changed_norm_sq.unwrap_or(before));
        Ok(Some(Averaged { buckets, facts, decision: decision?, norm_sq, overlapped, kept: Vec::new() }))
    }

    fn change_gradients(
        &self,
        buckets: Vec<Tensor<1>>,
        facts: &Facts,
        root: usize,
        change: Option<Change>,
    ) -> Result<Vec<Tensor<1>>> {
        let trainable = self.layout().catalog.with_role(Role::Trainable);
        let present: Vec<_> = trainable.filter(|index| !facts.absent.contains(index)).collect();
        let mut changed = change::apply(&self.comm, &self.owned(buckets), &present, root, change)?;
        Ok(self.plan.buckets.iter().map(|bucket| changed.take_flat(bucket)).collect())
    }

    fn owned(&self, buckets: Vec<Tensor<1>>) -> OwnedTensors {
        let mut values = OwnedTensors::new(self.layout());
        self.plan.buckets.iter().zip(buckets).for_each(|(bucket, flat)| values.put_flat(bucket, flat));
        values
    }

    /// Ends a step that does not count.
    pub(crate) fn abandon(&mut self, model: &dyn AnyModel) {
        self.comm.end_step();
        self.buffers.undo_step(model, &self.comm.layout().catalog);
        self.phase = Phase::Between(Vec::new());
    }

    /// Counts the step, and gives the gradients to apply, unless it is skipped.
    pub(crate) fn commit(
        &mut self,
        model: &dyn AnyModel,
        averaged: Averaged,
    ) -> Result<(StepReport, Option<Gradients>)> {
        let Averaged { buckets, facts, decision, norm_sq, overlapped, .. } = averaged;
        let (layout, values) = (self.layout().clone(), self.owned(buckets.clone()));
        // Kernels write in place only to a buffer that nothing else refers to by then.
        let is_reusable = !layout.is_divided() && !self.config.bf16_wire;
        self.phase = Phase::Between(if is_reusable { buckets } else { Vec::new() });
        self.learn(&facts);
        self.progress.step += 1;
        self.seeds.start_step(&self.progress);

        let (step, stop) = (self.steps(), decision.stop);
        let report = StepReport { step, stop, overlapped_buckets: overlapped, ..StepReport::default() };
        let Action::Update { scale, noise } = decision.action else {
            self.buffers.undo_step(model, &layout.catalog);
            return Ok((StepReport { skipped: true, ..report }, None));
        };
        self.keep_buffers(model, facts.first_rank_with_samples().unwrap_or(0))?;
        let noise = noise.map(|[micro_batch, whole]| self.progress.noise.observe(micro_batch, whole));
        let is_present =
            |index| layout.catalog[index].role == Role::Trainable && !facts.absent.contains(&index);
        let present = (0..layout.catalog.len()).map(is_present).collect();
        let rates = facts.rates.map(|(_, rates)| rates);
        let gradients = Gradients { plan: self.plan.clone(), values, present, scale, rates };
        Ok((StepReport { grad_norm: norm_sq.map(f64::sqrt), noise, ..report }, Some(gradients)))
    }

    /// Training may read any buffer but batch norm's, so all ranks go on from those of `root`.
    fn keep_buffers(&mut self, model: &dyn AnyModel, root: usize) -> Result<()> {
        let catalog = &self.comm.layout().catalog;
        if !std::mem::replace(&mut self.has_checked_statistics, true)
            && self.comm.rank() == root
            && let Some(index) = self.buffers.coarse_statistic(catalog)
        {
            say::warn(format!(
                "Burn's batch norm keeps `{}` in half precision, where small updates are lost: \
                 call `burn_ddp::layers::batch_norm`, which keeps it in f32",
                catalog[index].path
            ));
        }
        let read = self.buffers.at_pass().only(catalog, |entry| !entry.is_statistic);
        if self.comm.group().world_size() > 1 && read.0.iter().any(Option::is_some) {
            self.comm.broadcast_buffers(read, root)?.restore(model, catalog);
            self.buffers.keep_pass(model, catalog);
        }
        self.buffers.keep_step();
        Ok(())
    }

    /// The first gradients fix the order of the buckets, and any can change a parameter's expected uses.
    fn learn(&mut self, facts: &Facts) {
        for (index, uses) in uses::learn(&self.plan.uses, &mut self.progress.fewer_uses, facts) {
            Arc::make_mut(&mut self.plan).uses[index] = uses;
        }
        if !facts.order.is_empty() {
            self.replan(Some(facts.order.clone()), self.plan.uses.clone());
        }
    }
}
