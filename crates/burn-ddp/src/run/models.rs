//! The models that a run exports: the best so far, and the last.

use std::path::{Path, PathBuf};

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::First;
use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::config::Best;
use super::output::{SUMMARY, replace};
use crate::error::Result;
use crate::{DdpError, Together, agree};

const RECORD: &str = "best.json";

/// `model.bpk`, then `model-2.bpk` for a second replica, and so on. Collective.
pub(super) fn export(replicas: &mut Together, folder: &Path, stem: &str) -> Result<()> {
    for (position, replica) in replicas.0.iter_mut().enumerate() {
        let number = if position == 0 { String::new() } else { format!("-{}", position + 1) };
        replica.export(&folder.join(format!("{stem}{number}.bpk")))?;
    }
    Ok(())
}

/// On rank 0, each rank's hash of its weights. Collective.
pub(super) fn hashes(replicas: &mut Together) -> Result<Vec<String>> {
    let mut hash = Sha256::new();
    replicas.0.iter_mut().try_for_each(|replica| replica.hash_weights(&mut hash))?;
    Ok(replicas.group().gather_on_first("hash of the weights", &format!("{:x}", hash.finalize()))?)
}

/// Refuses a run that would put a model of only `steps` in the place of a better trained one. Collective.
pub(super) fn protect(group: &Group, folder: &Path, steps: u64) -> Result<()> {
    #[derive(Deserialize)]
    struct Summary {
        steps: u64,
    }
    let model = folder.join("model.bpk");
    let trained =
        if model.exists() { read::<Summary>(&folder.join(SUMMARY)).map_or(1, |last| last.steps) } else { 0 };
    if agree::on_first(group, "steps of the last model", trained)? > steps {
        return Err(DdpError::Config(format!(
            "{} is a trained model, and this run would replace it after {steps} steps: \
             move it, or choose another folder",
            model.display()
        )));
    }
    Ok(())
}

pub(super) fn read<T: serde::de::DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_str(std::fs::read_to_string(file).ok()?.trim_start_matches('\u{feff}')).ok()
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
    has_been_scored: bool,
}

impl Keeper {
    /// A run that starts anew forgets an earlier one's record. Collective.
    pub(super) fn open(group: &Group, folder: &Path, goal: Best, is_resumed: bool) -> Result<Self> {
        let file = folder.join(RECORD);
        let found = match group.rank() == 0 && file.exists() {
            false => Ok(None),
            true if !is_resumed => {
                std::fs::remove_file(&file).map(|()| None).map_err(|error| error.to_string())
            }
            true => match read::<Record>(&file) {
                Some(record) if record.name == goal.name() => Ok(Some(record)),
                _ => Err(format!(
                    "it has no record of `{}`: move it and best.bpk to start a new one",
                    goal.name()
                )),
            },
        };
        let First(record) = agree::on_outcome(group, "best score", found.map(First), |reason| {
            DdpError::checkpoint(file, reason)
        })?;
        Ok(Self { goal, folder: folder.into(), record, has_been_scored: false })
    }

    /// Keeps the models if this is their best score. Collective.
    pub(super) fn consider(&mut self, replicas: &mut Together, name: &str, value: f64) -> Result<()> {
        if name != self.goal.name() {
            return Ok(());
        }
        self.has_been_scored = true;
        let is_better = self.record.as_ref().is_none_or(|record| self.goal.prefers(value, record.value));
        if !is_better || !value.is_finite() || replicas.steps() == 0 {
            return Ok(());
        }
        export(replicas, &self.folder, "best")?;
        let (record, file) =
            (Record { name: name.into(), value, step: replicas.steps() }, self.folder.join(RECORD));
        let text = format!("{:#}\n", serde_json::json!(record));
        let written = if replicas.group().rank() == 0 { replace(&file, text) } else { Ok(()) };
        let written = written.map_err(|error| error.to_string());
        agree::on_outcome(replicas.group(), "best model", written, |reason| {
            DdpError::checkpoint(file, reason)
        })?;
        self.record = Some(record);
        Ok(())
    }

    /// Once, if the program scores other things and not the goal.
    pub(super) fn warn_if_unscored(&mut self) {
        if !std::mem::replace(&mut self.has_been_scored, true) && self.record.is_none() {
            say::warn_for_job(format!(
                "no best model is kept so far: no score was named `{}`",
                self.goal.name()
            ));
        }
    }
}
