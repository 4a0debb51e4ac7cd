//! Records the base model and the context that a run began with, so that it cannot resume with others.

use std::path::Path;

use anyhow::{Context, Result};
use burn_ddp::{PerRank, Resumable};
use burn_ddp_llm::{Pretrained, published_in};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const RECORD: &str = "base.json";
/// The version of the rules by which records become tokens. Runs of release 7d4ca63 note none.
pub const TOKENS: u32 = 2;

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
        Self { model: base.name().into(), digest: Some(digest), context: Some(context), loss: None }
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

/// A file in the run's folder. It is read before the model is fetched, and so before any checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub model: String,
    /// The commit of the model on the Hub.
    pub revision: Option<String>,
    pub tokens: Option<u32>,
    /// The step at which the model in the folder was published.
    pub model_step: Option<u64>,
}

impl Record {
    pub fn read(out: &Path) -> Self {
        let record =
            read_json(&out.join(RECORD)).and_then(|json| Self::deserialize(json).ok()).unwrap_or_default();
        // Earlier releases noted no step. Their summary has that of the last start.
        let step = record.model_step.or_else(|| read_json(&out.join("summary.json"))?["steps"].as_u64());
        Self { model_step: published_in(out).and(step), ..record }
    }

    /// It appears whole, since a resume goes by it.
    pub fn write(&self, out: &Path) -> Result<()> {
        let draft = out.join(format!("{RECORD}.draft"));
        let written = std::fs::write(&draft, serde_json::to_string_pretty(self)? + "\n");
        let renamed = written.and_then(|()| std::fs::rename(&draft, out.join(RECORD)));
        renamed.with_context(|| format!("could not write {RECORD} in {}", out.display()))
    }
}

fn read_json(file: &Path) -> Option<Value> {
    serde_json::from_str(std::fs::read_to_string(file).ok()?.trim_start_matches('\u{feff}')).ok()
}

/// What the manifest of a checkpoint says of how its run was set up.
#[derive(Serialize, Deserialize)]
pub struct Saved(Value);

impl Saved {
    /// The set-up of the checkpoint in `folder`, or of any among its folders.
    pub fn find(folder: &Path) -> Option<Self> {
        let read = |folder: &Path| Some(Self(read_json(&folder.join("manifest.json"))?.get("run")?.clone()));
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
