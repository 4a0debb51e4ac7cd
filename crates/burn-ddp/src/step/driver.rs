//! Owns a step from its first micro-batch to its decision, and what lasts from one step to the next.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn_ddp_allreduce::internal::Patience;
use burn_ddp_optim::NoiseMeter;

use super::admit::Admitted;
use super::averaged::Averaged;
use super::backward::{Backward, Ended, Hold, Outlet};
use super::decide::{Action, Setting, decide};
use super::facts::{Facts, Intent};
use super::open::OpenStep;
use super::report::{MicroBatch, StepReport};
use super::round::Round;
use super::seeds;
use super::stop::Stop;
use crate::autodiff::{DepthHints, tap};
use crate::comm::Comm;
use crate::config::{DdpConfig, NonFinite, Sharding};
use crate::error::{DdpError, Result};
use crate::params::buffers::{Rollback, Snapshot};
use crate::params::walk::AnyModel;
use crate::params::{Layout, OwnedTensors, Plan, Progress, Role, bucket_cap};
use crate::update::Gradients;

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
    stop: Stop,
    /// Until the first step has compiled its kernels.
    patience: Option<Patience>,
}

/// The step, in its order.
impl Driver {
    /// Checks a micro-batch of `model`, whose forward pass is done.
    pub(crate) fn admit<'a>(&self, model: &'a dyn AnyModel, micro_batch: MicroBatch) -> Result<Admitted<'a>> {
        self.comm.check()?;
        let mut admitted = Admitted::check(model, &self.layout().catalog, micro_batch)?;
        admitted.nodes.extend(self.comm.end_forward());
        Ok(admitted)
    }

    /// Takes a micro-batch that is not the step's last.
    pub(crate) fn accumulate(&mut self, micro_batch: Admitted) -> Result<()> {
        let mut step = self.begin(&micro_batch)?;
        let step = if matches!(self.config.sharding, Sharding::Gradients | Sharding::Parameters) {
            let round = Round::open(&self.comm, &mut step, false)?;
            self.backward(step, round, micro_batch)?.close(|_| unreachable!("this rank has more to come"))?.0
        } else {
            self.backward(step, Hold, micro_batch)?.close()
        };
        self.phase = Phase::Accumulating(Box::new(step));
        Ok(())
    }

    /// Takes the last micro-batch, and decides. `None` means that all ranks were joining.
    pub(crate) fn average(&mut self, mut micro_batch: Admitted, intent: Intent) -> Result<Option<Averaged>> {
        let (model, intent) = (micro_batch.model, self.stop.add_to(intent));
        let measures = self.config.non_finite != NonFinite::Ignore || self.config.noise_scale;
        let mut step = self.begin(&micro_batch)?;
        let facts = loop {
            let round = Round::open(&self.comm, &mut step, true)?;
            let ended = self.backward(step, round, micro_batch)?;
            let facts;
            (step, facts) = ended.close(|step| step.facts(self.comm.rank(), &intent, measures))?;
            match facts {
                Some(facts) => break facts,
                // Another rank has more micro-batches.
                None => micro_batch = Admitted::empty(model),
            }
        };
        self.comm.end_step();
        self.patience = None;
        let averaged = self.decide(step, facts);
        if !matches!(averaged, Ok(Some(_))) {
            self.abandon(model);
        }
        averaged
    }

    fn begin(&mut self, micro_batch: &Admitted) -> Result<OpenStep> {
        let mut step = match std::mem::replace(&mut self.phase, Phase::Lent) {
            Phase::Between(spare) => OpenStep::new(self.layout(), &self.plan, spare),
            Phase::Accumulating(step) => *step,
            Phase::Lent => return Err(DdpError::Step("an earlier step broke off halfway".into())),
        };
        let catalog = &self.comm.layout().catalog;
        if micro_batch.loss.is_some() {
            step.held += micro_batch.weight();
            step.tally.note_loss(micro_batch.samples);
            self.buffers.keep_pass(micro_batch.model, catalog);
        } else {
            // A forward pass over no samples leaves NaN in the running statistics.
            self.buffers.undo_pass(micro_batch.model, catalog);
        }
        Ok(step)
    }

    fn backward<O: Outlet>(&self, step: OpenStep, outlet: O, micro_batch: Admitted) -> Result<Ended<O>> {
        let weight = micro_batch.weight();
        let mut pass = Backward::new(step, outlet, weight, self.config.overlap);
        if let Admitted { model, loss: Some(loss), nodes, .. } = micro_batch {
            pass = self.comm.during_backward(weight, || tap::backward(model, loss, nodes, pass));
        }
        self.hints.end_pass();
        self.comm.end_backward();
        Ok(pass.end()?)
    }

    fn decide(&mut self, step: OpenStep, facts: Facts) -> Result<Option<Averaged>> {
        let (config, weight, overlapped) = (&self.config, step.sent, step.overlapped);
        let buckets = step.gradients.into_buckets();
        let needs_norm = weight > 0.0 && (config.max_grad_norm.is_some() || config.noise_scale);
        let norm_sq = needs_norm.then(|| self.comm.norm_sq(&buckets)).transpose()?;
        let (catalog, has_reported_signal) = (&step.layout.catalog, self.stop.has_reported_signal);
        let setting =
            Setting { config, catalog, step: self.steps() + 1, has_reported_signal, weight, norm_sq };
        let decision = decide(&setting, &facts);
        if let Ok(decision) = &decision
            && decision.action == Action::None
        {
            self.stop.is_requested = decision.stop;
            return Ok(None);
        }
        self.stop.has_reported_signal = facts.signalled;
        Ok(Some(Averaged { buckets, facts, decision: decision?, norm_sq, overlapped }))
    }

    /// Ends a step that does not count.
    pub(crate) fn abandon(&mut self, model: &dyn AnyModel) {
        self.buffers.undo_step(model, &self.comm.layout().catalog);
        self.phase = Phase::Between(Vec::new());
        self.reseed();
    }

    /// Counts the step, and gives the gradients to apply, unless it is skipped.
    pub(crate) fn commit(
        &mut self,
        model: &dyn AnyModel,
        averaged: Averaged,
    ) -> (StepReport, Option<Gradients>) {
        let Averaged { buckets, facts, decision, norm_sq, overlapped } = averaged;
        let layout = self.layout().clone();
        let mut values = OwnedTensors::new(&layout);
        for (bucket, flat) in self.plan.buckets.iter().zip(&buckets) {
            values.put_flat(bucket, flat.clone());
        }
        // Kernels write in place only to a buffer that nothing else refers to by then.
        let is_reusable = !layout.is_divided() && !self.config.bf16_wire;
        self.phase = Phase::Between(if is_reusable { buckets } else { Vec::new() });
        self.learn(&facts);
        self.progress.step += 1;
        self.reseed();

        let (step, stop) = (self.steps(), decision.stop);
        let report = StepReport { step, stop, overlapped_buckets: overlapped, ..StepReport::default() };
        let Action::Update { scale, noise } = decision.action else {
            self.buffers.undo_step(model, &layout.catalog);
            return (StepReport { skipped: true, ..report }, None);
        };
        self.buffers.keep_step();
        let noise = noise.map(|[micro_batch, whole]| self.progress.noise.observe(micro_batch, whole));
        let is_present =
            |index| layout.catalog[index].role == Role::Trainable && !facts.absent.contains(&index);
        let present = (0..layout.catalog.len()).map(is_present).collect();
        let rates = facts.rates.map(|(_, rates)| rates);
        let gradients = Gradients { plan: self.plan.clone(), values, present, scale, rates };
        (StepReport { grad_norm: norm_sq.map(f64::sqrt), noise, ..report }, Some(gradients))
    }

    /// The first gradients fix the order of the buckets, and any can raise a parameter's expected uses.
    fn learn(&mut self, facts: &Facts) {
        for (index, uses) in &facts.overused {
            Arc::make_mut(&mut self.plan).uses[*index] = *uses;
        }
        if !facts.order.is_empty() {
            self.replan(Some(facts.order.clone()), self.plan.uses.clone());
        }
    }
}

