//! Times each step, from the end of one backward pass to the end of the next, and tells the trace and a run.

use std::sync::{Arc, Mutex, Weak};

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;

use super::facts::Facts;
use super::pace::Pace;
use super::report::StepReport;
use crate::job::Dealing;
use crate::job::clock::{Mark, Times};

/// A confirmed step.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) report: StepReport,
    pub(crate) lr: Option<f64>,
    pub(crate) pace: Pace,
    /// This rank's own times.
    pub(crate) times: Times,
    pub(crate) load: Load,
}

/// This rank's work in a step.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) micro_batches: usize,
    pub(crate) dealing: Dealing,
}

/// The steps that its owner has not taken out yet, oldest first.
pub(crate) type Journal = Arc<Mutex<Vec<Entry>>>;

pub(super) struct Monitor {
    group: Group,
    lap_began: Mark,
    last_lap: Times,
    last_load: Load,
    journal: Weak<Mutex<Vec<Entry>>>,
}

impl Monitor {
    pub(super) fn new(group: &Group) -> Self {
        Self {
            group: group.clone(),
            lap_began: Mark::now(group),
            last_lap: Times::default(),
            last_load: Load::default(),
            journal: Weak::new(),
        }
    }

    pub(super) fn watch(&mut self) -> Journal {
        let journal = Journal::default();
        self.journal = Arc::downgrade(&journal);
        self.lap_began = Mark::now(&self.group);
        journal
    }

    pub(super) fn is_watched(&self) -> bool {
        self.journal.strong_count() > 0
    }

    pub(super) fn writes_to(&self, journal: &Journal) -> bool {
        self.journal.as_ptr() == Arc::as_ptr(journal)
    }

    pub(super) fn end_lap(&mut self, load: Load) -> Pace {
        self.last_load = load;
        let began = std::mem::replace(&mut self.lap_began, Mark::now(&self.group));
        self.last_lap = self.lap_began.since(&began);
        Pace::of_rank(self.group.rank(), self.last_lap)
    }

    /// Records the step that the last lap has timed. `facts` are those of all ranks.
    pub(super) fn note(&self, report: StepReport, facts: &Facts) {
        let pace = facts.pace.expect("every rank times every step");
        if let Some(straggler) = pace.straggler() {
            self.group.trace_delay(straggler.rank, straggler.cause.name(), straggler.seconds);
        }
        if let Some(journal) = self.journal.upgrade() {
            let lr = facts.rates.as_ref().map(|(_, rates)| rates.base);
            lock(&journal).push(Entry { report, lr, pace, times: self.last_lap, load: self.last_load });
        }
    }
}
