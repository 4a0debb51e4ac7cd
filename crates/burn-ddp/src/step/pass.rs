//! One backward pass: it takes each gradient, and lets each bucket go when it is full.
//!
//! In a round the buckets are reduced: a header, each bucket in order, a trailer, and any remainders. Otherwise they
//! stay on this rank. Under hybrid sharding, the step's last round also sums each rank's segments with their copies.
//!
//! If a deferred step has only one round, that round does not wait for the header. It then does not know the other
//! ranks' weights, so its buckets hold a weighted sum instead of a mean. The f32 of a fused optimizer has room for that.
//! With sharded gradients a step has several rounds, and only the header says which is the last. Those rounds do wait
//! for the header, which involves no device.
//!
//! A deferred round does wait for the trailer, because Burn shows how often a weight was used only when backward has
//! ended. That wait is between hosts, so the device's queue stays full. Its sums could be divided by the last step's
//! weight, but rounding would then depend on history, which a resumed run lacks.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::dead_end;
use burn_ddp_allreduce::internal::Posted;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::lock;
use serde::{Deserialize, Serialize};

use super::StepMode;
use super::admit::Count;
use super::readiness::Readiness;
use super::summary::StepSummary;
use crate::WaitReason;
use crate::autodiff::tap::{self, Kept, Place, Target};
use crate::comm::{Comm, Merge};
use crate::error::Result;
use crate::job::{MicroBatchId, RunningPass};
use crate::params::Plan;
use crate::reduce::{InFlight, SharedReduction, StepEnd, Weighting};

/// A step that has begun: what its passes have gathered so far on this rank.
pub(super) struct OpenStep {
    comm: Comm,
    plan: Arc<Plan>,
    reduction: SharedReduction,
    /// This rank's.
    pub(super) summary: StepSummary,
    /// For each pass in turn, the parameters that got gradients, and how many each got.
    pub(super) uses: Vec<(usize, u32)>,
    /// The weight of this rank's passes since the last round.
    pub(super) local_weight: f64,
    /// What the gradients of those passes are stored divided by.
    pub(super) local_divisor: f64,
    /// The weight, over all ranks, of the rounds so far.
    pub(super) global_weight: f64,
    /// The buckets that left while a gradient was still to come.
    pub(super) overlapped: usize,
    /// This rank's losses, outside the graph, with their weights.
    pub(super) losses: Vec<(Tensor<1>, f64)>,
    /// That of this rank's newest micro-batch, if the step has a global batch.
    pub(super) id: Option<MicroBatchId>,
}

impl OpenStep {
    pub(super) fn new(comm: &Comm, plan: &Arc<Plan>, reduction: &SharedReduction) -> Self {
        lock(reduction).begin(comm, plan);
        Self {
            comm: comm.clone(),
            plan: plan.clone(),
            reduction: reduction.clone(),
            summary: StepSummary::default(),
            uses: Vec::new(),
            local_weight: 0.0,
            local_divisor: 0.0,
            global_weight: 0.0,
            overlapped: 0,
            losses: Vec::new(),
            id: None,
        }
    }

    /// Notes why this rank's gradients are wrong, unless it has a reason already.
    pub(super) fn note_gradient_error(&mut self, reason: Option<String>) {
        let first = &mut self.summary.gradient_error;
        *first = first.take().or(reason.map(|reason| (self.comm.rank(), reason)));
    }

    /// The weighted sum of this rank's losses over `divisor`, in f32.
    pub(super) fn loss(&self, divisor: f64) -> Option<Tensor<1>> {
        let weighted =
            self.losses.iter().map(|(loss, weight)| loss.clone().cast(DType::F32) * (weight / divisor));
        weighted.reduce(Tensor::add).map(|sum| sum.to_device(&self.comm.catalog().device))
    }

    /// This rank's segment of each reduced bucket. `summary` is that of all ranks. Collective.
    pub(super) fn finish(&self, summary: &mut StepSummary, wants_loss: bool) -> Result<Vec<Tensor<1>>> {
        let present = &summary.present(self.comm.catalog());
        let (weight, losses, totals) = (self.global_weight, &self.losses, &mut summary.totals);
        lock(&self.reduction).finish(StepEnd { weight, present, losses, wants_loss, totals })
    }
}

/// Sent as a round's backward starts, and first needed when the first bucket is packed.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Header {
    /// The weight of the micro-batches in this round.
    pub(super) weight: f64,
    /// Whether no more micro-batches are to come.
    is_last: bool,
    /// A rank that defers the step.
    deferring_rank: Option<usize>,
}

impl Merge for Header {
    fn merge(self, later: Self) -> Self {
        Self {
            weight: self.weight + later.weight,
            is_last: self.is_last && later.is_last,
            deferring_rank: self.deferring_rank.or(later.deferring_rank),
        }
    }
}

