//! A run's settings.

use std::path::PathBuf;

use burn_ddp_common::{json_config, require, setters};
use serde::{Deserialize, Serialize};

use super::metrics::check_name;

/// How often a run saves unless it is told otherwise.
const DEFAULT_MINUTES: f64 = 10.0;

/// Where a [`Run`](super::Run) writes, when it saves, and when it ends.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RunConfig {
    pub(super) folder: Option<PathBuf>,
    pub(super) max_steps: Option<u64>,
    pub(super) epochs: Option<u64>,
    pub(super) checkpoint_every: Option<u64>,
    pub(super) checkpoint_minutes: Option<f64>,
    #[serde(skip)]
    default_minutes: f64,
    pub(super) keep: usize,
    pub(super) resume: bool,
    pub(super) rescue: bool,
    pub(super) best: Option<Best>,
    pub(super) export: bool,
    pub(super) reuse_folder: bool,
    pub(super) unit: String,
}
json_config!(RunConfig);

/// The [score](super::Run::score) that chooses the best model, by its name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Best {
    /// Such as an accuracy.
    Highest(String),
    /// Such as a loss.
    Lowest(String),
}

impl Best {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Highest(name) | Self::Lowest(name) => name,
        }
    }

    pub(super) fn prefers(&self, value: f64, over: f64) -> bool {
        match self {
            Self::Highest(_) => value > over,
            Self::Lowest(_) => value < over,
        }
    }
}

impl Default for RunConfig {
    /// A run with no folder. It shows its progress and ends the loop, and writes nothing.
    fn default() -> Self {
        Self {
            folder: None,
            max_steps: None,
            epochs: None,
            checkpoint_every: None,
            checkpoint_minutes: None,
            default_minutes: DEFAULT_MINUTES,
            keep: 3,
            resume: false,
            rescue: true,
            best: None,
            export: true,
            reuse_folder: true,
            unit: "samples".into(),
        }
    }
}

impl RunConfig {
    /// A run in `folder`, which one job has at a time. If not all ranks see it, rank 0's machine keeps it.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..Self::default() }
    }

    setters! {
        /// Ends the run at this step. Under a batch that grows, it counts steps of the first size. Default: no limit.
        with_max_steps(max_steps: impl Into<Option<u64>>);
        /// Ends the run after so many epochs of the first training loader among its extras. Default: no limit.
        with_epochs(epochs: impl Into<Option<u64>>);
        /// Saves every so many steps, and at the end. Default: by the clock.
        with_checkpoint_every(checkpoint_every: impl Into<Option<u64>>);
        /// Saves when so many minutes have passed since the last save, and at the end. 0 turns the clock off.
        /// Default: 10, unless the run saves every so many steps.
        with_checkpoint_minutes(checkpoint_minutes: impl Into<Option<f64>>);
        /// How many of the newest checkpoints are kept. Default: 3.
        with_keep(keep: usize);
        /// Resumes from the newest checkpoint if there is one, and saves at the end. Without this, a folder
        /// that has checkpoints is an error, unless a finished run saved them only by default. Default: no.
        with_resume(resume: bool);
        /// Whether steps are guarded, so that the last good one is saved after a fault, or after a gradient that is
        /// not finite. Default: yes.
        with_rescue(rescue: bool);
        /// Keeps the model with the best score so far as `best.bpk`. Default: no.
        with_best(best: Best);
        /// Writes `model.bpk` at the end, for which a sharded model must fit on one rank. Default: yes.
        with_export(export: bool);
        /// Whether a new run may start in a folder that has a finished one. That one's models and metrics then move
        /// to `earlier-1`, and so on. Default: yes.
        with_reuse_folder(reuse_folder: bool);
        /// What the losses' counts are of, such as "tokens", for the progress bar and the report. The keys in the
        /// JSON files stay the same. Default: "samples".
        with_unit(unit: &str);
    }

    /// For tests, which cannot wait for the default.
    #[doc(hidden)]
    #[must_use]
    pub fn with_default_minutes(self, default_minutes: f64) -> Self {
        Self { default_minutes, ..self }
    }

    pub(super) fn asks_for_checkpoints(&self) -> bool {
        self.checkpoint_every.is_some()
            || self.checkpoint_minutes.is_some_and(|minutes| minutes > 0.0)
            || self.resume
    }

    pub(super) fn minutes_between_saves(&self) -> Option<f64> {
        let default = self.checkpoint_every.is_none().then_some(self.default_minutes);
        self.checkpoint_minutes.or(default).filter(|minutes| *minutes > 0.0)
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        require(self.checkpoint_every != Some(0), "checkpoint_every", 0, "at least 1")?;
        let minutes = self.checkpoint_minutes.unwrap_or_default();
        require(
            minutes.is_finite() && minutes >= 0.0,
            "checkpoint_minutes",
            minutes,
            "finite, and 0 or more",
        )?;
        require(self.keep > 0, "keep", self.keep, "at least 1")?;
        self.best.as_ref().map_or(Ok(()), |best| check_name(best.name(), 1))?;
        match &self.folder {
            Some(folder) => require(!folder.as_os_str().is_empty(), "folder", folder, "a path"),
            None if self.asks_for_checkpoints() || self.best.is_some() => {
                Err("checkpoints, resuming and the best model need a `folder`".into())
            }
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_saves_every_ten_minutes_unless_it_is_told_otherwise() {
        let minutes = |config: RunConfig| config.minutes_between_saves();
        assert_eq!(minutes(RunConfig::new("run")), Some(10.0));
        assert_eq!(minutes(RunConfig::new("run").with_resume(true)), Some(10.0));
        assert_eq!(minutes(RunConfig::new("run").with_checkpoint_minutes(30.0)), Some(30.0));
        assert_eq!(minutes(RunConfig::new("run").with_checkpoint_minutes(0.0)), None);
        assert_eq!(minutes(RunConfig::new("run").with_checkpoint_every(500)), None);
    }
}
