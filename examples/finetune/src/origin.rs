//! Records the base model and the context that a run began with, so that it cannot resume with others.

use std::path::Path;

use anyhow::Result;
use burn_ddp::{PerRank, Resumable};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::pretrained::{Pretrained, read_json};
use crate::publish::write_json;

/// A file in the run's folder. It is read before the model is fetched, and so before any checkpoint.
const RECORD: &str = "base.json";

/// What a run began with, as its checkpoints keep it.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    /// The base's name or folder, as `from_pretrained` takes it.
    model: String,
    /// The base's digest. A checkpoint of format 4 has none.
    digest: Option<String>,
    /// A run that streams its text has none here.
    context: Option<usize>,
    /// The base's loss on the held-out data.
    pub loss: Option<f64>,
}

impl Origin {
    pub fn new(base: &Pretrained, digest: String, context: usize) -> Self {
        Self { model: base.name.clone(), digest: Some(digest), context: Some(context), loss: None }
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
        if let Some(context) = saved.context
            && saved.context != self.context
        {
            return Err(format!("the run began with --context {context}, and needs that to resume"));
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

/// What the manifest of a checkpoint says of how its run was set up.
#[derive(Serialize, Deserialize)]
pub struct Saved(Value);

impl Saved {
    /// The set-up of the checkpoint in `folder`, or of any among its folders.
    pub fn find(folder: &Path) -> Option<Self> {
        let read = |folder: &Path| Some(Self(read_json(&folder.join("manifest.json")).ok()?.remove("run")?));
        let entries = folder.read_dir().ok()?.flatten();
        let mut steps = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("step-"));
        read(folder).or_else(|| steps.find_map(|entry| read(&entry.path())))
    }

    fn tensors(&self) -> impl Iterator<Item = &Value> {
        self.0["tensors"].as_array().into_iter().flatten()
    }

    pub fn has_own_head(&self) -> bool {
        self.tensors().any(|tensor| tensor["path"] == "lm_head.weight")
    }

    pub fn has_adapters(&self) -> bool {
        self.tensors().any(|tensor| tensor["path"].as_str().is_some_and(|path| path.ends_with(".lora.a")))
    }

    pub fn has_half_precision(&self) -> bool {
        self.tensors().any(|tensor| tensor["dtype"] != "f32")
    }

    pub fn has_extra(&self, name: &str) -> bool {
        self.0["extra_names"].as_array().is_some_and(|names| names.iter().any(|own| own == name))
    }
}