pub(super) struct Pass {
    pub(super) step: OpenStep,
    /// The gradients of other replicas' parameters.
    pub(super) kept: Vec<Kept>,
    readiness: Readiness,
    /// What this pass's gradients are multiplied by.
    weight: f64,
    /// Whether buckets may leave before backward has ended.
    overlaps: bool,
    /// Backward cannot be told to stop, so an error waits here until it ends.
    outcome: Result<()>,
    /// This rank's, if the pass is a round.
    pub(super) own_header: Option<Header>,
    /// The other ranks' headers, until they are needed.
    pub(super) posted: Option<Posted<Header>>,
    /// All ranks' headers together, or this rank's own while those are `posted`.
    header: Header,
    /// What this rank has asked for.
    asked: StepMode,
    in_flight: VecDeque<(usize, InFlight)>,
    /// Segments that are being summed with their copies.
    crossing: Vec<(usize, InFlight)>,
}

impl Pass {
    pub(super) fn new(step: OpenStep, count: Count) -> Self {
        Self {
            kept: Vec::new(),
            readiness: Readiness::new(step.plan.clone(), false),
            weight: count.scale(),
            overlaps: false,
            outcome: Ok(()),
            own_header: None,
            posted: None,
            header: Header::default(),
            asked: StepMode::default(),
            in_flight: VecDeque::new(),
            crossing: Vec::new(),
            step,
        }
    }

    /// Makes the pass a round, and sends its header.
    pub(super) fn open_round(&mut self, is_last: bool, asked: StepMode, is_joining: bool) -> Result<()> {
        let OpenStep { comm, plan, local_weight, local_divisor, .. } = &mut self.step;
        let deferring_rank = (asked == StepMode::Deferred && !is_joining).then(|| comm.rank());
        self.header = Header { weight: std::mem::take(local_weight), is_last, deferring_rank };
        *local_divisor = 0.0;
        self.own_header = Some(self.header);
        self.posted = Some(comm.job().exchange("step")?.post(&self.header)?);
        self.asked = asked;
        // A bucket that is scattered needs less memory than its gradients did.
        self.readiness = Readiness::new(plan.clone(), comm.layout().is_divided());
        Ok(())
    }

    /// Runs backward on `loss`. Buckets wait until the graph's own `collectives` have run.
    pub(super) fn backward(mut self, loss: Tensor<1>, targets: &[Target], collectives: usize) -> Self {
        let comm = self.step.comm.clone();
        self.overlaps = comm.config().overlap;
        self.kept.resize(targets.len() - 1, Kept::new());
        comm.job().forward_collectives().backward =
            Some(RunningPass { scale: self.weight, collectives_to_come: collectives, gradient_error: None });
        let run = || comm.group().traced("backward", || tap::backward(loss, targets, self, Self::arrive));
        let (mut pass, dead_end) = dead_end::catch(run);
        let error = comm.job().forward_collectives().backward.take().and_then(|pass| pass.gradient_error);
        pass.step.note_gradient_error(error.or(dead_end.map(String::from)));
        pass
    }

    /// Takes a gradient. That of a parameter which was used twice arrives twice.
    pub(super) fn arrive(&mut self, (target, index): Place, gradient: AnyTensor) {
        if target > 0 {
            return self.kept[target - 1].push((index, gradient));
        }
        if self.outcome.is_err() || !self.readiness.arrive(index) {
            return;
        }
        lock(&self.step.reduction).add(index, gradient, self.weight);
        while self.overlaps
            && self.outcome.is_ok()
            && !self.awaits_collectives()
            && let Some(bucket) = self.readiness.next_if_ready()
        {
            self.outcome = self.release(bucket);
        }
    }

    fn awaits_collectives(&self) -> bool {
        let collectives = self.step.comm.job().forward_collectives();
        self.own_header.is_some()
            && collectives.backward.as_ref().is_some_and(|pass| pass.collectives_to_come > 0)
    }

    /// Comes once backward has ended.
    pub(super) fn release_remaining_buckets(&mut self) -> Result<()> {
        std::mem::replace(&mut self.outcome, Ok(()))?;
        lock(&self.step.reduction).end_pass();
        while let Some(bucket) = self.readiness.next_as_it_is() {
            self.release(bucket)?;
        }
        self.step.uses.extend(self.readiness.take_uses());
        if self.own_header.is_some() {
            self.step.overlapped += self.readiness.overlapped;
        }
        Ok(())
    }

