//! A pass whose buckets are reduced: a header, each bucket in order, a trailer, and any remainders.
//!
//! If a deferred step has only one round, that round does not wait for the header. It then does not know the other
//! ranks' weights, so its buckets hold a weighted sum instead of a mean. The f32 of a fused optimizer has room for that.
//! With sharded gradients a step has several rounds, and only the header says which is the last. Those rounds do wait
//! for the header, which involves no device.
//!
//! Under hybrid sharding, the step's last round also sums each rank's segments with their copies.
//!
//! A deferred round does wait for the trailer, because Burn shows how often a weight was used only when backward has
//! ended. That wait is between hosts, so the device's queue stays full. Its sums could be divided by the last step's
//! weight, but rounding would then depend on history, which a resumed run lacks.

use std::collections::{BTreeSet, VecDeque};

use burn::tensor::TensorReadError;
use burn_ddp_allreduce::{GroupError, Pending};
use serde::{Deserialize, Serialize};

use super::accumulator::Weighting;
use super::backward::{Ended, Outlet};
use super::facts::{Facts, Timing};
use super::open::OpenStep;
use crate::comm::{Comm, Merge, Merging, Payload};
use crate::config::DdpConfig;

type Result<T> = std::result::Result<T, GroupError>;

/// Sent as backward starts, and first needed when the first bucket is packed.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Header {
    /// The weight of the micro-batches in this round.
    pub(super) weight: f64,
    /// Whether no more micro-batches are to come.
    is_last: bool,
    /// A rank that defers the step.
    defers: Option<usize>,
}

impl Merge for Header {
    fn merge(self, later: Self) -> Self {
        Self {
            weight: self.weight + later.weight,
            is_last: self.is_last && later.is_last,
            defers: self.defers.or(later.defers),
        }
    }
}

/// Sent once backward has ended, while buckets are still in flight.
#[derive(Debug, Serialize, Deserialize)]
struct Trailer {
    /// Buckets that got a gradient after they had left.
    late: BTreeSet<usize>,
    /// Only the step's last round has these.
    facts: Option<Facts>,
}

impl Merge for Trailer {
    fn merge(self, later: Self) -> Self {
        Self { late: self.late.merge(later.late), facts: self.facts.merge(later.facts) }
    }
}

/// A deferred round whose buckets have all been summed.
pub(super) struct Left {
    /// This rank's term of the sum that the buckets have yet to be divided by.
    pub(super) divisor: f64,
    /// What the buckets have already been divided by.
    pub(super) divided_by: f64,
    pub(super) header: Merging<Header>,
    /// All ranks' facts, without the norms and the loss, which are still on the device.
    pub(super) facts: Facts,
}

pub(super) struct Round {
    comm: Comm,
    timing: Timing,
    is_one_of_several: bool,
    /// The other ranks' headers, until they are needed.
    posted: Option<Merging<Header>>,
    header: Header,
    in_flight: VecDeque<(usize, Pending<Payload>)>,
    /// Segments that are being summed with their copies.
    crossing: Vec<(usize, Pending<Payload>)>,
}

impl Outlet for Round {
    /// A second call for a bucket sends a remainder.
    fn take(&mut self, step: &mut OpenStep, bucket: usize, weight: f64) -> Result<()> {
        if self.header(step)?.weight == 0.0 && !self.holds_sums() {
            return Ok(());
        }
        let served = self.comm.serve_gathers()?;
        self.wait_until(step, self.comm.most_in_flight() - 1)?;
        let members = &step.plan.buckets[bucket];
        let weighting = Weighting { weight, over: self.divisor(step) };
        let pending =
            self.comm.reduce_bucket(served, members, |wire| step.gradients.take(bucket, weighting, wire));
        self.in_flight.push_back((bucket, pending));
        Ok(())
    }

    fn is_open(&self) -> bool {
        !self.comm.holds_buckets()
    }

    fn frees_gradients(&self) -> bool {
        self.comm.layout().is_divided()
    }
}

impl Round {
    pub(super) fn open(
        comm: &Comm,
        config: &DdpConfig,
        step: &mut OpenStep,
        is_last: bool,
        timing: Timing,
    ) -> Result<Self> {
        let defers = (timing == Timing::Deferred).then(|| comm.rank());
        let header = Header { weight: std::mem::take(&mut step.held), is_last, defers };
        step.held_over = 0.0;
        let posted = Some(comm.post("step", &header)?);
        Ok(Self {
            comm: comm.clone(),
            timing,
            is_one_of_several: config.shards_gradients(),
            posted,
            header,
            in_flight: VecDeque::new(),
            crossing: Vec::new(),
        })
    }

    /// Whether buckets hold a weighted sum instead of a mean.
    fn holds_sums(&self) -> bool {
        self.timing == Timing::Deferred && !self.is_one_of_several
    }

