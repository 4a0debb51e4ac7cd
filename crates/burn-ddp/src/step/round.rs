//! A pass whose buckets are reduced: a header, each bucket in order, a trailer, and any remainders.

use std::collections::{BTreeSet, VecDeque};

use burn::tensor::Tensor;
use burn_ddp_allreduce::{GroupError, Pending};
use serde::{Deserialize, Serialize};

use super::accumulator::Share;
use super::backward::{Ended, Outlet};
use super::facts::Facts;
use super::open::OpenStep;
use crate::comm::{Comm, Merge, Merging};

type Result<T> = std::result::Result<T, GroupError>;

/// Sent as backward starts, and first needed when the first bucket is packed.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Header {
    /// Of the gradients that are brought to the round.
    weight: f64,
    /// Whether no more micro-batches are to come.
    is_last: bool,
}

impl Merge for Header {
    fn merge(self, later: Self) -> Self {
        Self { weight: self.weight + later.weight, is_last: self.is_last && later.is_last }
    }
}

/// Sent once backward has ended, while buckets are still in flight.
#[derive(Debug, Serialize, Deserialize)]
struct Trailer {
    /// Buckets that got a gradient after they had left.
    late: BTreeSet<usize>,
    /// In the step's last round.
    facts: Option<Facts>,
}

impl Merge for Trailer {
    fn merge(self, later: Self) -> Self {
        let facts = self.facts.into_iter().chain(later.facts).reduce(Merge::merge);
        Self { late: &self.late | &later.late, facts }
    }
}

pub(super) struct Round {
    comm: Comm,
    /// The other ranks' headers, until they are needed.
    posted: Option<Merging<Header>>,
    header: Header,
    in_flight: VecDeque<(usize, Pending<Tensor<1>>)>,
}

impl Outlet for Round {
    /// A second call for a bucket sends a remainder.
    fn take(&mut self, step: &mut OpenStep, bucket: usize, weight: f64) -> Result<()> {
        if self.header(step)?.weight == 0.0 {
            return Ok(());
        }
        self.comm.serve_pending_gathers()?;
        self.wait_until(step, self.comm.most_in_flight() - 1)?;
        let (members, share) = (&step.plan.buckets[bucket], Share { weight, over: step.sent });
        let pending = self.comm.reduce_bucket(members, |wire| step.gradients.take(bucket, share, wire));
        self.in_flight.push_back((bucket, pending));
        Ok(())
    }

    fn is_open(&self) -> bool {
        !self.comm.holds_buckets()
    }
}

impl Round {
    pub(super) fn open(comm: &Comm, step: &mut OpenStep, is_last: bool) -> Result<Self> {
        let header = Header { weight: std::mem::take(&mut step.held), is_last };
        step.held_over = 0.0;
        let posted = Some(comm.post("step", &header)?);
        Ok(Self { comm: comm.clone(), posted, header, in_flight: VecDeque::new() })
    }

    /// All ranks' headers together.
    fn header(&mut self, step: &mut OpenStep) -> Result<Header> {
        if let Some(posted) = self.posted.take() {
            self.header = posted.wait()?;
            step.sent += self.header.weight;
        }
        Ok(self.header)
    }

    /// Waits for the oldest buckets, until no more than `most` are in flight.
    fn wait_until(&mut self, step: &mut OpenStep, most: usize) -> Result<()> {
        let excess = self.in_flight.len().saturating_sub(most);
        for (bucket, pending) in self.in_flight.drain(..excess) {
            let kept = self.comm.kept(&step.plan.buckets[bucket]);
            step.gradients.receive(bucket, pending.wait()?, kept, step.sent);
        }
        Ok(())
    }
}

impl Ended<Round> {
    /// If it was every rank's last round, it asks for this rank's `facts`, and gives those of all.
    pub(super) fn close(
        self,
        facts: impl FnOnce(&mut OpenStep) -> std::result::Result<Facts, String>,
    ) -> Result<(OpenStep, Option<Facts>)> {
        let Self { mut step, outlet: mut round, weight, overlapped } = self;
        step.overlapped += overlapped;
        let facts = round.header(&mut step)?.is_last.then(|| facts(&mut step));
        let facts = facts.transpose().map_err(|reason| round.comm.abort(reason))?;
        let late = step.gradients.unpacked().into_iter().collect();
        let trailer = round.comm.post("end of backward", &Trailer { late, facts })?;
        round.wait_until(&mut step, 0)?;
        let Trailer { late, facts } = trailer.wait()?;
        for bucket in late {
            round.take(&mut step, bucket, weight)?;
        }
        round.wait_until(&mut step, 0)?;
        Ok((step, facts))
    }
}
