//! What lasts from one step to the next, for a replica and a reducer alike.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use burn_ddp_allreduce::GroupError;
use burn_ddp_allreduce::internal::LongTimeout;
use burn_ddp_kernels::ForwardPass;
use burn_ddp_kernels::costs::{self, Cost};
use burn_ddp_kernels::pack::SquaredNorm;
use burn_ddp_launch::internal::{StopSignal, lock};
use burn_ddp_optim::NoiseMeter;

use super::admit::{Count, HalfSums, MicroBatchFor, Origin};
use super::decide::Measured;
use super::deferred::Unconfirmed;
use super::monitor::Monitor;
use super::pass::{OpenStep, Pass};
use super::readiness::learn_uses;
use super::same_batches::SameBatches;
use super::seeds::Seeds;
use super::summary::StepSummary;
use super::{Request, StepMode, StepReport};
use crate::WaitReason;
use crate::autodiff::DepthHints;
use crate::comm::{Comm, drift, start};
use crate::config::{NonFinite, Sharding};
use crate::error::{DdpError, Result};
use crate::job::MicroBatchId;
use crate::params::buffers::{Rollback, Snapshot};
use crate::params::walk::AnyModel;
use crate::params::{Entry, OwnedTensors, Plan, Progress, Role, bucket_cap, gather_window};
use crate::reduce::{self, SharedReduction, Totals};
use crate::strategy::first_that_holds;

const TOO_EARLY: &str =
    "the loader has more micro-batches for this step: accumulate until `loader.ends_step()`";
const TOO_LATE: &str =
    "the loader has gone on to its next global batch: take a step when `loader.ends_step()`";
const LOOKED_AHEAD: &str = "the loop took a batch from the loader before it had trained on the one before, as `peekable()` \
    does, which moves the ends of steps: train on each batch before you take the next, and ask `loader.ends_epoch()` \
    whether it is the last. To skip a batch, pass `MicroBatch::empty()`";

pub(crate) struct Driver {
    pub(crate) comm: Comm,
    pub(crate) hints: Arc<DepthHints>,
    pub(crate) plan: Arc<Plan>,
    pub(crate) progress: Progress,
    pub(super) phase: Phase,
    pub(crate) stop: Stop,
    signal: StopSignal,
    pub(super) reduction: SharedReduction,
    pub(super) buffers: Rollback,
    pub(crate) seeds: Seeds,
    pub(crate) monitor: Monitor,
    pub(super) half_sums: HalfSums,
    pub(super) same_batches: SameBatches,
    /// Micro-batches up to this serial number belong to earlier steps, or came before the replica was built.
    pub(super) spent_serial: usize,
    /// Under sharding, measures the memory of the first forward pass.
    pub(super) first_forward: Option<ForwardPass>,
    /// Extends the job's deadlines until the first step has compiled its kernels.
    pub(super) first_step_timeout: Option<LongTimeout>,
}

/// Where a replica stands between its calls.
pub(super) enum Phase {
    /// The last step is complete, and no micro-batch of the next has come.
    Ready,
    Accumulating(Box<OpenStep>),
    /// A call is at work on the step. A later call finds this only if that one broke off.
    Busy,
    /// The device has decided the last step, and the host has yet to check it.
    Unconfirmed(Box<Unconfirmed>),
    /// A deferred step has changed the weights and should not have, for this reason. The replica stays like this.
    Failed(String),
}

/// The wishes to stop, from the program or from a signal.
#[derive(Default)]
pub(crate) struct Stop {
    /// The program's request is for one step. A signal stays for all later ones.
    pub(crate) is_requested: bool,
    /// The signal that a confirmed step has told all ranks of.
    pub(crate) reported_signal: Option<i32>,
    /// The last step's report, if it said to stop.
    pub(crate) report: Option<StepReport>,
    /// The request and the signal that came with a deferred step. They were known too late for its report, and go into
    /// the next.
    pub(super) delayed: (bool, Option<i32>),
}

