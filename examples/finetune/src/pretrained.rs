//! The model that training starts from: its folder, and the files in it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use burn_ddp::Group;
use finetune::LlamaConfig;
use serde_json::{Map, Value};

use crate::hub;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// What `transformers` reads besides the config and the weights.
pub const COMPANIONS: [&str; 7] = [
    TOKENIZER,
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
];
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// How long other ranks wait for a download. They still notice at once if its rank dies.
const PATIENCE: Duration = Duration::from_secs(12 * 3600);

pub struct Pretrained {
    /// What `from_pretrained` finds it by.
    pub name: String,
    pub folder: PathBuf,
    pub json: Map<String, Value>,
    pub config: LlamaConfig,
}

impl Pretrained {
    /// One rank of each machine downloads. Collective.
    pub fn find(group: &Group, model: &str) -> Result<Self> {
        let is_folder = Path::new(model).is_dir();
        ensure!(
            is_folder || hub::is_name(model),
            "--model {model} is neither a folder nor a name on the Hub"
        );
        if !is_folder && group.local_rank() == 0 {
            hub::download(model)
                .with_context(|| format!("{model} is not a folder, and could not be had from the Hub"))?;
        }
        group.barrier_within(PATIENCE)?;
        let folder = match is_folder {
            true => std::path::absolute(model)?,
            false => hub::cached(model)
                .with_context(|| format!("{model} is not in this rank's cache: check HF_HOME"))?,
        };
        let (json, config) = read_config(&folder.join(CONFIG))?;
        let name = if is_folder { folder.display().to_string() } else { model.to_owned() };
        Ok(Self { name, folder, json, config })
    }
}

pub fn read_text(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file).with_context(|| format!("could not read {}", file.display()))?;
    let is_pointer = text.starts_with("version https://git-lfs");
    ensure!(!is_pointer, "{} is a Git LFS pointer, not the file itself: run `git lfs pull`", file.display());
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read_json(file: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&read_text(file)?)
        .with_context(|| format!("{} is not a JSON object", file.display()))
}

pub fn read_config(file: &Path) -> Result<(Map<String, Value>, LlamaConfig)> {
    let json = read_json(file)?;
    let config = LlamaConfig::new(&json).with_context(|| format!("{} cannot be used", file.display()))?;
    Ok((json, config))
}