    /// Sends the bucket in a round, and otherwise keeps it. A second call for a bucket takes a remainder.
    fn release(&mut self, bucket: usize) -> Result<()> {
        if self.own_header.is_none() {
            let weighting = Weighting { weight: self.weight, divisor: self.step.local_divisor };
            lock(&self.step.reduction).hold(bucket, weighting);
            return Ok(());
        }
        self.await_header()?;
        if self.header.weight == 0.0 && !self.holds_sums() {
            return Ok(());
        }
        let served = self.step.comm.job().serve_gathers()?;
        // A scattered bucket shrinks to this rank's segment only once it has been waited for.
        if self.step.comm.layout().is_divided() {
            self.await_buckets()?;
        }
        let weighting = Weighting { weight: self.weight, divisor: self.divisor() };
        let launch = || lock(&self.step.reduction).launch(served, bucket, weighting);
        self.in_flight.push_back((bucket, self.step.comm.group().traced("send bucket", launch)));
        Ok(())
    }

    /// Waits for the other ranks' headers, unless the buckets hold sums and so do not need them.
    fn await_header(&mut self) -> Result<()> {
        if self.holds_sums() {
            return Ok(());
        }
        let Some(posted) = self.posted.take() else { return Ok(()) };
        self.header = posted.wait()?;
        self.step.global_weight += self.header.weight;
        if let (Some(rank), true, StepMode::Waiting(_)) =
            (self.header.deferring_rank, self.header.is_last, self.asked)
        {
            let reason = format!("rank {rank} calls `step_deferred`, so all that have data must");
            return Err(self.step.comm.abort(reason).into());
        }
        Ok(())
    }

    /// Whether buckets hold a weighted sum instead of a mean.
    pub(super) fn holds_sums(&self) -> bool {
        self.header.deferring_rank.is_some() && !self.step.comm.config().shards_gradients()
    }

    /// What the reduced buckets are divided by.
    pub(super) fn divisor(&self) -> f64 {
        if self.holds_sums() { 1.0 } else { self.step.global_weight }
    }

    /// Whether no rank has another micro-batch.
    pub(super) fn is_last_round(&mut self) -> Result<bool> {
        self.await_header()?;
        Ok(self.header.is_last)
    }

    /// Who decides the step, of which this is the last round.
    pub(super) fn mode(&self) -> StepMode {
        let has_buckets = self.holds_sums() || self.step.global_weight > 0.0;
        match (self.asked, self.header.deferring_rank) {
            (StepMode::Waiting(_), _) => self.asked,
            (_, None) => StepMode::Waiting(WaitReason::NotAsked),
            _ if has_buckets => StepMode::Deferred,
            _ => StepMode::Waiting(WaitReason::NoSamples),
        }
    }

    fn await_buckets(&mut self) -> Result<()> {
        while let Some((bucket, in_flight)) = self.in_flight.pop_front() {
            let sum = in_flight.wait()?;
            let kept = self.step.comm.layout().own_segment(&self.step.plan.buckets[bucket].params);
            lock(&self.step.reduction).receive(bucket, sum, kept, self.divisor());
            self.cross(bucket);
        }
        Ok(())
    }

    fn cross(&mut self, bucket: usize) {
        let comm = &self.step.comm;
        if self.header.is_last && comm.layout().is_divided() && comm.calls.copies.is_some() {
            let in_flight = lock(&self.step.reduction).launch_across_copies(bucket);
            self.crossing.extend(in_flight.map(|in_flight| (bucket, in_flight)));
        }
    }

    /// Takes the gradients that came after their buckets had left, and waits for all that is under way.
    ///
    /// The step's last round is given this rank's summary, and returns that of all ranks. Summaries ride in the
    /// trailer, with the buckets that any rank must send again.
    pub(super) fn finish(&mut self, own: Option<StepSummary>) -> Result<Option<StepSummary>> {
        let late = BTreeSet::from_iter(lock(&self.step.reduction).waiting_buckets());
        if self.own_header.is_none() {
            return late.into_iter().try_for_each(|bucket| self.release(bucket)).map(|()| None);
        }
        self.await_header()?;
        let trailer = self.step.comm.job().exchange("end of backward")?.post(&(late, own))?;
        self.await_buckets()?;
        let (late, summary) = trailer.wait()?;
        late.into_iter().try_for_each(|bucket| self.release(bucket))?;
        self.await_buckets()?;
        // If the last round had no samples, it sent no bucket. The earlier rounds' segments must then still be
        // summed across copies.
        (0..self.step.plan.buckets.len()).for_each(|bucket| self.cross(bucket));
        for (bucket, in_flight) in std::mem::take(&mut self.crossing) {
            let sum = in_flight.wait()?;
            let len = self.step.comm.layout().own_segment(&self.step.plan.buckets[bucket].params).len();
            lock(&self.step.reduction).receive(bucket, sum, 0..len, self.divisor());
        }
        Ok(summary)
    }
}