    /// All ranks' headers together, or this rank's own if buckets hold sums.
    fn header(&mut self, step: &mut OpenStep) -> Result<Header> {
        if self.holds_sums() {
            return Ok(self.header);
        }
        let Some(posted) = self.posted.take() else { return Ok(self.header) };
        let all = posted.wait()?;
        if let Some(rank) = all.defers.filter(|_| all.is_last) {
            if matches!(self.timing, Timing::Now(_)) {
                let reason = format!("rank {rank} calls `step_deferred`, so all that have data must");
                return Err(self.comm.abort(reason));
            }
            self.timing = Timing::Deferred;
        }
        if self.holds_sums() {
            self.posted = Some(Merging::Merged(all));
        } else {
            self.header = all;
            step.sent += all.weight;
        }
        Ok(self.header)
    }

    /// What the reduced buckets are divided by.
    fn divisor(&self, step: &OpenStep) -> f64 {
        if self.holds_sums() { 1.0 } else { step.sent }
    }

    /// Waits for the oldest buckets, until no more than `most` are in flight.
    fn wait_until(&mut self, step: &mut OpenStep, most: usize) -> Result<()> {
        let excess = self.in_flight.len().saturating_sub(most);
        let over = self.divisor(step);
        for (bucket, pending) in self.in_flight.drain(..excess).collect::<Vec<_>>() {
            let kept = self.comm.kept(&step.plan.buckets[bucket]);
            step.gradients.receive(bucket, pending.wait()?, kept, over);
            self.cross(step, bucket);
        }
        Ok(())
    }

    fn cross(&mut self, step: &mut OpenStep, bucket: usize) {
        if self.header.is_last {
            let pending = self
                .comm
                .reduce_copies(&step.plan.buckets[bucket], |wire| step.gradients.take_reduced(bucket, wire));
            self.crossing.extend(pending.map(|pending| (bucket, pending)));
        }
    }

    /// Sends the trailer, and then the remainders that any rank has. They have this `weight` on this rank.
    fn conclude(&mut self, step: &mut OpenStep, weight: f64, facts: Option<Facts>) -> Result<Option<Facts>> {
        let late = step.gradients.unpacked().into_iter().collect();
        let trailer = self.comm.post("end of backward", &Trailer { late, facts })?;
        self.wait_until(step, 0)?;
        let Trailer { late, facts } = trailer.wait()?;
        for bucket in late {
            self.take(step, bucket, weight)?;
        }
        self.finish(step)?;
        Ok(facts)
    }

    /// Waits for all that is under way.
    fn finish(&mut self, step: &mut OpenStep) -> Result<()> {
        self.wait_until(step, 0)?;
        // If the last round had no samples, it sent no bucket. The earlier rounds' segments must then still be
        // summed across copies.
        (0..step.plan.buckets.len()).for_each(|bucket| self.cross(step, bucket));
        for (bucket, pending) in std::mem::take(&mut self.crossing) {
            let sum = pending.wait()?;
            let len = sum.len();
            step.gradients.receive(bucket, sum, 0..len, self.divisor(step));
        }
        Ok(())
    }
}

impl Ended<Round> {
    /// Whether this is the step's last round, and the device is to decide.
    pub(super) fn is_deferred(&mut self) -> Result<bool> {
        let header = self.outlet.header(&mut self.step)?;
        let has_buckets = self.outlet.holds_sums() || self.step.sent > 0.0;
        Ok(self.outlet.timing == Timing::Deferred && header.is_last && has_buckets)
    }

    /// Ends a deferred round. `facts` are this rank's.
    pub(super) fn leave(self, facts: Facts) -> Result<(OpenStep, Left)> {
        let Self { mut step, outlet: mut round, weight, overlapped } = self;
        step.overlapped += overlapped;
        let facts = round.conclude(&mut step, weight, Some(facts))?.expect("this rank gave its own");
        let divided_by = round.divisor(&step);
        let left = match round.posted {
            Some(header) => Left { divisor: round.header.weight, divided_by, header, facts },
            // The buckets hold means, so the ranks' terms must add up to 1.
            None => Left {
                divisor: f64::from(round.comm.rank() == 0),
                divided_by,
                header: Merging::Merged(Header { weight: step.sent, ..round.header }),
                facts,
            },
        };
        Ok((step, left))
    }

    /// Ends a round. If it was the last on every rank, it calls `facts` for this rank's, and returns those of all
    /// ranks.
    pub(super) fn close(
        self,
        facts: impl FnOnce(&mut OpenStep) -> std::result::Result<Facts, TensorReadError>,
    ) -> Result<(OpenStep, Option<Facts>)> {
        let Self { mut step, outlet: mut round, weight, overlapped } = self;
        step.overlapped += overlapped;
        let facts = round.header(&mut step)?.is_last.then(|| facts(&mut step));
        let facts =
            facts.transpose().map_err(|error| round.comm.abort(format!("the device failed: {error}")))?;
        let facts = round.conclude(&mut step, weight, facts)?;
        Ok((step, facts))
    }
}
