//! A run's step: guarded before, and recorded and perhaps saved after.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn_ddp_launch::internal::lock;

use super::models::Keeper;
use super::pipeline::SaveStatus;
use super::saving::Saving;
use super::work::GROWN_BATCH;
use super::{Run, StepMetrics};
use crate::checkpoint::OwnExtras;
use crate::error::Result;
use crate::job::Job;
use crate::job::clock::{self, Activity};
use crate::step::{RunLink, enter_tail};
use crate::{DdpError, MicroBatch, Replica, Together};

impl Run<'_> {
    /// Takes a step on `micro_batch` and any that were [accumulated](Replica::accumulate). Collective.
    ///
    /// It records the step, saves if that is due, and ends the run at its limit or on a stop. If a rank is lost or a
    /// gradient is not finite, the last step that completed is saved.
    ///
    /// It is [`guard_step`](Self::guard_step), [`Replica::step_deferred`] and [`end_step`](Self::end_step) in one, and
    /// returns what the last does.
    pub fn step<M: Module>(
        &mut self,
        replica: &mut Replica<M>,
        lr: impl Into<ModuleLearningRate>,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<Vec<StepMetrics>> {
        if self.was_stopped() {
            return Err(DdpError::Interrupted);
        }
        self.guard_step(&mut *replica)?;
        replica.step_deferred(lr, micro_batch)?;
        self.end_step(replica)
    }

    /// For a loop that takes its steps in its own way. It comes just before one, once the loader and the schedule have
    /// moved on to it. Collective.
    ///
    /// If a rank is then lost, the others save the last step that completed as they drop their replicas. That needs a
    /// second copy of every shard: no sharding, or a [shard size](crate::DdpConfig::with_shard_size) below the world
    /// size. Without one, or without a folder, this does nothing.
    ///
    /// The extras must stay as they are until [`end_step`](Self::end_step).
    ///
    /// ```
    /// # use burn::{lr_scheduler::constant::ConstantLr, nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
    /// # let group = burn_ddp::GroupConfig::new().init()?;
    /// # let device = group.device().autodiff();
    /// # let mut replica = burn_ddp::DdpConfig::new().init(&group, LinearConfig::new(4, 1).init(&device), SgdConfig::new().init())?;
    /// # let (folder, schedule) = (tempfile::tempdir().unwrap(), burn_ddp::Extra::new(ConstantLr::new(0.1)));
    /// # let mut run = burn_ddp::RunConfig::new(folder.path()).init(&mut replica, &[("schedule", &schedule)])?;
    /// # let loss = replica.model().forward(Tensor::<2>::ones([8, 4], &device)).mean();
    /// let lr = schedule.step();
    /// run.guard_step(&mut replica)?;
    /// let report = replica.step(lr, loss)?;
    /// run.end_step(&mut replica)?;
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn guard_step<'a>(&mut self, replicas: impl Into<Together<'a>>) -> Result<()> {
        let replicas = &mut self.accept(replicas)?;
        lock(&self.boundary).go_on();
        if let (None, Some(saving), true) = (&self.guard, &self.saving, self.config.rescue) {
            let guard = Arc::new(Mutex::new(saving.saver.guard(replicas, &self.extras, &self.boundary)?));
            for (position, replica) in replicas.confirmed()?.into_iter().enumerate() {
                replica.run =
                    Some(RunLink { boundary: self.boundary.clone(), guard: Some(guard.clone()), position });
            }
            self.guard = Some(guard);
        }
        self.guard.as_ref().map_or(Ok(()), |guard| lock(guard).arm(|| self.own_extras()))
    }

    /// Follows each step that a loop takes in its own way. It records the step, saves if that is due, and ends the run
    /// at its limit or on a stop. Collective.
    ///
    /// It gives the metrics that have become complete, which takes two steps unless the run saves or ends.
    /// If the first replica has not stepped since the last call, it does nothing.
    pub fn end_step<'a>(&mut self, replicas: impl Into<Together<'a>>) -> Result<Vec<StepMetrics>> {
        let replicas = &mut self.accept(replicas)?;
        match self.close_step(replicas) {
            // The survivors may save this step only if the loop gets to its next batch. A later call gives the fault.
            Err(DdpError::Group(_)) if self.is_guarded() && lock(&self.boundary).awaits_this_tail() => {}
            outcome => outcome?,
        }
        Ok(std::mem::take(&mut self.records.unread))
    }

    pub(super) fn close_step(&mut self, replicas: &mut Together) -> Result<()> {
        let before = self.ended;
        let step = replicas.steps();
        if step == before {
            return Ok(());
        }
        if self.was_stopped() {
            return Err(DdpError::Interrupted);
        }
        self.check_guarded_extras(step)?;
        let position = self.extras.data_position();
        if let Some(grown) = position.and_then(|position| position.grown) {
            self.records.pipeline.open.scores.insert(GROWN_BATCH.into(), grown.global_batch as f64);
        }
        let earlier = std::mem::replace(&mut self.position, position).map(|position| position.epoch);
        let epoch = lock(&self.boundary).epoch_after_break().or(earlier).map(|epoch| epoch + 1);
        let ends_epoch = epoch.is_some() && epoch == position.map(|position| position.epoch);
        self.ended = step;
        self.is_end_saved = false;
        let is_complete = self.config.steps_left(step, position) == Some(0);
        let stops =
            self.records.pipeline.has_stop(replicas) && !(ends_epoch && self.puts_off_signal(replicas)?);
        self.is_over.fetch_or(stops || is_complete, Relaxed);
        self.is_save_asked_for |= stops;

        let has_cadence = self.config.checkpoint_every.is_some_and(|every| step / every > before / every);
        let recorded = self.record_step(replicas, epoch);
        let is_time = self.records.pipeline.status.is_some_and(|status| status.is_time);
        let mut boundary = lock(&self.boundary);
        boundary.is_save_due |= self.saving.is_some()
            && (has_cadence || is_time || (self.is_over.load(Relaxed) && self.saves_at_the_end()));
        boundary.end_step(step, ends_epoch, &self.extras);
        if boundary.is_iterating() {
            enter_tail(&Job::of(&self.group));
        }
        let is_save_due = boundary.is_save_due;
        drop(boundary);
        recorded?;

        let is_scored = std::mem::take(&mut self.is_scored);
        if !(is_save_due || stops || is_complete || is_scored || before == self.started) {
            return Ok(());
        }
        clock::during(&self.group.clone(), Activity::Aside, || {
            self.records.flush(replicas)?;
            self.signal =
                if stops { replicas.drivers().find_map(|driver| driver.stop.reported_signal) } else { None };
            if is_save_due {
                self.prepare_save(replicas)?;
            }
            if is_scored {
                self.best.iter_mut().for_each(Keeper::warn_if_unscored);
            }
            self.refresh_report()
        })
    }

    /// Puts the step in the pipeline, and writes the checkpoint that was due at the boundary before it.
    fn record_step(&mut self, replicas: &mut Together, epoch: Option<u64>) -> Result<()> {
        let closed = self.records.close_tail();
        self.records.pipeline.end_step(replicas, epoch);
        closed?;
        let status = self.saving.as_ref().map_or(SaveStatus::default(), |saving| SaveStatus {
            is_time: saving.is_time(self.config.minutes_between_saves()),
            is_writing: saving.saver.is_writing(),
        });
        self.records.advance(|pipeline| pipeline.advance(replicas, status))?;

        if self.records.pipeline.status.is_some_and(|status| !status.is_writing) {
            self.saving.iter_mut().try_for_each(Saving::check)?;
        }
        self.best.iter_mut().try_for_each(|best| best.retry_if_due(replicas))?;
        let mut boundary = lock(&self.boundary);
        boundary.forget_explosion();
        let is_save_due = boundary.is_save_due;
        drop(boundary);
        if is_save_due {
            clock::during(&self.group.clone(), Activity::Aside, || self.save_boundary(replicas))?;
        }
        Ok(())
    }

    /// A loop that is told to stop may leave without its epoch's evaluation, and a resumed one would not make up for
    /// that. So a signal waits for one more step, which reports it again.
    fn puts_off_signal(&mut self, replicas: &mut Together) -> Result<bool> {
        let mut replicas = replicas.confirmed()?;
        let has_signal = replicas.iter().any(|replica| replica.driver.stop.reported_signal.is_some());
        if !has_signal || std::mem::replace(&mut self.has_put_off_signal, true) {
            return Ok(false);
        }
        // The next step may then be deferred.
        replicas.iter_mut().for_each(|replica| replica.driver.stop.reported_signal = None);
        Ok(true)
    }

    fn is_guarded(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| lock(guard).is_on())
    }

    fn check_guarded_extras(&self, step: u64) -> Result<()> {
        self.guard.as_ref().map_or(Ok(()), |guard| lock(guard).check_extras(step, || self.own_extras()))
    }

    fn own_extras(&self) -> Result<OwnExtras> {
        let fail = |reason| DdpError::checkpoint(self.config.folder.clone().unwrap_or_default(), reason);
        self.extras.own(self.group.rank()).map_err(fail)
    }
}
