//! Owns a step from its first micro-batch to its decision, and what lasts from one step to the next.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn_ddp_allreduce::internal::FirstStepTimeout;
use burn_ddp_kernels::ForwardPass;

use self::state::State;
use super::StepMode;
use super::admit::{Admitted, Count, Origin};
use super::averaged::{Averaged, Decided, DecidedOn};
use super::backward::{Backward, Ended, Hold, Outlet};
use super::decide::{Action, Setting, decide};
use super::facts::{Facts, Intent, Timing};
use super::half::HalfSums;
use super::monitor::Monitor;
use super::open::OpenStep;
use super::round::Round;
use super::same_batches::{Fingerprints, SameBatches};
use super::seeds::Seeds;
use super::stop::Stop;
use crate::autodiff::DepthHints;
use crate::autodiff::tap::{self, Kept, Sink};
use crate::comm::Comm;
use crate::config::{DdpConfig, NonFinite};
use crate::error::{DdpError, Result};
use crate::job::{Ticket, Usage};
use crate::params::buffers::Rollback;
use crate::params::walk::AnyModel;
use crate::params::{Entry, Memory, OwnedTensors, Plan, Progress, Role, gather_window};
use crate::update::{Change, change};

mod between;
mod commit;
mod dealt;
mod deferred;
mod state;

pub(crate) struct Driver {
    config: DdpConfig,
    comm: Comm,
    hints: Arc<DepthHints>,
    plan: Arc<Plan>,
    progress: Progress,
    state: State,
    buffers: Rollback,
    seeds: Seeds,
    /// PowerSGD's.
    memory: Memory,
    stop: Stop,
    monitor: Monitor,
    half_sums: HalfSums,
    same_batches: SameBatches,
    usage: Usage,
    /// Tickets up to this serial number belong to earlier steps, or came before the replica was built.
    spent_ticket: u64,
    /// Under sharding, measures the memory of the first forward pass.
    first_forward: Option<ForwardPass>,
    /// Extends the job's deadlines until the first step has compiled its kernels.
    first_step_timeout: Option<FirstStepTimeout>,
}

/// From a micro-batch to a decision. `replica/step.rs` calls these, and then `commit`.
impl Driver {
    /// Takes a micro-batch that is not the step's last, and gives the gradients that are for other replicas.
    pub(crate) fn accumulate(&mut self, micro_batch: Admitted) -> Result<Vec<Kept>> {
        let mut step = self.begin(&micro_batch, false)?;
        let Admitted { count, origin, .. } = micro_batch;
        let (step, kept) = if self.config.shards_gradients() {
            let round = Round::open(&self.comm, &self.config, &mut step, false, Timing::default())?;
            let (ended, kept) = self.backward(step, round, count, origin)?;
            (ended.close(|_| unreachable!("this rank has more to come"))?.0, kept)
        } else {
            let (ended, kept) = self.backward(step, Hold, count, origin)?;
            (ended.close(), kept)
        };
        self.state = State::Accumulating(Box::new(step));
        Ok(kept)
    }

    /// Takes the last micro-batch, and decides. `None` means that all ranks were joining.
    pub(crate) fn average(
        &mut self,
        micro_batch: Admitted,
        intent: Intent,
        change: Option<Change>,
    ) -> Result<Option<Averaged>> {
        let wants_loss = intent.wants_loss || self.monitor.is_watched();
        let epochs = self.usage.take_started_epochs();
        let intent = Intent { changes: change.is_some(), wants_loss, epochs, ..self.stop.add_to(intent) };
        let mut step = self.begin(&micro_batch, true)?;
        self.check_look_ahead(&mut step);
        self.spend_ticket(&mut step, &intent);
        let mut kept = Vec::new();
        let Admitted { model, count, mut origin, .. } = micro_batch;
        // If another rank has more micro-batches, this one takes part in their rounds with no gradients.
        let averaged = loop {
            let round = Round::open(&self.comm, &self.config, &mut step, true, intent.timing)?;
            let (mut ended, for_others) = self.backward(step, round, count, std::mem::take(&mut origin))?;
            kept.extend(for_others);
            if ended.is_deferred()? {
                break self.defer(ended, &intent).map(Some);
            }
            let facts;
            (step, facts) = ended.close(|step| {
                // Reading the norms waits for the device, so that its work counts in this rank's time.
                let timed = step.ticket.clone().filter(Ticket::is_balanced);
                let measures = self.measures() || timed.is_some();
                let facts = step.measured_facts(self.comm.rank(), &intent, measures)?;
                let seconds_each = Vec::from_iter(timed.map(|ticket| ticket.seconds_each(self.comm.group())));
                let fingerprints = self.fingerprints(step);
                Ok(Facts {
                    pace: Some(self.monitor.end_lap(step.load())),
                    seconds_each,
                    fingerprints,
                    ..facts
                })
            })?;
            if let Some(facts) = facts {
                let mode = StepMode::Waiting(intent.timing.reason_to_wait());
                break self.decide(step, facts, change, mode);
            }
        };
        self.comm.end_step();
        self.first_step_timeout = None;
        if !matches!(averaged, Ok(Some(_))) {
            self.abandon(model);
        }
        Ok(averaged?.map(|averaged| Averaged { kept, ..averaged }))
    }

