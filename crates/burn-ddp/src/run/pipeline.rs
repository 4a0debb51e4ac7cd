//! Brings a step's metrics together without a wait.
//!
//! As a step ends, the copy of its tensors is queued. At the next step's end that has arrived, and the ranks
//! post their sums. One step later those are in, too.

use std::collections::BTreeMap;

use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::{lock, say};

use super::logged::{Arriving, Logged, Sums};
use super::metrics::{self, StepMetrics};
use super::totals::Totals;
use crate::comm::Merging;
use crate::error::Result;
use crate::job::Job;
use crate::step::{Driver, Entry, Journal};
use crate::{DdpError, StepMode, Together};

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

/// The ranks' sums, and whether any has found it time to save.
type Shared = (Sums, bool);

pub(super) struct Pipeline {
    group: Group,
    journals: Vec<Journal>,
    pub(super) open: Open,
    reading: Option<(Row, Arriving)>,
    posted: Option<(StepMetrics, Merging<Shared>)>,
    pub(super) totals: Totals,
    /// All ranks learn this at the same step.
    pub(super) is_time_to_save: bool,
    has_said_that_it_waits: bool,
}

impl Pipeline {
    pub(super) fn new(replicas: &mut Together) -> Result<Self> {
        Ok(Self {
            group: replicas.group().clone(),
            journals: replicas.confirmed()?.into_iter().map(|replica| replica.member().1.watch()).collect(),
            open: Open::default(),
            reading: None,
            posted: None,
            totals: Totals::default(),
            is_time_to_save: false,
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
            && pairs.all(|(driver, journal)| driver.writes_to(journal))
    }

    /// Whether a step that is not yet in the pipeline has said to stop. All ranks get the same answer.
    pub(super) fn has_stop(&self, replicas: &Together) -> bool {
        replicas.is_stopping()
            || self.journals.iter().any(|journal| lock(journal).iter().any(|entry| entry.report.stop))
    }

    /// Ends the open step, and gives an earlier one if that is now complete. Collective.
    pub(super) fn end_step(
        &mut self,
        replicas: &mut Together,
        epoch: Option<u64>,
        wants_to_save: bool,
    ) -> Result<Option<StepMetrics>> {
        let complete = self.advance(replicas, wants_to_save)?;
        let Open { logged, scores } = std::mem::take(&mut self.open);
        let steps = replicas.drivers().map(Driver::steps).collect();
        self.reading = Some((Row { steps, epoch, time: metrics::now(), scores }, logged.start_reading()));
        Ok(complete)
    }

    /// Waits for all the steps that have ended. Collective.
    pub(super) fn flush(&mut self, replicas: &mut Together) -> Result<Vec<StepMetrics>> {
        let complete = [self.advance(replicas, false)?, self.advance(replicas, false)?];
        Ok(complete.into_iter().flatten().collect())
    }

    /// The means of what has been logged since the last step. Collective.
    pub(super) fn leftovers(&mut self) -> Result<BTreeMap<String, f64>> {
        let sums = std::mem::take(&mut self.open).logged.start_reading().wait()?;
        Ok(self.post(sums, false)?.wait()?.0.means().collect())
    }

    fn advance(&mut self, replicas: &mut Together, wants_to_save: bool) -> Result<Option<StepMetrics>> {
        let mut complete = None;
        if let Some((mut metrics, shared)) = self.posted.take() {
            let (sums, is_time_to_save) = shared.wait()?;
            // A score takes the place of a logged value of its name, as it does in the summary.
            metrics.scalars = sums.means().chain(std::mem::take(&mut metrics.scalars)).collect();
            self.is_time_to_save |= is_time_to_save;
            complete = Some(metrics);
        }
        if let Some((row, arriving)) = self.reading.take() {
            let metrics = self.measure(replicas, row)?;
            self.posted = Some((metrics, self.post(arriving.wait()?, wants_to_save)?));
        }
        Ok(complete)
    }

    fn post(&self, sums: Sums, wants_to_save: bool) -> Result<Merging<Shared>> {
        Ok(Merging::Posted(Job::of(&self.group).post("a run's metrics", &(sums, wants_to_save))?))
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

    fn measure(&mut self, replicas: &mut Together, row: Row) -> Result<StepMetrics> {
        let mut entries = Vec::<Vec<Entry>>::new();
        let now: Vec<_> = replicas.drivers().map(Driver::steps).collect();
        for (position, (journal, steps)) in self.journals.iter().zip(row.steps).enumerate() {
            // A replica that has stepped again has already confirmed this row's steps. Waiting now would wait for
            // its newer step.
            if now[position] == steps {
                replicas.confirm(position)?;
            }
            entries.push(lock(journal).extract_if(.., |entry| entry.report.step <= steps).collect());
        }
        self.totals.add(&entries[0]);
        entries.iter().flatten().for_each(|entry| self.say_if_it_waits(entry.report.mode));
        let failed = || DdpError::Step("the step before `end_step` failed, so the run cannot go on".into());
        let mut metrics = StepMetrics::of(&entries[0]).ok_or_else(failed)?;
        for (position, entries) in entries.iter().enumerate().skip(1) {
            StepMetrics::of(entries).iter().for_each(|other| metrics.add_replica(position, other));
        }
        metrics.scalars.extend(row.scores);
        Ok(StepMetrics { epoch: row.epoch, time: row.time, ..metrics })
    }
}

impl Drop for Pipeline {
    /// Rank 0 must stay until the other ranks' last sums have been merged.
    fn drop(&mut self) {
        if let Some((_, shared)) = self.posted.take().filter(|_| !std::thread::panicking()) {
            let _ = shared.wait();
        }
    }
}
