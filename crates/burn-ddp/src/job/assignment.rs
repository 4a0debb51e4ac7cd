//! How a loader with a global batch tells the step which micro-batch it has handed out, and learns the ranks' speeds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Weak;

use burn_ddp_allreduce::Group;

use super::balance::Balancer;
use super::clock::Mark;

/// How ranks get their micro-batches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Assignment {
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
pub(crate) struct MicroBatchId {
    /// Rises with each micro-batch of this rank, from 1.
    pub(crate) serial: usize,
    /// Which of the group's loaders with a global batch it is from.
    pub(crate) loader: usize,
    pub(crate) assignment: Assignment,
    /// Its number within the step, this rank's numbers, and how many all ranks have.
    pub(crate) number: usize,
    pub(crate) own: Range<usize>,
    pub(crate) count: usize,
    /// When this rank's first micro-batch of the step was handed out.
    pub(crate) began: Mark,
}

impl MicroBatchId {
    pub(crate) fn is_first(&self) -> bool {
        self.number == self.own.start
    }

    pub(crate) fn is_last(&self) -> bool {
        self.number + 1 == self.own.end
    }

    pub(crate) fn is_balanced(&self) -> bool {
        self.assignment == Assignment::Balanced
    }

    /// This rank's mean seconds for a micro-batch of the step, without its waits for other ranks.
    pub(crate) fn seconds_each(&self, group: &Group) -> f64 {
        Mark::now(group).since(&self.began).busy() / self.own.len() as f64
    }
}

#[derive(Default)]
pub(crate) struct Assignments {
    /// The micro-batch that was last handed out.
    pub(crate) newest: Option<MicroBatchId>,
    /// Lives until the loop takes another training batch, or leaves its epoch. It may step on `newest` again till then.
    pub(crate) in_hand: Weak<()>,
    /// By the number of micro-batches in a step. Loaders that are read side by side must get the same shares.
    balancers: BTreeMap<usize, Balancer>,
}

impl Assignments {
    /// Whether the step had no micro-batch left for this rank, so that what the loader handed out must count as empty.
    pub(crate) fn is_spare(&self, spent_serial: usize) -> bool {
        let is_current = |id: &MicroBatchId| id.serial > spent_serial || self.in_hand.strong_count() > 0;
        self.newest.as_ref().is_some_and(|id| id.number >= id.count && is_current(id))
    }

    /// The balancer for steps of so many `micro_batches`. All ranks give it the same measurements.
    pub(crate) fn balancer(&mut self, micro_batches: usize, ranks: usize) -> &mut Balancer {
        self.balancers.entry(micro_batches).or_insert_with(|| Balancer::new(micro_batches, ranks))
    }
}
