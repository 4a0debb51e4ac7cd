//! Records the base model that a run began with, so that it cannot resume with another.

use std::path::Path;

use anyhow::Result;
use burn_ddp::{PerRank, Resumable};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::pretrained::{Pretrained, read_json};
use crate::publish::write_json;

/// In the run's folder. It is read before the model is fetched, and so before any checkpoint.
const RECORD: &str = "base.json";

/// It is kept in checkpoints.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    /// The base's name or folder, as `from_pretrained` takes it.
    model: String,
    /// The base's digest. A checkpoint of format 4 has none.
    digest: Option<String>,
    /// The base's loss on the held-out passages.
    pub loss: Option<f64>,
}

impl Origin {
    pub fn new(base: &Pretrained, digest: String) -> Self {
        Self { model: base.name.clone(), digest: Some(digest), loss: None }
    }
}

impl Resumable for Origin {
    fn save(&self) -> Result<Vec<u8>, String> {
        serde_json::to_vec(self).map_err(|error| error.to_string())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        let saved: Self = serde_json::from_slice(saved).map_err(|_| "it is not of this example")?;
        if saved.digest.is_some() && saved.digest != self.digest {
            return Err(format!(
                "the run began from {}, and --model {} has other weights or another config than that had",
                saved.model, self.model
            ));
        }
        self.loss = saved.loss;
        Ok(())
    }

    fn per_rank(&self) -> PerRank {
        PerRank::Never
    }
}

pub fn record_revision(out: &Path, base: &Pretrained) -> Result<()> {
    write_json(&out.join(RECORD), &json!({"model": base.name, "revision": base.revision}))
}

/// The commit of `model` that the run in `out` began from.
pub fn recorded_revision(out: &Path, model: &str) -> Option<String> {
    let record =
        read_json(&out.join(RECORD)).ok().filter(|record| record.get("model") == Some(&model.into()))?;
    let revision = record.get("revision")?.as_str()?;
    revision.chars().all(|sign| sign.is_ascii_alphanumeric()).then(|| revision.into())
}

/// The manifest of one of the run's checkpoints, if it has any.
pub fn any_manifest(out: &Path) -> Option<String> {
    let checkpoints = out.join("checkpoints").read_dir().ok()?.flatten();
    let mut saved = checkpoints.filter(|entry| entry.file_name().to_string_lossy().starts_with("step-"));
    saved.find_map(|entry| std::fs::read_to_string(entry.path().join("manifest.json")).ok())
}