/// Between steps.
impl Driver {
    pub(crate) fn new(config: &DdpConfig, comm: Comm, model: &dyn AnyModel, seed: u64) -> Result<Self> {
        let catalog = &comm.layout().catalog;
        let plan = Plan::new(catalog, bucket_cap(catalog, config.bucket_bytes), None, vec![1; catalog.len()]);
        let driver = Self {
            config: config.clone(),
            hints: DepthHints::new(catalog),
            plan: Arc::new(plan),
            progress: Progress { step: 0, seed, noise: NoiseMeter::new(config.noise_smoothing) },
            phase: Phase::Between(Vec::new()),
            buffers: Rollback::new(Snapshot::take(model, catalog)),
            stop: Stop::listen()?,
            patience: Some(comm.group().be_patient()),
            comm,
        };
        driver.reseed();
        Ok(driver)
    }

    pub(crate) fn config(&self) -> &DdpConfig {
        &self.config
    }

    pub(crate) fn comm(&self) -> &Comm {
        &self.comm
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        self.comm.layout()
    }

    pub(crate) fn hints(&self) -> &Arc<DepthHints> {
        &self.hints
    }

    pub(crate) fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.progress
    }

    pub(crate) fn steps(&self) -> u64 {
        self.progress.step
    }

    pub(crate) fn is_accumulating(&self) -> bool {
        matches!(&self.phase, Phase::Accumulating(step) if step.has_samples())
    }

    pub(crate) fn request_stop(&mut self) {
        self.stop.is_requested = true;
    }

    /// Goes on from a checkpoint, whose buffers `model` has.
    pub(crate) fn resume(
        &mut self,
        model: &dyn AnyModel,
        progress: Progress,
        order: Option<Vec<usize>>,
        uses: Vec<u32>,
    ) {
        let noise = progress.noise.with_smoothing(self.config.noise_smoothing);
        self.progress = Progress { noise, ..progress };
        self.replan(order, uses);
        self.buffers = Rollback::new(Snapshot::take(model, &self.layout().catalog));
        self.reseed();
    }

    fn replan(&mut self, order: Option<Vec<usize>>, uses: Vec<u32>) {
        let catalog = &self.layout().catalog;
        self.plan = Arc::new(Plan::new(catalog, bucket_cap(catalog, self.config.bucket_bytes), order, uses));
        self.phase = Phase::Between(Vec::new());
    }

    pub(crate) fn reseed(&self) {
        seeds::start_step(&self.layout().catalog.device, self.comm.rank(), &self.progress);
    }

    /// Gives every rank rank 0's buffers.
    pub(crate) fn agree_on_buffers(&mut self, model: &dyn AnyModel) -> Result<Snapshot> {
        let catalog = &self.comm.layout().catalog;
        let agreed = self.comm.agree_on_buffers(Snapshot::take(model, catalog))?;
        agreed.restore(model, catalog);
        self.buffers.keep_pass(model, catalog);
        if !self.is_accumulating() {
            self.buffers.keep_step();
        }
        Ok(agreed)
    }

    /// Runs the drift check if one is due after `step`.
    pub(crate) fn check_drift(&self, model: &dyn AnyModel, step: u64) -> Result<()> {
        let every = self.config.drift_check_every;
        let is_due = every > 0 && step > 0 && step.is_multiple_of(every);
        if is_due { self.comm.check_drift(model, step) } else { Ok(()) }
    }
}
