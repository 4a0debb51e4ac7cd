//! A run's results: the report as it goes, and the model and the summary at its end.

use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::Run;
use super::advice::Diagnosis;
use super::models::{self, Keeper};
use super::output::Overview;
use crate::error::Result;
use crate::job::Job;
use crate::replica::Version;
use crate::{DdpError, Together};

impl Run<'_> {
    /// Saves if the settings ask for it, and writes `model.bpk`, `summary.json` and the report. After a signal it
    /// writes only the report, since the run is not finished. If the model cannot be written, it tries to
    /// save a checkpoint. Collective.
    ///
    /// It gives what `main` should return: success, or 128 plus the signal that has ended the run early. A scheduler
    /// then knows that the job is not done.
    pub fn finish<'a>(mut self, replicas: impl Into<Together<'a>>) -> Result<ExitCode> {
        let replicas = &mut self.accept(replicas)?;
        self.conclude(replicas)?;
        replicas.confirmed()?.into_iter().for_each(|replica| replica.set_guard(None));
        Ok(self.signal.map_or(ExitCode::SUCCESS, |signal| ExitCode::from(128 + signal as u8)))
    }

    fn conclude(&mut self, replicas: &mut Together) -> Result<()> {
        self.close_step(replicas)?;
        self.is_over.store(true, Relaxed);
        self.flush(replicas)?;
        let step = replicas.steps();
        let leftovers = self.pipeline.leftovers()?;
        self.write(|output| output.amend(step, leftovers))?;
        if self.saved != step && self.config.saves_at_the_end() {
            self.start_saving(replicas)?;
        }
        self.checkpoints.as_mut().map_or(Ok(()), |checkpoints| checkpoints.wait())?;

        let overview = self.overview()?;
        self.write(|output| output.report(&overview))?;
        self.console.iter().for_each(|console| console.clear());
        let Some(folder) = self.config.folder.clone() else { return Ok(()) };
        if self.was_stopped() {
            self.say(format!("stopped and saved at step {step}: resume to go on"));
            // Some launchers kill all ranks once one has left with its exit code.
            return Ok(Job::of(&self.group).meet("end of the run")?);
        }
        self.best.iter_mut().for_each(Keeper::warn_if_unscored);
        let mut summary = json!(self.notes);
        if self.config.export {
            self.reserve = None;
            let versions = vec![Version::Live; replicas.drivers().len()];
            if let Err(error) = models::export(replicas, &folder, "model", &versions) {
                if self.save_and_wait(replicas).is_ok() {
                    self.say(format!("saved step {step}: resume to write the model"));
                }
                return Err(error);
            }
            summary["weights_sha256"] = models::hashes(replicas)?.into();
        }
        let totals = &self.pipeline.totals;
        let advice = overview.diagnosis.iter().flat_map(Diagnosis::advice);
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
        self.write(|output| output.summary(&summary))?;
        advice.for_each(|sentence| self.say(sentence));
        self.say(format!("finished at step {step}; results are in {}", folder.display()));
        // No rank may report success while rank 0 can still fail.
        Job::of(&self.group).meet("end of the run")?;
        let has_other_scores = self.has_scores && step > self.started;
        match self.best.as_ref().and_then(Keeper::why_none).filter(|_| has_other_scores) {
            Some(reason) => Err(DdpError::Config(format!("the run's results are written, but {reason}"))),
            None => Ok(()),
        }
    }

    /// Writes the report, unless it is fresh. Collective.
    pub(super) fn refresh_report(&mut self) -> Result<()> {
        let overview = self.overview()?;
        self.write(|output| if output.is_report_fresh() { Ok(()) } else { output.report(&overview) })
    }

    fn overview(&self) -> Result<Overview> {
        let state = match (self.was_stopped(), self.is_over()) {
            (true, _) => "Stopped",
            (false, true) => "Finished",
            (false, false) => "Running",
        };
        Ok(Overview {
            state,
            steps: self.ended,
            unit: self.config.unit.clone(),
            world_size: self.group.world_size(),
            notes: self.notes.clone(),
            best: self.best.as_ref().and_then(|best| best.record.clone()),
            diagnosis: self.pipeline.totals.diagnose(&self.group, self.has_plain_copies)?,
        })
    }
}
