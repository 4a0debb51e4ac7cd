//! The model that training starts from: its folder, and the files in it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use burn_ddp::Group;
use finetune::LlamaConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::adapter::ADAPTER_CONFIG;
use crate::hub::{self, Remote};

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TEMPLATE: &str = "chat_template.jinja";
/// What `transformers` reads besides the config and the weights.
const COMPANIONS: [&str; 10] = [
    "vocab.json",
    "merges.txt",
    "chat_template.json",
    TOKENIZER,
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
    "generation_config.json",
];
/// A folder of further chat templates.
pub const TEMPLATES: &str = "additional_chat_templates";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// How long other ranks wait for a download, or for files to be read. They still notice at once if its rank dies.
pub const LONGEST_WAIT: Duration = Duration::from_secs(12 * 3600);

pub struct Pretrained {
    /// Its name or folder, as `from_pretrained` takes it.
    pub name: String,
    /// The commit, for a model from the Hub.
    pub revision: Option<String>,
    pub folder: PathBuf,
    pub json: Map<String, Value>,
    pub config: LlamaConfig,
}

impl Pretrained {
    /// One rank of each machine downloads, the given `revision` or the newest. Collective.
    pub fn find(group: &Group, model: &str, revision: Option<String>) -> Result<Self> {
        let is_folder = Path::new(model).is_dir();
        ensure!(
            is_folder || hub::is_name(model),
            "--model {model} is neither a folder nor a name on the Hub"
        );
        let has = |name: &str| Path::new(model).join(name).exists();
        ensure!(
            has(CONFIG) || !has(ADAPTER_CONFIG),
            "{model} holds an adapter: give it as --adapter, and its base as --model"
        );
        let remote = (!is_folder).then(|| Remote::new(model, revision)).transpose()?;
        if let Some(remote) = remote.as_ref()
            && group.local_rank() == 0
        {
            remote
                .download()
                .with_context(|| format!("{model} is not a folder, and could not be had from the Hub"))?;
        }
        group.barrier_within(LONGEST_WAIT)?;
        let folder = match remote {
            None => std::path::absolute(model)?,
            Some(remote) => remote
                .cached()
                .with_context(|| format!("{model} is not in this rank's cache: check HF_HOME"))?,
        };
        let (json, config) = read_config(&folder.join(CONFIG))?;
        let name = if is_folder { folder.display().to_string() } else { model.to_owned() };
        let revision =
            folder.file_name().filter(|_| !is_folder).map(|name| name.to_string_lossy().into_owned());
        Ok(Self { name, revision, folder, json, config })
    }

    /// A digest of its config and its weights.
    pub fn digest(&self) -> Result<String> {
        let mut digest = Sha256::new_with_prefix(Value::from(self.json.clone()).to_string());
        for file in weight_files(&self.folder)? {
            let copied = File::open(&file).and_then(|mut file| std::io::copy(&mut file, &mut digest));
            copied.with_context(|| format!("could not read {}", file.display()))?;
        }
        Ok(format!("{:.16x}", digest.finalize()))
    }

    /// The names of the model's files besides its config and weights, such as the tokenizer's.
    pub fn companions(&self) -> Vec<String> {
        let templates = self.folder.join(TEMPLATES).read_dir().into_iter().flatten().flatten();
        let templates = templates.map(|file| format!("{TEMPLATES}/{}", file.file_name().to_string_lossy()));
        let names = COMPANIONS.into_iter().map(String::from).chain(templates);
        names.filter(|name| self.folder.join(name).is_file()).collect()
    }

    /// The contents of one of its JSON files, or null if it lacks that.
    pub fn optional_json(&self, name: &str) -> Result<Value> {
        let file = self.folder.join(name);
        Ok(if file.exists() { read_json(&file)?.into() } else { Value::Null })
    }

    /// Gives the model an output layer of its own, whatever its config says.
    pub fn untie(&mut self) {
        self.config.tie_word_embeddings = false;
        self.json.insert("tie_word_embeddings".into(), false.into());
    }
}

pub fn is_companion(name: &str) -> bool {
    let template = name.strip_prefix(TEMPLATES).and_then(|rest| rest.strip_prefix('/'));
    COMPANIONS.contains(&name) || template.is_some_and(|name| !name.contains('/') && name.ends_with(".jinja"))
}

/// The one file, or those that the index lists.
pub fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(WEIGHTS).exists() || !folder.join(INDEX).exists() {
        return Ok(vec![folder.join(WEIGHTS)]);
    }
    let index = read_json(&folder.join(INDEX))?;
    let places =
        index.get("weight_map").and_then(Value::as_object).context("the index has no `weight_map`")?;
    Ok(BTreeSet::from_iter(places.values().filter_map(Value::as_str))
        .into_iter()
        .map(|name| folder.join(name))
        .collect())
}

/// Rank 0 does `work`, however long that takes, and all ranks get its outcome. Collective.
pub fn on_rank_0<T: Serialize + DeserializeOwned>(
    group: &Group,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let outcome = (group.rank() == 0).then(|| work().map_err(|error| format!("{error:#}")));
    group.barrier_within(LONGEST_WAIT)?;
    group.exchange(&outcome)?.swap_remove(0).expect("rank 0 has one").map_err(anyhow::Error::msg)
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
