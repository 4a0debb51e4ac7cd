//! Starts from the weights of an earlier run, whose text may have had other characters.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use char_gpt::{Gpt, Sizes};

/// The characters that a run's tokens stand for, in their order.
const ALPHABET: &str = "alphabet.json";

pub fn record_alphabet(folder: &Path, alphabet: &[char]) -> Result<()> {
    let file = folder.join(ALPHABET);
    fs::write(&file, serde_json::to_string(alphabet)? + "\n")
        .with_context(|| format!("could not write {}", file.display()))
}

/// The newest checkpoint of the run in `folder`, or its `model.bpk` if that is newer, as a model for `alphabet`.
pub fn model(folder: &Path, sizes: Sizes, alphabet: &[char], device: &Device) -> Result<Gpt> {
    let file = folder.join(ALPHABET);
    let old: Vec<char> = if file.exists() {
        serde_json::from_slice(&fs::read(&file)?).with_context(|| format!("{} is damaged", file.display()))?
    } else {
        alphabet.into()
    };
    let model = Gpt::new(Sizes { vocabulary: old.len(), ..sizes }, device);
    let checkpoints = folder.join("checkpoints");
    let model = if newest_step(&checkpoints).is_some_and(|step| Some(step) >= finished_step(folder)) {
        burn_ddp::load_weights(checkpoints, model)?
    } else {
        let file = folder.join("model.bpk");
        ensure!(file.exists(), "--weights {} has neither checkpoints nor a model.bpk", folder.display());
        model.try_load_file(&file).with_context(|| format!("{} is of another model", file.display()))?
    };
    let old_tokens: Vec<_> = alphabet.iter().map(|char| old.binary_search(char).ok()).collect();
    Ok(model.with_tokens(&old_tokens))
}

fn newest_step(checkpoints: &Path) -> Option<u64> {
    let step = |name: &str| name.strip_prefix("step-")?.split('.').next()?.parse().ok();
    checkpoints.read_dir().ok()?.flatten().filter_map(|entry| step(entry.file_name().to_str()?)).max()
}

/// The step of `model.bpk`. A run may have finished without room for a last checkpoint.
fn finished_step(folder: &Path) -> Option<u64> {
    let summary: serde_json::Value =
        serde_json::from_slice(&fs::read(folder.join("summary.json")).ok()?).ok()?;
    summary["steps"].as_u64().filter(|_| folder.join("model.bpk").exists())
}
