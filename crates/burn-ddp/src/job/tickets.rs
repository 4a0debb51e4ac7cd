//! How a loader with a global batch tells the step which micro-batch it has handed out, and learns the ranks' speeds.

use std::collections::BTreeMap;
use std::ops::Range;

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;

use super::Job;
use super::balance::{Balancer, even_shares};
use super::clock::Mark;

/// How ranks get their micro-batches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Dealing {
    /// Each rank has a batch of its own.
    #[default]
    PerRank,
    /// Ranks share a global batch as evenly as it allows.
    Even,
    /// Ranks share a global batch by their speeds.
    Balanced,
}

/// Describes one micro-batch of a global batch.
#[derive(Clone)]
pub(crate) struct Ticket {
    /// Rises with each ticket of this rank, from 1.
    pub(crate) serial: u64,
    /// Which of the group's loaders with a global batch it is from.
    pub(crate) dealer: u64,
    pub(crate) dealing: Dealing,
    /// Its number within the step, this rank's numbers, and how many all ranks have.
    pub(crate) number: usize,
    pub(crate) own: Range<usize>,
    pub(crate) of: usize,
    /// When this rank's first micro-batch of the step was handed out.
    pub(crate) began: Mark,
}

impl Ticket {
    pub(crate) fn is_first(&self) -> bool {
        self.number == self.own.start
    }

    pub(crate) fn is_last(&self) -> bool {
        self.number + 1 == self.own.end
    }

    /// Whether the step has no micro-batch left for this rank. What the loader handed out must then count as empty.
    pub(crate) fn is_spare(&self) -> bool {
        self.number >= self.of
    }

    pub(crate) fn is_balanced(&self) -> bool {
        self.dealing == Dealing::Balanced
    }

    /// This rank's mean seconds for a micro-batch of the step, without its waits for other ranks.
    pub(crate) fn seconds_each(&self, group: &Group) -> f64 {
        Mark::now(group).since(&self.began).busy() / self.own.len() as f64
    }
}

#[derive(Default)]
pub(super) struct Record {
    newest: Option<Ticket>,
    /// By the number of micro-batches in a step. Loaders that are read side by side must get the same shares.
    balancers: BTreeMap<usize, Balancer>,
    has_idle_ranks: bool,
}

impl Job {
    /// The ticket of the micro-batch that was last handed out.
    pub(crate) fn ticket(&self) -> Option<Ticket> {
        lock(&self.state.tickets).newest.clone()
    }

    /// Makes `ticket` the newest, and gives it the next serial number.
    pub(crate) fn issue(&self, ticket: Ticket) {
        let newest = &mut lock(&self.state.tickets).newest;
        let serial = newest.as_ref().map_or(0, |newest| newest.serial) + 1;
        *newest = Some(Ticket { serial, ..ticket });
    }

    /// Whether this is the first loader that leaves ranks idle.
    pub(crate) fn note_idle_ranks(&self) -> bool {
        !std::mem::replace(&mut lock(&self.state.tickets).has_idle_ranks, true)
    }

    /// How many of the next step's `micro_batches` each rank takes. All ranks get the same answer.
    pub(crate) fn shares(&self, micro_batches: usize, dealing: Dealing) -> Vec<usize> {
        match lock(&self.state.tickets).balancers.get(&micro_batches) {
            Some(balancer) if dealing == Dealing::Balanced => balancer.shares().to_vec(),
            _ => even_shares(micro_batches, self.group.world_size()),
        }
    }

    /// Gives one step's measurements to the balancer for steps of so many `micro_batches`.
    pub(crate) fn note_speeds(&self, micro_batches: usize, seconds_each: &[f64], is_lockstep: bool) {
        let new = || Balancer::new(micro_batches, seconds_each.len());
        let mut record = lock(&self.state.tickets);
        record.balancers.entry(micro_batches).or_insert_with(new).observe(seconds_each, is_lockstep);
    }
}
