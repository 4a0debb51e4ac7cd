//! Brings a step's metrics together without a wait.
//!
//! As a step ends, the copy of its tensors is queued. At the next step's end that has arrived, and the ranks
//! post their sums. One step later those are in, too.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::Posted;
use burn_ddp_launch::internal::{lock, say};
use serde::{Deserialize, Serialize};

use super::logged::{Arriving, Logged, Sums};
use super::metrics::{self, StepMetrics};
use super::totals::Totals;
use crate::comm::Merge;
use crate::error::Result;
use crate::job::Job;
use crate::step::{Entry, Journal};
use crate::{DdpError, StepMode, Together};

/// A rank can be this many complete steps ahead of rank 0's file.
const RECENT: usize = 4;

/// What the program has logged and scored during the current step.
#[derive(Default)]
pub(super) struct Open {
    pub(super) logged: Logged,
    pub(super) scores: BTreeMap<String, f64>,
}

/// A step that has ended.
struct Row {
    /// Each replica's count at the time.
    steps: Vec<u64>,
    epoch: Option<u64>,
    time: f64,
    scores: BTreeMap<String, f64>,
}

impl Row {
    /// Takes each replica's steps out of its journal.
    fn entries(&self, journals: &[Journal]) -> Vec<Vec<Entry>> {
        let take = |(journal, steps): (&Journal, &u64)| {
            lock(journal).extract_if(.., |entry| entry.report.step <= *steps).collect()
        };
        journals.iter().zip(&self.steps).map(take).collect()
    }

    /// Without the logged values. `None` if the first replica's step has failed.
    fn metrics(&self, entries: &[Vec<Entry>]) -> Option<StepMetrics> {
        let mut metrics = StepMetrics::of(&entries[0])?;
        for (position, entries) in entries.iter().enumerate().skip(1) {
            StepMetrics::of(entries).iter().for_each(|other| metrics.add_replica(position, other));
        }
        metrics.scalars.extend(self.scores.clone());
        Some(StepMetrics { epoch: self.epoch, time: self.time, ..metrics })
    }
}

/// What rides with the sums. Merged, each is true if it is so on any rank.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct SaveStatus {
    pub(super) is_time: bool,
    pub(super) is_writing: bool,
}

impl Merge for SaveStatus {
    fn merge(self, later: Self) -> Self {
        Self { is_time: self.is_time || later.is_time, is_writing: self.is_writing || later.is_writing }
    }
}

/// The last complete step, which the loop may still log for.
#[derive(Default)]
struct Last {
    step: u64,
    sums: Sums,
    scored: BTreeSet<String>,
}

pub(super) struct Pipeline {
    group: Group,
    journals: Vec<Journal>,
    pub(super) open: Open,
    /// What was logged after the last step, and before the loop asked for a batch.
    tail: Logged,
    asks: u64,
    reading: VecDeque<(Row, Vec<Arriving>)>,
    posted: Option<Posted<(Sums, SaveStatus)>>,
    /// The newest steps, of which the last lacks its logged values while those are `posted`.
    recent: VecDeque<StepMetrics>,
    complete: Vec<StepMetrics>,
    last: Last,
    pub(super) totals: Totals,
    /// This rank's, as the last step ended.
    own_status: SaveStatus,
    /// All ranks learn this at the same step.
    pub(super) status: Option<SaveStatus>,
    has_said_that_it_waits: bool,
}

impl Pipeline {
    pub(super) fn new(replicas: &mut Together) -> Result<Self> {
        Ok(Self {
            group: replicas.group().clone(),
            journals: replicas
                .confirmed()?
                .into_iter()
                .map(|replica| replica.driver.monitor.watch())
                .collect(),
            open: Open::default(),
            tail: Logged::default(),
            asks: 0,
            reading: VecDeque::new(),
            posted: None,
            recent: VecDeque::new(),
            complete: Vec::new(),
            last: Last { step: replicas.steps(), ..Last::default() },
            totals: Totals::default(),
            own_status: SaveStatus::default(),
            status: None,
            has_said_that_it_waits: false,
        })
    }

    pub(super) fn replicas(&self) -> usize {
        self.journals.len()
    }

    /// Whether these are the replicas that it was made for, in their order.
    pub(super) fn is_for(&self, replicas: &Together) -> bool {
        let mut pairs = replicas.drivers().zip(&self.journals);
        replicas.drivers().len() == self.replicas()
            && pairs.all(|(driver, journal)| driver.monitor.writes_to(journal))
    }

    /// Whether a step that is not yet in the pipeline has said to stop. All ranks get the same answer.
    pub(super) fn has_stop(&self, replicas: &Together) -> bool {
        replicas.is_stopping()
            || self.journals.iter().any(|journal| lock(journal).iter().any(|entry| entry.report.stop))
    }

    /// `asks` counts how often the loop has gone on from a step.
    pub(super) fn note_asks(&mut self, asks: u64) {
        if std::mem::replace(&mut self.asks, asks) != asks {
            self.count_as_tail();
        }
    }

    /// What has been logged since the last step is that step's.
    pub(super) fn count_as_tail(&mut self) {
        self.tail.append(std::mem::take(&mut self.open.logged));
    }

    /// The last complete step has a score of this name, which takes the place of a logged value.
    pub(super) fn note_score(&mut self, name: &str) {
        self.last.scored.insert(name.into());
    }