impl Stop {
    /// Adds the delayed wishes to a step that reports at once.
    pub(super) fn catch_up(&mut self, summary: &mut StepSummary) {
        let (stop, signal) = std::mem::take(&mut self.delayed);
        summary.stop |= stop;
        summary.signal = summary.signal.or(signal);
    }
}

impl Driver {
    pub(crate) fn new(comm: Comm, timeout: LongTimeout, model: &impl Module) -> Result<Self> {
        let (config, catalog) = (comm.config(), comm.catalog());
        let cap = bucket_cap(catalog, config.bucket_bytes);
        let plan = Arc::new(Plan::new(catalog, cap, None, vec![1; catalog.len()]));
        let noise = NoiseMeter::new(config.noise_smoothing);
        let progress = Progress { step: 0, seed: start::seed(&comm)?, noise, fewer_uses: Default::default() };
        comm.job().usage().trains = true;
        comm.job().usage().training_device = model.devices().into_iter().find(Device::is_autodiff);
        let spent_serial = comm.job().assignments().newest.as_ref().map_or(0, |id| id.serial);
        Ok(Self {
            hints: DepthHints::new(catalog),
            reduction: reduce::new(&comm, &plan),
            plan,
            seeds: Seeds::new(&comm, &progress),
            progress,
            phase: Phase::Ready,
            stop: Stop::default(),
            signal: StopSignal::listen().map_err(GroupError::from)?,
            buffers: Rollback::new(Snapshot::take(model, catalog)),
            monitor: Monitor::new(comm.group()),
            half_sums: HalfSums::new(catalog, config.precision),
            same_batches: SameBatches::new(config, comm.group().world_size()),
            spent_serial,
            first_forward: (config.sharding != Sharding::None).then(ForwardPass::expect),
            first_step_timeout: Some(timeout),
            comm,
        })
    }

    pub(crate) fn is_accumulating(&self) -> bool {
        matches!(&self.phase, Phase::Accumulating(step) if step.local_weight + step.global_weight > 0.0)
    }

    /// Whether the host waits for the next step. All ranks that may defer get the same answer. Of several reasons to
    /// wait, a lasting one comes first.
    pub(super) fn choose_mode(&self, may_defer: bool) -> StepMode {
        if !may_defer {
            return StepMode::Waiting(WaitReason::NotAsked);
        }
        let catalog = self.comm.catalog();
        let has_other_buffers = catalog.with_role(Role::Buffer).any(|index| !catalog[index].is_statistic);
        let reason = self.comm.strategy.never_defers.or(first_that_holds([
            (self.micro_batch_id().as_ref().is_some_and(MicroBatchId::is_balanced), WaitReason::Balance),
            (has_other_buffers && self.comm.group().world_size() > 1, WaitReason::SharedBuffers),
            (self.plan.order.is_none(), WaitReason::FirstStep),
            (self.stop.reported_signal.is_some(), WaitReason::Stopping),
        ]));
        reason.map_or(StepMode::Deferred, StepMode::Waiting)
    }

    /// Whether each rank measures its own gradients.
    pub(super) fn measures(&self) -> bool {
        self.comm.config().non_finite != NonFinite::Ignore || self.comm.config().noise_scale
    }

    /// Whether ranks measure the averaged gradient.
    pub(super) fn needs_norm(&self) -> bool {
        self.comm.config().max_grad_norm.is_some()
            || self.comm.config().noise_scale
            || self.monitor.is_watched()
    }

    pub(super) fn wants_loss(&self, request: &Request) -> bool {
        (request.may_defer && !request.is_joining) || self.monitor.is_watched()
    }

    /// Whether the loop has gone on past the step that reported a signal. Under a run that is no error, because the run
    /// saves only at `end_step`, which may be several steps away.
    pub(super) fn is_interrupted(&self) -> bool {
        self.stop.reported_signal.is_some() && !self.monitor.is_watched()
    }

