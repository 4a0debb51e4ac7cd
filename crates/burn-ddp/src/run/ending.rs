//! A run's results: the report as it goes, and the model and the summary at its end.

use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use burn_ddp_launch::internal::{lock, say};
use serde_json::json;

use super::Run;
use super::advice::Diagnosis;
use super::models::{self, Keeper};
use super::output::{AUTOMATIC, Overview, SUMMARY};
use crate::error::Result;
use crate::job::{Job, agree};
use crate::step::Version;
use crate::{DdpError, Together};

impl Run<'_> {
    /// Ends the run for good, as early stopping does: the loop gets no more batches, and nor does one that resumes.
    /// [`finish`](Self::finish) still follows. Collective.
    ///
    /// To train further after all, delete `ended-early.json` in the run's folder.
    #[doc(alias("EarlyStopping", "should_stop"))]
    pub fn end_early(&mut self) -> Result<()> {
        if Job::of(&self.group).merge("early end", &self.is_past_its_stop())? {
            return Ok(());
        }
        let step = self.ended;
        self.records.write(|output| output.end_early(step));
        Job::of(&self.group).meet("record of the early end")?;
        self.is_over.store(true, Relaxed);
        self.is_save_asked_for = true;
        lock(&self.boundary).is_save_due |=
            self.saving.is_some() && step > self.started && !self.is_end_saved;
        Ok(())
    }

    /// Saves if the settings ask for it, and writes `model.bpk`, `summary.json` and the report. After a signal it
    /// saves, and writes only the report, since the run is not finished. Collective.
    ///
    /// If the checkpoint cannot be written, the model still is. If the model cannot be, it tries to save a checkpoint.
    ///
    /// It gives what `main` should return: success, or 128 plus the signal that has ended the run early. A scheduler
    /// then knows that the job is not done.
    pub fn finish<'a>(mut self, replicas: impl Into<Together<'a>>) -> Result<ExitCode> {
        let replicas = &mut self.accept(replicas)?;
        self.conclude(replicas)?;
        replicas.confirmed()?.into_iter().for_each(|replica| replica.run = None);
        Ok(self.signal.map_or(ExitCode::SUCCESS, |signal| ExitCode::from(128 + signal as u8)))
    }

    fn conclude(&mut self, replicas: &mut Together) -> Result<()> {
        self.close_step(replicas)?;
        self.is_over.store(true, Relaxed);
        self.records.pipeline.count_as_tail();
        self.records.close_tail()?;
        self.records.flush(replicas)?;
        lock(&self.boundary).forget_explosion();
        self.save_last(replicas)?;
        let mut unsaved = self.saving.as_mut().and_then(|saving| saving.failure.take());

        let step = replicas.steps();
        let overview = self.overview()?;
        self.records.write(|output| output.report(&overview));
        self.records.console.iter().for_each(|console| console.clear());
        let Some(folder) = self.config.folder.clone() else { return Ok(()) };
        if self.signal.is_some() {
            unsaved.map_or(Ok(()), Err)?;
            self.say(format!("stopped and saved at step {step}: resume to continue"));
            // Some launchers kill all ranks once one has left with its exit code.
            return Ok(Job::of(&self.group).meet("end of the run")?);
        }
        self.best.iter_mut().for_each(Keeper::warn_if_unscored);
        let mut summary = json!(self.records.note_values());
        if self.config.export {
            self.export_model(replicas, &folder)?;
            summary["weights_sha256"] = models::hashes(replicas)?.into();
        }
        self.best.iter_mut().try_for_each(|best| best.write(replicas))?;
        if let Some(error) = unsaved.take_if(|_| self.config.export || self.has_own_model.get()) {
            say::warn_for_job(format!("the model is written, but the last checkpoint is not: {error}"));
            summary["checkpoint_error"] = error.to_string().into();
        }
        if self.saves_at_the_end() && !self.wants_checkpoints() {
            summary[AUTOMATIC] = true.into();
        }
        let totals = &self.records.pipeline.totals;
        let advice = overview.diagnosis.iter().flat_map(Diagnosis::advice);
        summary["run_setup"] = json!(self.setup);
        summary["world_size"] = self.group.world_size().into();
        summary["steps"] = step.into();
        summary["samples_per_second"] = totals.samples_per_second().into();
        if let Some(noise) = totals.noise {
            summary["noise_scale"] = noise.noise_scale.into();
        }
        if let Some(diagnosis) = &overview.diagnosis {
            summary["seconds_by_rank"] = json!(diagnosis.ranks);
            summary["share_by_rank"] = json!(diagnosis.shares());
        }
        let written = self.records.output.as_mut().map_or(Ok(()), |output| output.summary(&summary));
        // No rank may report success while rank 0 can still fail.
        let fail = |reason| DdpError::checkpoint(folder.join(SUMMARY), reason);
        agree::on_outcome(&self.group, "end of the run", written.map_err(|error| error.to_string()), fail)?;
        unsaved.or(self.best.as_mut().and_then(|best| best.failure.take())).map_or(Ok(()), Err)?;
        advice.for_each(|sentence| self.say(sentence));
        self.say(format!("finished at step {step}; results are in {}", folder.display()));
        let has_other_scores = self.has_scores && step > self.started;
        match self.best.as_ref().and_then(Keeper::why_none) {
            Some(reason) if has_other_scores => {
                Err(DdpError::Config(format!("the run's results are written, but {reason}")))
            }
            _ => Ok(()),
        }
    }

    fn export_model(&mut self, replicas: &mut Together, folder: &Path) -> Result<()> {
        self.reserve = None;
        let versions = vec![Version::Live; replicas.drivers().len()];
        let live = models::hold(replicas, &versions)?;
        let Err(error) = models::export(replicas, folder, "model", &live) else { return Ok(()) };
        // A run that has just saved must not add what the program did after its loop.
        let has_saved = self.saving.as_ref().is_some_and(|saving| saving.last.is_some());
        if has_saved || self.save_and_wait(replicas).is_ok() {
            self.say(format!("saved step {}: resume to write the model", replicas.steps()));
        }
        Err(error)
    }

    /// Writes the report, unless it is fresh. Collective.
    pub(super) fn refresh_report(&mut self) -> Result<()> {
        let overview = self.overview()?;
        self.records
            .output
            .iter_mut()
            .filter(|output| !output.is_report_fresh())
            .for_each(|output| output.report(&overview));
        Ok(())
    }

    fn overview(&self) -> Result<Overview> {
        let state = match (self.signal.is_some(), self.is_over.load(Relaxed)) {
            (true, _) => "Stopped",
            (false, true) => "Finished",
            (false, false) => "Running",
        };
        Ok(Overview {
            state,
            steps: self.ended,
            unit: self.config.unit.clone(),
            world_size: self.group.world_size(),
            notes: self.records.note_values(),
            setup: self.setup.clone(),
            best: self.best.as_ref().and_then(|best| best.record.clone()),
            diagnosis: self.records.pipeline.totals.diagnose(&self.group, self.has_plain_copies)?,
        })
    }
}