    /// Gives the last step what was logged in its tail. If that step is already complete, this waits for all ranks,
    /// and returns it with its new means. Collective.
    pub(super) fn close_tail(&mut self) -> Result<Option<(u64, BTreeMap<String, f64>)>> {
        let tail = std::mem::take(&mut self.tail).start_reading();
        if let Some((_, arriving)) = self.reading.back_mut() {
            arriving.push(tail);
            return Ok(None);
        }
        let late = Job::of(&self.group).merge("a step's late metrics", &tail.wait()?)?;
        let Last { step, sums, scored } = &mut self.last;
        *sums = std::mem::take(sums).merge(late);
        Ok(Some((*step, sums.means().filter(|(name, _)| !scored.contains(name)).collect())))
    }

    /// Ends the open step.
    pub(super) fn end_step(&mut self, replicas: &Together, epoch: Option<u64>) {
        let Open { logged, scores } = std::mem::take(&mut self.open);
        let steps = replicas.drivers().map(|driver| driver.progress.step).collect();
        let row = Row { steps, epoch, time: metrics::now(), scores };
        self.reading.push_back((row, vec![logged.start_reading()]));
    }

    /// Moves each step but the newest one stage on. Collective.
    pub(super) fn advance(&mut self, replicas: &mut Together, status: SaveStatus) -> Result<()> {
        self.own_status = status;
        self.receive()?;
        if self.reading.len() > 1 { self.post(Some(replicas)) } else { Ok(()) }
    }

    /// Waits for all the steps that have ended. Without `replicas`, those must be confirmed. Collective.
    pub(super) fn flush(&mut self, mut replicas: Option<&mut Together>) -> Result<()> {
        self.receive()?;
        while !self.reading.is_empty() {
            self.post(replicas.as_deref_mut())?;
            self.receive()?;
        }
        Ok(())
    }

    pub(super) fn take_complete(&mut self) -> Vec<StepMetrics> {
        std::mem::take(&mut self.complete)
    }

    fn receive(&mut self) -> Result<()> {
        let Some(posted) = self.posted.take() else { return Ok(()) };
        let (sums, status) = posted.wait()?;
        let metrics = self.recent.back_mut().expect("it came with the sums");
        let scored = metrics.scalars.keys().cloned().collect();
        // A score takes the place of a logged value of its name, as it does in the summary.
        metrics.scalars = sums.means().chain(std::mem::take(&mut metrics.scalars)).collect();
        self.last = Last { step: metrics.step, sums, scored };
        self.status = Some(status);
        self.complete.push(metrics.clone());
        Ok(())
    }

    fn post(&mut self, replicas: Option<&mut Together>) -> Result<()> {
        if let Some(replicas) = replicas {
            let now: Vec<_> = replicas.drivers().map(|driver| driver.progress.step).collect();
            // A replica that has stepped again has already confirmed this row's steps. Waiting now would wait for
            // its newer step.
            let mut unconfirmed =
                (0..now.len()).filter(|position| now[*position] == self.reading[0].0.steps[*position]);
            unconfirmed.try_for_each(|position| replicas.confirm(position))?;
        }
        let (row, arriving) = self.reading.pop_front().expect("the caller has looked");
        let entries = row.entries(&self.journals);
        self.totals.add(&entries[0]);
        entries.iter().flatten().for_each(|entry| self.say_if_it_waits(entry.report.mode));
        let failed =
            || DdpError::Step("the step before `end_step` failed, so the run cannot continue".into());
        self.recent.push_back(row.metrics(&entries).ok_or_else(failed)?);
        self.recent.drain(..self.recent.len().saturating_sub(RECENT));
        let add = |sums: Sums, part: Arriving| part.wait().map(|part| sums.merge(part));
        let sums = arriving.into_iter().try_fold(Sums::default(), add)?;
        self.posted = Some(Job::of(&self.group).exchange("a run's metrics")?.post(&(sums, self.own_status))?);
        Ok(())
    }

    /// Says once why steps that the program wants deferred never are. On the CPU that costs nothing.
    fn say_if_it_waits(&mut self, mode: StepMode) {
        if let StepMode::Waiting(reason) = mode
            && reason.is_lasting()
            && !self.has_said_that_it_waits
            && self.group.device() != Device::flex()
        {
            self.has_said_that_it_waits = true;
            if self.group.rank() == 0 {
                say::info(format!("each step waits for the device, because {reason}"));
            }
        }
    }

    /// What this rank knows of the newest steps, after a fault.
    pub(super) fn remains(&mut self) -> Remains {
        // The sums may have come before the fault.
        let _ = self.receive();
        Remains {
            known: self.recent.drain(..).collect(),
            rows: self.reading.drain(..).map(|(row, _)| row).collect(),
            journals: self.journals.clone(),
        }
    }
}

impl Drop for Pipeline {
    /// Rank 0 must stay until the other ranks' last sums have been merged.
    fn drop(&mut self) {
        if let Some(posted) = self.posted.take()
            && !std::thread::panicking()
        {
            let _ = posted.wait();
        }
    }
}

/// The steps that a fault may have kept from rank 0's file.
pub(super) struct Remains {
    known: Vec<StepMetrics>,
    rows: Vec<Row>,
    journals: Vec<Journal>,
}

impl Remains {
    /// Comes once the replicas have confirmed what they can. The last steps lack their logged values, of which a lost
    /// rank had a part.
    pub(super) fn complete(mut self) -> Vec<StepMetrics> {
        let epoch = self.rows.last().map_or(self.known.last().and_then(|last| last.epoch), |row| row.epoch);
        // A step may have completed, and never have come to `end_step`.
        let steps = vec![u64::MAX; self.journals.len()];
        self.rows.push(Row { steps, epoch, time: metrics::now(), scores: BTreeMap::new() });
        self.known.extend(self.rows.iter().filter_map(|row| row.metrics(&row.entries(&self.journals))));
        self.known
    }
}
