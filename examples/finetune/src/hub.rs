//! Finds a model's folder, and downloads it if it is on the Hub.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use burn_ddp::Group;
use finetune::LlamaConfig;
use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use serde_json::{Map, Value};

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
const INDEX: &str = "model.safetensors.index.json";
/// How long other ranks wait for a download. They still notice at once if its rank dies.
const PATIENCE: Duration = Duration::from_secs(12 * 3600);

/// The model that training starts from.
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
        ensure!(is_folder || is_hub_name(model), "--model {model} is neither a folder nor a name on the Hub");
        if !is_folder && group.local_rank() == 0 {
            download(model)
                .with_context(|| format!("{model} is not a folder, and could not be had from the Hub"))?;
        }
        group.barrier_within(PATIENCE)?;
        let folder = match is_folder {
            true => std::path::absolute(model)?,
            false => cached(model)
                .with_context(|| format!("{model} is not in this rank's cache: check HF_HOME"))?,
        };
        let (json, config) = read_config(&folder.join(CONFIG))?;
        let name = if is_folder { folder.display().to_string() } else { model.to_owned() };
        Ok(Self { name, folder, json, config })
    }
}

/// `name` or `owner/name`.
fn is_hub_name(model: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|sign| sign.is_ascii_alphanumeric() || "-_.".contains(sign))
    };
    model.split('/').count() <= 2 && model.split('/').all(is_part)
}

fn cached(model: &str) -> Option<PathBuf> {
    Some(Cache::from_env().model(model.into()).get(CONFIG)?.parent()?.into())
}

pub fn read_text(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file).with_context(|| format!("could not read {}", file.display()))?;
    let is_pointer = text.starts_with("version https://git-lfs");
    ensure!(!is_pointer, "{} is a Git LFS pointer, not the file itself: run `git lfs pull`", file.display());
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read_json(file: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&read_text(file)?)
        .with_context(|| format!("{} is not a JSON object", file.display()))
}

fn read_config(file: &Path) -> Result<(Map<String, Value>, LlamaConfig)> {
    let json = read_json(file)?;
    let config = LlamaConfig::new(&json).with_context(|| format!("{} cannot be used", file.display()))?;
    Ok((json, config))
}

fn download(model: &str) -> Result<()> {
    let mut builder = ApiBuilder::from_env().with_retries(3);
    if let Ok(token) = std::env::var("HF_TOKEN") {
        builder = builder.with_token(Some(token));
    }
    let repository = builder.build()?.model(model.into());
    let listed: Vec<_> = match repository.info() {
        Ok(info) => info.siblings.into_iter().map(|file| file.rfilename).collect(),
        Err(error) if cached(model).is_some() => {
            eprintln!("using the cached copy of {model}, since the Hub did not answer: {error}");
            return Ok(());
        }
        Err(error) => return Err(explain(error)),
    };
    let has = |name: &str| listed.iter().any(|file| file == name);
    // A model that cannot be used is refused before its weights travel.
    read_config(&fetch(&repository, CONFIG)?)?;
    ensure!(has(TOKENIZER), "it has no {TOKENIZER}");
    let mut files: Vec<_> = COMPANIONS.into_iter().filter(|name| has(name)).map(String::from).collect();
    if has(WEIGHTS) {
        files.push(WEIGHTS.into());
    } else if has(INDEX) {
        let index = read_json(&fetch(&repository, INDEX)?)?;
        let places =
            index.get("weight_map").and_then(Value::as_object).context("its index has no `weight_map`")?;
        let is_needed = |name: &String| !name.contains('/') && places.values().any(|place| place == name);
        files.extend(listed.iter().filter(|name| is_needed(name)).cloned());
    } else {
        bail!("it has neither {WEIGHTS} nor {INDEX}");
    }
    files.iter().try_for_each(|name| fetch(&repository, name).map(drop))
}

fn fetch(repository: &ApiRepo, name: &str) -> Result<PathBuf> {
    repository.get(name).map_err(explain).with_context(|| format!("could not download {name}"))
}

fn explain(error: ApiError) -> anyhow::Error {
    match &error {
        ApiError::RequestError(cause) if matches!(**cause, hub_client::Error::Status(401 | 403 | 404, _)) => {
            anyhow::anyhow!("{cause}: check the name, and for a gated or private model set HF_TOKEN")
        }
        _ => anyhow::anyhow!("{error}"),
    }
}