    fn begin(&mut self, micro_batch: &Admitted, is_last: bool) -> Result<OpenStep> {
        let ticket = self.admit_ticket(micro_batch)?;
        let mut step = match std::mem::replace(&mut self.state, State::Busy) {
            State::Ready(spare) => OpenStep::new(&self.config, self.layout(), &self.plan, spare),
            State::Accumulating(step) => *step,
            State::Busy => return Err(DdpError::Step("an earlier step broke off halfway".into())),
            State::Unconfirmed(..) | State::Failed(_) => {
                unreachable!("every call confirms the last step first")
            }
        };
        let Admitted { model, count, mixed_statistics, origin, loss, .. } = micro_batch;
        if let Some(forward) = self.first_forward.take_if(|_| loss.is_some()) {
            let catalog = &self.layout().catalog;
            let largest = catalog.entries.iter().map(Entry::bytes).max().unwrap_or(0);
            forward.end(largest + gather_window(catalog, self.config.bucket_bytes));
        }
        self.usage.note_micro_batch();
        self.same_batches.note_micro_batch(self.usage.has_sharded_data());
        step.held += count.weight();
        step.tally.note_loss(*count);
        step.losses.extend(loss.clone().map(|loss| (loss, count.weight())));
        if !matches!(origin, Origin::Nowhere) {
            step.held_over += count.scale();
        }
        let catalog = &self.comm.layout().catalog;
        // A forward pass over no samples leaves NaN in the running statistics.
        // Under a global batch, only a rank's first micro-batch moves its buffers. So rank 0's follow micro-batch 0.
        match *count != Count::Empty && ticket.as_ref().is_none_or(Ticket::is_first) {
            true => self.buffers.keep_pass(*model, catalog),
            false => self.buffers.undo_pass(*model, catalog, mixed_statistics),
        }
        if ticket.is_some() && !is_last {
            self.buffers.hide_step(*model, catalog);
        }
        step.note_ticket(ticket);
        Ok(step)
    }

    fn backward<O: Outlet>(
        &mut self,
        step: OpenStep,
        outlet: O,
        count: Count,
        origin: Origin,
    ) -> Result<(Ended<O>, Vec<Kept>)> {
        let overlaps = self.config.overlap && matches!(origin, Origin::Loss { .. });
        let mut pass = Backward::new(step, outlet, count.scale(), overlaps);
        let has_gradients = !matches!(origin, Origin::Nowhere);
        let mut kept = Vec::new();
        let mut objection = None;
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
        if has_gradients && objection.is_none() {
            objection =
                self.half_sums.objection(&self.comm.layout().catalog, &ended.step.tally, &self.buffers);
        }
        ended.step.tally.note_objection(objection);
        Ok((ended, kept))
    }

    /// This rank's, or none if the step is not checked for ranks with the same batches.
    fn fingerprints(&self, step: &OpenStep) -> Vec<Fingerprints> {
        Vec::from_iter(self.same_batches.fingerprints(|| step.norm_sq().ok()))
    }

    fn check_batches(&mut self, facts: &Facts) -> Result<()> {
        self.same_batches.check(&facts.fingerprints, self.comm.group().world_size())
    }

    /// Whether each rank measures its own gradients.
    fn measures(&self) -> bool {
        self.config.non_finite != NonFinite::Ignore || self.config.noise_scale
    }

    /// Whether ranks measure the averaged gradient.
    fn needs_norm(&self) -> bool {
        self.config.max_grad_norm.is_some() || self.config.noise_scale || self.monitor.is_watched()
    }

    fn setting(&self, weight: f64, norm_sq: Option<f64>) -> Setting<'_> {
        Setting {
            config: &self.config,
            catalog: &self.layout().catalog,
            step: self.steps() + 1,
            // Under a run the next step is no error, because the run saves only at `end_step`, which may be several
            // steps away.
            has_reported_signal: self.stop.reported_signal.is_some() && !self.monitor.is_watched(),
            weight,
            norm_sq,
            changed_norm_sq: None,
        }
    }

    fn decide(
        &mut self,
        step: OpenStep,
        mut facts: Facts,
        change: Option<Change>,
        mode: StepMode,
    ) -> Result<Option<Averaged>> {
        self.check_batches(&facts)?;
        self.stop.catch_up(&mut facts);
        facts.add_up_terms();
        self.note_speeds(&step, &facts);
        let weight = step.sent;
        let overlapped = step.overlapped;
        let mut buckets = step.gradients.into_buckets(weight);
        let mut learned = Memory::new();
        if let Some(rank) = self.config.power_sgd.filter(|_| self.comm.compresses() && weight > 0.0) {
            let present = facts.present(&self.layout().catalog);
            let sum = || self.comm.sum_compressed(rank, &self.plan, buckets, &present, &self.memory);
            (buckets, learned) = self.comm.traced("PowerSGD", sum)?;
        }
        let norm_sq = (weight > 0.0 && self.needs_norm()).then(|| self.comm.norm_sq(&buckets)).transpose()?;
        let mut setting = self.setting(weight, norm_sq);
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
        let norm_sq = norm_sq.map(|before| setting.changed_norm_sq.unwrap_or(before));
        self.stop.reported_signal = facts.signal;
        let decided_on =
            DecidedOn::Host(Box::new(Decided { decision: decision?, mode, facts, weight, norm_sq }));
        Ok(Some(Averaged { buckets, decided_on, overlapped, kept: Vec::new(), learned }))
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
        self.state = State::Ready(Vec::new());
    }
}