    pub(crate) fn is_drift_check_due(&self, step: u64) -> bool {
        let every = self.comm.config().drift_check_every;
        every > 0 && step > 0 && step.is_multiple_of(every)
    }

    /// That of the micro-batch that was last handed out, unless an earlier step has had it.
    pub(super) fn micro_batch_id(&self) -> Option<MicroBatchId> {
        self.comm.job().assignments().newest.clone().filter(|id| id.serial > self.spent_serial)
    }

    /// Enters a micro-batch in the open step, which it begins if need be.
    pub(super) fn add_to_step(&mut self, micro_batch: &MicroBatchFor, is_last: bool) -> Result<OpenStep> {
        let MicroBatchFor { model, count, joins_ranks, joined_statistics, origin, loss } = micro_batch;
        let id = self.micro_batch_id();
        let ranks = self.comm.group().world_size();
        if let Some(MicroBatchId { count: of, .. }) = id
            && *joins_ranks
            && of > ranks
        {
            return Err(DdpError::Step(format!(
                "`SyncBatchNorm` and differentiable collectives join the micro-batches that run side by side, but the \
                 global batch has {of} and the job {ranks} ranks: give each rank one"
            )));
        }
        let mut step = match std::mem::replace(&mut self.phase, Phase::Busy) {
            Phase::Ready => OpenStep::new(&self.comm, &self.plan, &self.reduction),
            Phase::Accumulating(step) => *step,
            Phase::Busy => return Err(DdpError::Step("an earlier step broke off halfway".into())),
            Phase::Unconfirmed(_) | Phase::Failed(_) => {
                unreachable!("every call confirms the last step first")
            }
        };
        let catalog = self.comm.catalog();
        if let Some(forward) = self.first_forward.take_if(|_| loss.is_some()) {
            let largest = catalog.entries.iter().map(Entry::bytes).max().unwrap_or(0);
            forward.end(largest + gather_window(catalog, self.comm.config().bucket_bytes));
        }
        self.comm.job().usage().micro_batches += 1;
        self.same_batches.note_micro_batch(self.comm.job().usage().has_sharded_data);
        step.local_weight += count.weight();
        step.summary.note_loss(self.comm.rank(), *count);
        step.losses.extend(loss.clone().map(|loss| (loss, count.weight())));
        if !matches!(origin, Origin::Nowhere) {
            step.local_divisor += count.scale();
        }
        // A forward pass over no samples leaves NaN in the running statistics.
        // Under a global batch, only a rank's first micro-batch moves its buffers. So rank 0's follow micro-batch 0.
        if *count != Count::Empty && id.as_ref().is_none_or(MicroBatchId::is_first) {
            self.buffers.keep_pass(*model, catalog);
        } else {
            self.buffers.undo_pass(*model, catalog, joined_statistics);
        }
        if id.is_some() && !is_last {
            self.buffers.hide_step(*model, catalog);
        }
        // Two global batches in one step would draw the same random numbers.
        if let (Some(earlier), Some(new)) = (&step.id, &id)
            && new.is_first()
            && new.loader == earlier.loader
            && new.serial != earlier.serial
        {
            step.note_gradient_error(Some(TOO_LATE.into()));
        }
        step.id = id;
        Ok(step)
    }

    /// Checks that the loader, too, takes this micro-batch for the step's last.
    pub(super) fn check_end_of_step(&mut self, step: &mut OpenStep, is_joining: bool) {
        let mut usage = self.comm.job().usage();
        let is_short = usage.micro_batches < std::mem::take(&mut usage.expected_micro_batches);
        step.note_gradient_error(is_short.then(|| LOOKED_AHEAD.into()));
        let Some(id) = &step.id else { return };
        self.spent_serial = id.serial;
        step.note_gradient_error((!id.is_last() && !is_joining).then(|| TOO_EARLY.into()));
    }

