//! The models that a run exports: the best so far, and the last.

use std::path::{Path, PathBuf};

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::First;
use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::config::Best;
use crate::error::Result;
use crate::job::Job;
use crate::job::agree;
use crate::replica::HeldModel;
use crate::step::{Core, Version};
use crate::{DdpError, Together};

pub(super) const RECORD: &str = "best.json";

/// Collective.
pub(super) fn hold(replicas: &mut Together, versions: &[Version]) -> Result<Vec<HeldModel>> {
    replicas
        .confirmed()?
        .into_iter()
        .zip(versions)
        .map(|(replica, version)| HeldModel::of(replica, *version))
        .collect()
}

/// `model.bpk`, then `model-2.bpk` for a second replica, and so on. Collective.
pub(super) fn export(replicas: &mut Together, folder: &Path, stem: &str, models: &[HeldModel]) -> Result<()> {
    for (position, (replica, model)) in replicas.confirmed()?.into_iter().zip(models).enumerate() {
        let number = if position == 0 { String::new() } else { format!("-{}", position + 1) };
        model.export(replica, &folder.join(format!("{stem}{number}.bpk")))?;
    }
    Ok(())
}

/// On rank 0, each rank's hash of its weights. Collective.
pub(super) fn hashes(replicas: &mut Together) -> Result<Vec<String>> {
    let mut hash = Sha256::new();
    for replica in replicas.confirmed()? {
        HeldModel::of(replica, Version::Live)?.hash(&mut hash)?;
    }
    Ok(Job::of(replicas.group())
        .exchange("hash of the weights")?
        .gather(&format!("{:x}", hash.finalize()))?)
}

pub(super) fn read<T: serde::de::DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_str(&burn_ddp_common::text::read(file).ok()?).ok()
}

/// `best.json`, which is how a resumed run knows what to beat.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) name: String,
    pub(super) value: f64,
    pub(super) step: u64,
}

pub(super) struct Keeper {
    goal: Best,
    folder: PathBuf,
    pub(super) record: Option<Record>,
    /// The best models, until their files are written.
    unwritten: Option<Vec<HeldModel>>,
    /// Why the last attempt at that has failed.
    pub(super) failure: Option<DdpError>,
    retry_at: u64,
    has_been_scored: bool,
    has_warned: bool,
}

impl Keeper {
    /// A run that starts anew forgets an earlier one's record. Collective.
    pub(super) fn open(group: &Group, folder: &Path, goal: Best, is_resumed: bool) -> Result<Self> {
        let file = folder.join(RECORD);
        let found = if group.rank() > 0 || !file.exists() {
            Ok(None)
        } else if is_resumed {
            let missing =
                || format!("it has no record of `{}`: move it and best.bpk to start a new one", goal.name());
            read::<Record>(&file).filter(|record| record.name == goal.name()).map(Some).ok_or_else(missing)
        } else {
            std::fs::remove_file(&file).map(|()| None).map_err(|error| error.to_string())
        };
        let First(record) = agree::on_outcome(group, "best score", found.map(First), |reason| {
            DdpError::checkpoint(file, reason)
        })?;
        Ok(Self {
            goal,
            folder: folder.into(),
            record,
            unwritten: None,
            failure: None,
            retry_at: 0,
            has_been_scored: false,
            has_warned: false,
        })
    }

    /// Keeps the models if this is their best score. Collective.
    pub(super) fn consider(&mut self, replicas: &mut Together, name: &str, value: f64) -> Result<()> {
        let scored = |replica: &mut Core| replica.last_evaluated.score(replica.driver.progress.step);
        let versions: Vec<_> = replicas.confirmed()?.into_iter().map(scored).collect();
        if name != self.goal.name() {
            return Ok(());
        }
        let Some(versions) = versions.into_iter().collect::<Option<Vec<_>>>() else {
            return Err(DdpError::Config(format!(
                "both the weights and their average were evaluated before `{name}` was scored, so it is not known \
                 which to keep as the best: call `score` right after the `evaluate` that it is from"
            )));
        };
        self.has_been_scored = true;
        let is_better = self.record.as_ref().is_none_or(|record| self.goal.prefers(value, record.value));
        if !is_better || !value.is_finite() || replicas.steps() == 0 {
            return Ok(());
        }
        self.unwritten = Some(hold(replicas, &versions)?);
        self.record = Some(Record { name: name.into(), value, step: replicas.steps() });
        self.write(replicas)
    }

    /// Tries again 1, 2, 4 and so on steps after the score. Collective.
    pub(super) fn retry_if_due(&mut self, replicas: &mut Together) -> Result<()> {
        if replicas.steps() >= self.retry_at { self.write(replicas) } else { Ok(()) }
    }

    /// Writes the best models, unless that is done. If it fails, they stay in memory. Collective.
    pub(super) fn write(&mut self, replicas: &mut Together) -> Result<()> {
        let (Some(models), Some(record)) = (&mut self.unwritten, &self.record) else { return Ok(()) };
        let written = export(replicas, &self.folder, "best", models).and_then(|()| {
            let file = self.folder.join(RECORD);
            let write = || crate::whole_file::write(&file, format!("{:#}\n", serde_json::json!(record)));
            let written = if replicas.group().rank() == 0 { write() } else { Ok(()) };
            let fail = |reason| DdpError::checkpoint(&file, reason);
            agree::on_outcome(
                replicas.group(),
                "best model",
                written.map_err(|error| error.to_string()),
                fail,
            )
        });
        match written {
            Err(error @ DdpError::Checkpoint { .. }) => {
                if self.failure.is_none() {
                    say::warn_for_job(format!(
                        "the best model stays in memory until it can be written: {error}"
                    ));
                }
                self.failure = Some(error);
                self.retry_at = 2 * replicas.steps() - record.step;
                models.iter_mut().try_for_each(HeldModel::move_to_host)
            }
            written => written.map(|()| {
                self.unwritten = None;
                if self.failure.take().is_some() && replicas.group().rank() == 0 {
                    say::info("the best model is now written");
                }
            }),
        }
    }

    /// Why there is no best model, if the goal has never been scored.
    pub(super) fn why_none(&self) -> Option<String> {
        let is_missing = !self.has_been_scored && self.record.is_none();
        is_missing.then(|| format!("the best model's name `{}` matches no score", self.goal.name()))
    }

    /// Warns once if the program has scored other names, but not the goal. That is no error yet, since the goal may
    /// be scored later.
    pub(super) fn warn_if_unscored(&mut self) {
        if let Some(reason) = self.why_none()
            && !self.has_warned
        {
            self.has_warned = true;
            say::warn_for_job(format!("no best model is kept so far: {reason}"));
        }
    }
}
