//! A run's checkpoints. One that cannot be written is reported, and training continues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::Alike;
use burn_ddp_launch::internal::{lock, say};

use crate::checkpoint::{Extras, ExtrasCopy, OwnExtras, RankCopy, SharedBoundary};
use crate::checkpointer::Saver;
use crate::error::Result;
use crate::job::Job;
use crate::job::clock::{self, Activity};
use crate::{DdpError, Together};

/// How soon a save that has failed is tried again, unless one is due before.
const RETRY: Duration = Duration::from_secs(60);

pub(super) struct Saving {
    group: Group,
    pub(super) saver: Saver,
    boundary: SharedBoundary,
    extra_names: Vec<String>,
    /// What the last save had, unless it failed: how often each replica had changed, and the extras.
    pub(super) last: Option<(Vec<u64>, ExtrasCopy)>,
    last_at: Instant,
    /// Whether the ranks have yet to learn how the last save went.
    is_unchecked: bool,
    /// Why the last save that was checked has failed.
    pub(super) failure: Option<DdpError>,
    pub(super) has_tried: bool,
}

impl Saving {
    pub(super) fn new(group: &Group, saver: Saver, boundary: SharedBoundary, extras: &Extras) -> Self {
        Self {
            group: group.clone(),
            saver,
            boundary,
            extra_names: extras.names(),
            last: None,
            last_at: Instant::now(),
            is_unchecked: false,
            failure: None,
            has_tried: false,
        }
    }

    /// By this rank's clock.
    pub(super) fn is_time(&self, minutes: Option<f64>) -> bool {
        let elapsed = self.last_at.elapsed();
        (self.failure.is_some() && elapsed > RETRY)
            || minutes.is_some_and(|minutes| elapsed.as_secs_f64() / 60.0 >= minutes)
    }

    /// Starts to write what the ranks copied at the last boundary. It gives false if some have no such copy, as when
    /// the loop has taken another step on the same batch. Collective.
    pub(super) fn save_boundary(&mut self) -> Result<bool> {
        let copy = lock(&self.boundary).take_copies();
        let changes = Alike::new(self.group.rank(), copy.as_ref().map(|copy| copy.changes.clone()));
        let is_alike = Job::of(&self.group).merge("state to save", &changes)?.other.is_none();
        match copy {
            Some(copy) if is_alike => self.start(copy).map(|()| true),
            _ => Ok(false),
        }
    }

    /// Starts to write the replicas as they are now. Collective.
    pub(super) fn save_now(
        &mut self,
        replicas: &mut Together,
        extras: Result<OwnExtras, String>,
    ) -> Result<()> {
        self.check()?;
        let replicas = replicas.rank_states()?;
        let changes = lock(&self.boundary).slots.iter().map(|slot| slot.changes).collect();
        self.start(RankCopy { replicas, changes, extras: Arc::new(extras) })
    }

    fn start(&mut self, RankCopy { replicas, changes, extras }: RankCopy) -> Result<()> {
        self.check()?;
        self.last_at = Instant::now();
        let contents = Some((changes, extras.clone()));
        if !Job::of(&self.group).merge("news to save", &(contents != self.last))? {
            return Ok(());
        }
        self.last = contents;
        self.has_tried = true;
        let start = || self.saver.write(replicas, &self.extra_names, (*extras).clone());
        let started = clock::during(&self.group, Activity::Aside, start);
        self.is_unchecked = started.is_ok();
        started.or_else(|error| self.note_failure(error))
    }

    /// Waits for the last save. Only a fault of the job is an error. Collective.
    pub(super) fn check(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_unchecked) {
            return Ok(());
        }
        if let Err(error) = self.saver.wait() {
            return self.note_failure(error);
        }
        if self.failure.take().is_some() && self.group.rank() == 0 {
            say::info("checkpoints are being saved again");
        }
        Ok(())
    }

    fn note_failure(&mut self, error: DdpError) -> Result<()> {
        if !matches!(error, DdpError::Checkpoint { .. }) {
            return Err(error);
        }
        if self.failure.is_none() {
            say::warn_for_job(format!("a checkpoint is not saved, and the older ones stay: {error}"));
        }
        self.last = None;
        self.failure = Some(error);
        Ok(())
    }
}

impl Drop for Saving {
    /// Saves for a program that leaves without `finish`: after a gradient that is not finite, or when the run is over.
    fn drop(&mut self) {
        let mut boundary = lock(&self.boundary);
        if !boundary.saves_on_drop() || self.group.check().is_err() {
            return;
        }
        let has_exploded = boundary.has_exploded;
        if !has_exploded {
            boundary.renew_copies();
        }
        drop(boundary);
        let saved = self.save_boundary().and_then(|is_started| self.check().map(|()| is_started));
        match saved {
            Ok(true) if has_exploded && self.failure.is_none() && self.group.rank() == 0 => {
                say::info("saved the last good step: resume to continue");
            }
            Ok(false) if !has_exploded => say::warn_for_job("the last step is not saved: call `Run::finish`"),
            Err(error) => say::error(format!("the last step is not saved: {error}")),
            Ok(_) => {}
        }
    }
}