    /// What this rank knows of the step after its last pass. Unless the step is deferred, that waits for the device.
    pub(super) fn summarise(&mut self, pass: &Pass, request: &Request) -> Result<StepSummary> {
        let step = &pass.step;
        let rank = self.comm.rank();
        let reduction = lock(&self.reduction);
        let failed = |error| self.comm.abort(DdpError::device(error));
        let norm_sq = || SquaredNorm::total(reduction.norms());
        let mut summary = StepSummary {
            is_asked_for: !request.is_joining,
            stop: std::mem::take(&mut self.stop.is_requested),
            signal: self.signal.received(),
            epochs: std::mem::take(&mut self.comm.job().usage().started_epochs),
            rates: request.rates.clone().map(|rates| (rank, rates)),
            changer: request.change.is_some().then_some(rank),
            has_global_batch: step.id.is_some(),
            is_overused: reduction.measures_in_parts(),
            fingerprints: Vec::from_iter(self.same_batches.fingerprints(|| norm_sq().ok())),
            ..step.summary.clone()
        };
        summary.note_uses(&step.uses, self.comm.catalog(), &self.plan);
        if pass.mode() != StepMode::Deferred {
            let timed = step.id.as_ref().filter(|id| id.is_balanced());
            // Reading the norms waits for the device, so that its work counts in this rank's time.
            if self.measures() || timed.is_some() {
                summary.note_norms(rank, norm_sq().map_err(failed)?);
            }
            if let Some(loss) = self.wants_loss(request).then(|| step.loss(1.0)).flatten() {
                costs::count(Cost::Read);
                let loss: f32 = loss.try_into_scalar().map_err(failed)?;
                summary.totals.loss = loss.into();
                summary.totals.loss_weight = step.losses.iter().map(|(_, weight)| weight).sum();
            }
            summary.seconds_each.extend(timed.map(|id| id.seconds_each(self.comm.group())));
        }
        summary.pace = Some(self.monitor.end_lap(step));
        Ok(summary)
    }

    /// `summary` is that of all ranks, so all come to the same shares of the next global batch.
    pub(super) fn note_speeds(&self, step: &OpenStep, summary: &StepSummary) {
        let ranks = self.comm.group().world_size();
        if let Some(id) = &step.id
            && summary.seconds_each.len() == ranks
        {
            let is_lockstep = self.comm.config().shards_gradients();
            self.comm
                .job()
                .assignments()
                .balancer(id.count, ranks)
                .observe(&summary.seconds_each, is_lockstep);
        }
    }

    pub(super) fn by_parameter(&self, buckets: Vec<Tensor<1>>) -> OwnedTensors {
        let mut values = OwnedTensors::new(self.comm.layout());
        self.plan.buckets.iter().zip(buckets).for_each(|(bucket, flat)| values.put_flat(bucket, flat));
        values
    }

    /// Ends a step that does not count.
    pub(super) fn abandon(&mut self, model: &dyn AnyModel) {
        self.comm.gatherer.iter().for_each(|gatherer| gatherer.end_step());
        self.buffers.undo_step(model, self.comm.catalog());
        self.phase = Phase::Ready;
    }

    /// Comes before micro-batches that are only measured. It gives this rank's count of those that were trained on.
    pub(crate) fn begin_rehearsal(&mut self) -> Result<u64> {
        if !matches!(self.phase, Phase::Ready) || self.monitor.is_watched() {
            return Err(DdpError::Step(
                "fit the batch size between steps, and before the run's `init`".into(),
            ));
        }
        self.comm.job().usage().note_sharded_data();
        // A trial's forward pass says nothing of the real ones'.
        self.first_forward = None;
        Ok(self.comm.job().usage().micro_batches)
    }

    pub(crate) fn end_rehearsal(&mut self, micro_batches: u64, model: &dyn AnyModel) {
        self.abandon(model);
        self.comm.job().usage().micro_batches = micro_batches;
        self.first_forward = (self.comm.config().sharding != Sharding::None).then(ForwardPass::expect);
        super::return_to_stream(self.comm.job(), &self.comm.catalog().device);
    }

