//! Times each step, from the end of one backward pass to the end of the next, and tells the trace and a run.

use std::sync::{Arc, Mutex, Weak};

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;
use serde::{Deserialize, Serialize};

use super::pass::OpenStep;
use super::report::StepReport;
use super::summary::StepSummary;
use crate::comm::Merge;
use crate::job::Assignment;
use crate::job::clock::{Mark, Times};

/// A confirmed step.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) report: StepReport,
    pub(crate) lr: Option<f64>,
    pub(crate) pace: Pace,
    pub(crate) own: Lap,
}

/// This rank's part in a step.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Lap {
    pub(crate) times: Times,
    pub(crate) micro_batches: usize,
    pub(crate) assignment: Assignment,
}

/// The steps that its owner has not taken out yet, oldest first.
pub(crate) type Journal = Arc<Mutex<Vec<Entry>>>;

pub(crate) struct Monitor {
    group: Group,
    lap_began: Mark,
    last_lap: Lap,
    journal: Weak<Mutex<Vec<Entry>>>,
}

impl Monitor {
    pub(super) fn new(group: &Group) -> Self {
        Self {
            group: group.clone(),
            lap_began: Mark::now(group),
            last_lap: Lap::default(),
            journal: Weak::new(),
        }
    }

    /// While the journal lives, steps measure their loss and norm, and are entered in it.
    pub(crate) fn watch(&mut self) -> Journal {
        let journal = Journal::default();
        self.journal = Arc::downgrade(&journal);
        self.lap_began = Mark::now(&self.group);
        journal
    }

    pub(super) fn is_watched(&self) -> bool {
        self.journal.strong_count() > 0
    }

    pub(crate) fn writes_to(&self, journal: &Journal) -> bool {
        self.journal.as_ptr() == Arc::as_ptr(journal)
    }

    pub(super) fn end_lap(&mut self, step: &OpenStep) -> Pace {
        let assignment = step.id.as_ref().map_or(Assignment::PerRank, |id| id.assignment);
        let began = std::mem::replace(&mut self.lap_began, Mark::now(&self.group));
        self.last_lap =
            Lap { times: self.lap_began.since(&began), micro_batches: step.losses.len(), assignment };
        Pace::of_rank(self.group.rank(), self.last_lap.times)
    }

    /// Records the step that the last lap has timed. `summary` is that of all ranks.
    pub(super) fn note(&self, report: StepReport, summary: &StepSummary) {
        let pace = summary.pace.expect("every rank times every step");
        if let Some(straggler) = pace.straggler() {
            self.group.trace_delay(straggler.rank, straggler.cause.to_string(), straggler.seconds);
        }
        if let Some(journal) = self.journal.upgrade() {
            let lr = summary.rates.as_ref().map(|(_, rates)| rates.base);
            lock(&journal).push(Entry { report, lr, pace, own: self.last_lap });
        }
    }
}

/// A smaller lag, as a share of the step or in seconds, is ordinary jitter.
const LEAST_SHARE: f64 = 0.1;
const LEAST_SECONDS: f64 = 1e-3;

/// What all ranks' times say together: their mean, and whether one holds the others up.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pace {
    ranks: usize,
    sum: Times,
    /// The rank that was busy for longest, with its times. Of equal ones it is the lowest.
    slowest: (usize, Times),
}

/// A rank that needs `seconds` more than the others do on average.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Straggler {
    pub(crate) rank: usize,
    pub(crate) seconds: f64,
    pub(crate) cause: Cause,
}

#[derive(Debug, Clone, Copy, PartialEq, derive_more::Display)]
pub(crate) enum Cause {
    #[display("data loading")]
    Data,
    #[display("compute")]
    Compute,
}

impl Pace {
    pub(crate) fn of_rank(rank: usize, times: Times) -> Self {
        Self { ranks: 1, sum: times, slowest: (rank, times) }
    }

    pub(crate) fn mean(&self) -> Times {
        self.sum * (1.0 / self.ranks as f64)
    }

    /// How long the mean rank would wait for the slowest, were communication free.
    pub(crate) fn spread(&self) -> f64 {
        self.slowest.1.busy() - self.mean().busy()
    }

    pub(crate) fn straggler(&self) -> Option<Straggler> {
        let (rank, own) = self.slowest;
        if self.ranks == 1 {
            return None;
        }
        let others = (self.sum - own) * (1.0 / (self.ranks - 1) as f64);
        let Times { data, compute, .. } = own - others;
        let seconds = data + compute;
        let cause = if data > compute { Cause::Data } else { Cause::Compute };
        let is_jitter = seconds < LEAST_SECONDS.max(LEAST_SHARE * self.mean().total());
        (!is_jitter).then_some(Straggler { rank, seconds, cause })
    }
}

impl Merge for Pace {
    fn merge(self, later: Self) -> Self {
        let slowest =
            if later.slowest.1.busy() > self.slowest.1.busy() { later.slowest } else { self.slowest };
        Self { ranks: self.ranks + later.ranks, sum: self.sum + later.sum, slowest }
    }
}
