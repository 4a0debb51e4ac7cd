//! When a run saves. [`Boundary`](crate::checkpoint::Boundary) explains why that is mostly a step after it is due.

use std::sync::atomic::Ordering::Relaxed;

use burn_ddp_launch::internal::lock;

use super::Run;
use super::saving::Saving;
use crate::Together;
use crate::checkpoint::OwnExtras;
use crate::error::Result;
use crate::job::Job;
use crate::job::clock::{self, Activity};

impl Run<'_> {
    /// Saves the replicas and the extras as they are now, and waits for that. Call it between steps. Collective.
    pub fn save<'a>(&mut self, replicas: impl Into<Together<'a>>) -> Result<()> {
        self.save_and_wait(&mut self.accept(replicas)?)
    }

    pub(super) fn save_and_wait(&mut self, replicas: &mut Together) -> Result<()> {
        self.is_save_asked_for = true;
        clock::during(&self.group.clone(), Activity::Aside, || {
            if lock(&self.boundary).is_in_tail() {
                self.records.pipeline.count_as_tail();
            }
            self.records.close_tail()?;
            // The save of the run's end must not come after this one, and take its place.
            self.save_if_loop_is_done(replicas)?;
            // This save is written even if it seems to repeat the last.
            self.saving.iter_mut().for_each(|saving| saving.last = None);
            self.save_now(replicas, self.extras.own(self.group.rank()))?;
            let Some(saving) = &mut self.saving else { return Ok(()) };
            saving.check()?;
            saving.failure.take().map_or(Ok(()), Err)
        })
    }

    /// Whether the program wants the run's checkpoints, and does not only get them by default.
    pub(super) fn wants_checkpoints(&self) -> bool {
        self.config.asks_for_checkpoints() || self.is_save_asked_for
    }

    /// A run that has saved at all saves at its end, so that a resume cannot go back behind its model.
    pub(super) fn saves_at_the_end(&self) -> bool {
        self.wants_checkpoints() || self.saving.as_ref().is_some_and(|saving| saving.has_tried)
    }

    /// A save is due after the step that has just ended. Collective.
    pub(super) fn prepare_save(&mut self, replicas: &mut Together) -> Result<()> {
        // The host then holds one copy of the state at a time.
        self.saving.iter_mut().try_for_each(Saving::check)?;
        let is_over = self.is_over.load(Relaxed);
        let boundary = lock(&self.boundary);
        // A loop that shows nothing of itself may make no further call once the run is over.
        let waits = boundary.is_visible || (boundary.awaits_this_tail() && !is_over);
        drop(boundary);
        if Job::of(&self.group).merge("kind of loop", &waits)? {
            let replicas = replicas.confirmed()?;
            if is_over {
                replicas.iter().for_each(|replica| replica.copy_ahead());
            }
            return Ok(());
        }
        self.save_now(replicas, self.extras.own(self.group.rank()))?;
        lock(&self.boundary).is_save_due = false;
        if is_over { self.saving.iter_mut().try_for_each(Saving::check) } else { Ok(()) }
    }

    /// Writes the save that was due at the last boundary. It stays due if the ranks have no copy from there. Collective.
    pub(super) fn save_boundary(&mut self, replicas: &mut Together) -> Result<()> {
        // A replica that has had no call since the boundary makes its copy now.
        replicas.confirmed()?;
        self.write_records(replicas)?;
        if self.saving.as_mut().map_or(Ok(true), Saving::save_boundary)? {
            lock(&self.boundary).is_save_due = false;
        }
        Ok(())
    }

    /// Saves the run's end if the loop is done with it, since the program may have long work left. Collective.
    pub(super) fn save_if_loop_is_done(&mut self, replicas: &mut Together) -> Result<()> {
        let is_due = self.is_over.load(Relaxed) && lock(&self.boundary).is_save_due;
        if is_due {
            self.save_boundary(replicas)?;
            self.is_end_saved = !lock(&self.boundary).is_save_due;
        }
        Ok(())
    }

    /// Whether a signal has ended the loop. What the program does from there on is no part of the run, which will resume
    /// from before it.
    pub(super) fn is_past_its_stop(&self) -> bool {
        self.signal.is_some() && lock(&self.boundary).is_reached()
    }

    /// Saves the run's end, and waits for that. Collective.
    pub(super) fn save_last(&mut self, replicas: &mut Together) -> Result<()> {
        self.save_if_loop_is_done(replicas)?;
        let is_due = std::mem::take(&mut lock(&self.boundary).is_save_due);
        if !self.is_end_saved && (is_due || (self.saves_at_the_end() && replicas.steps() > self.started)) {
            let extras = lock(&self.boundary).extras_now(&self.extras);
            self.save_now(replicas, extras)?;
        }
        self.saving.iter_mut().try_for_each(Saving::check)
    }

    fn save_now(&mut self, replicas: &mut Together, extras: Result<OwnExtras, String>) -> Result<()> {
        self.write_records(replicas)?;
        self.saving.as_mut().map_or(Ok(()), |saving| saving.save_now(replicas, extras))
    }

    /// These come first, so that a checkpoint is never ahead of them.
    fn write_records(&mut self, replicas: &mut Together) -> Result<()> {
        self.records.flush(replicas)?;
        self.records.pipeline.status = None;
        self.records.write_notes();
        self.best.iter_mut().try_for_each(|best| best.write(replicas))
    }
}