    /// Builds the step's report, and gives the step to the noise meter and the monitor.
    pub(super) fn report(&mut self, measured: &Measured, is_update: bool) -> StepReport {
        let Measured { summary, mode, weight, overlapped, .. } = measured;
        let Totals { loss, loss_weight, .. } = summary.totals;
        let mut report = StepReport {
            step: self.progress.step,
            skipped: !is_update,
            stop: summary.says_stop(),
            mode: *mode,
            overlapped_buckets: *overlapped,
            samples: summary.does_not_count.is_none().then_some(*weight as usize),
            loss: (loss_weight > 0.0).then(|| loss / loss_weight),
            ..StepReport::default()
        };
        if is_update {
            report.grad_norm =
                measured.norm_sq.map(|before| measured.changed_norm_sq.unwrap_or(before).sqrt());
            if self.comm.config().noise_scale {
                report.noise =
                    measured.noise().map(|[small, large]| self.progress.noise.observe(small, large));
            }
        }
        self.monitor.note(report, summary);
        report
    }

    /// The first step fixes the order of the buckets, and any step can change how many gradients a parameter is
    /// expected to get.
    pub(super) fn learn_plan(&mut self, summary: &StepSummary) {
        for (index, uses) in learn_uses(&self.plan.uses, &mut self.progress.fewer_uses, summary) {
            Arc::make_mut(&mut self.plan).uses[index] = uses;
        }
        if !summary.order.is_empty() {
            self.replan(Some(summary.order.clone()), self.plan.uses.clone());
        }
    }

    pub(super) fn replan(&mut self, order: Option<Vec<usize>>, uses: Vec<u32>) {
        let catalog = self.comm.catalog();
        self.plan =
            Arc::new(Plan::new(catalog, bucket_cap(catalog, self.comm.config().bucket_bytes), order, uses));
        self.phase = Phase::Ready;
    }

    /// Gives all ranks the buffers of `root`, since the next forward pass may read them. Batch norm's statistics are
    /// left out, because training does not read those.
    pub(super) fn share_buffers(&mut self, model: &dyn AnyModel, root: usize) -> Result<()> {
        let catalog = self.comm.catalog();
        let read = self.buffers.at_pass().only(catalog, |entry| !entry.is_statistic);
        if self.comm.group().world_size() > 1 && read.0.iter().any(Option::is_some) {
            drift::broadcast_buffers(&self.comm.calls.all, read, root)?.restore(model, catalog);
            self.buffers.keep_pass(model, catalog);
        }
        self.buffers.keep_step();
        Ok(())
    }

    /// Gives every rank all of rank 0's buffers.
    pub(crate) fn agree_on_buffers(&mut self, model: &dyn AnyModel) -> Result<Snapshot> {
        let catalog = self.comm.catalog();
        let agreed = drift::buffers_of_rank_0(&self.comm.calls.all, Snapshot::take(model, catalog))?;
        agreed.restore(model, catalog);
        self.buffers.keep_pass(model, catalog);
        if !self.is_accumulating() {
            self.buffers.keep_step();
        }
        Ok(agreed)
    }

    /// Runs an evaluation on random numbers of its own. Collective.
    pub(crate) fn evaluate<T>(&mut self, run: impl FnOnce() -> T) -> Result<T> {
        self.seeds.start_evaluation(&self.progress)?;
        let was_evaluating = std::mem::replace(&mut self.comm.job().usage().is_evaluating, true);
        let result = run();
        self.comm.job().usage().is_evaluating = was_evaluating;
        self.seeds.end_evaluation();
        // The program may call the group next, and the other ranks may still be evaluating.
        self.comm.job().serve_gathers()?;
        self.comm.check()?;
        Ok(result)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.comm.group().write_trace_if_failed();
    }
}
