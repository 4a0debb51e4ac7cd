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

/// The newest checkpoint of the run in `folder`, or else its `model.bpk`, as a model for `alphabet`.
pub fn model(folder: &Path, sizes: Sizes, alphabet: &[char], device: &Device) -> Result<Gpt> {
    let file = folder.join(ALPHABET);
    let old: Vec<char> = match file.exists() {
        true => serde_json::from_slice(&fs::read(&file)?)
            .with_context(|| format!("{} is damaged", file.display()))?,
        false => alphabet.into(),
    };
    let model = Gpt::new(Sizes { vocabulary: old.len(), ..sizes }, device);
    let checkpoints = folder.join("checkpoints");
    let model = if checkpoints.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        burn_ddp::load_weights(checkpoints, model)?
    } else {
        let file = folder.join("model.bpk");
        ensure!(file.exists(), "--weights {} has neither checkpoints nor a model.bpk", folder.display());
        model.try_load_file(&file).with_context(|| format!("{} is of another model", file.display()))?
    };
    let old_tokens: Vec<_> = alphabet.iter().map(|char| old.binary_search(char).ok()).collect();
    Ok(model.with_tokens(&old_tokens))
}
