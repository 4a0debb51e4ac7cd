//! The files in a model's folder.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
/// A folder of further chat templates.
pub const TEMPLATES: &str = "additional_chat_templates";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// What `transformers` reads besides the config and the weights.
const COMPANIONS: [&str; 10] = [
    "vocab.json",
    "merges.txt",
    "chat_template.json",
    TOKENIZER,
    TOKENIZER_CONFIG,
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
    GENERATION_CONFIG,
];

/// The names of a model's files besides its config and weights, such as the tokenizer's.
pub fn companions(folder: &Path) -> Vec<String> {
    let templates = folder.join(TEMPLATES).read_dir().into_iter().flatten().flatten();
    let templates = templates.map(|file| format!("{TEMPLATES}/{}", file.file_name().to_string_lossy()));
    let names = COMPANIONS.into_iter().map(String::from).chain(templates);
    names.filter(|name| folder.join(name).is_file()).collect()
}

pub fn is_companion(name: &str) -> bool {
    let template = name.strip_prefix(TEMPLATES).and_then(|rest| rest.strip_prefix('/'));
    COMPANIONS.contains(&name) || template.is_some_and(|name| !name.contains('/') && name.ends_with(".jinja"))
}

/// The names of the files that an index lists.
pub fn listed_in(index: &Path) -> Result<BTreeSet<String>> {
    let index = read_json(index)?;
    let places =
        index.get("weight_map").and_then(Value::as_object).context("the index has no `weight_map`")?;
    Ok(places.values().filter_map(Value::as_str).map(Into::into).collect())
}

/// The one file, or those that the index lists.
pub fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(WEIGHTS).exists() || !folder.join(INDEX).exists() {
        return Ok(vec![folder.join(WEIGHTS)]);
    }
    Ok(listed_in(&folder.join(INDEX))?.iter().map(|name| folder.join(name)).collect())
}

pub fn read_text(file: &Path) -> Result<String> {
    let name = file.display();
    let text = burn_ddp_common::text::read(file).with_context(|| format!("could not read {name}"))?;
    let is_pointer = text.starts_with("version https://git-lfs");
    ensure!(!is_pointer, "{name} is a Git LFS pointer, not the file itself: run `git lfs pull`");
    Ok(text)
}

pub fn read_json(file: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&read_text(file)?)
        .with_context(|| format!("{} is not a JSON object", file.display()))
}

/// Null if there is no such file.
pub fn optional_json(file: &Path) -> Result<Value> {
    Ok(if file.exists() { read_json(file)?.into() } else { Value::Null })
}

pub fn write_json(file: &Path, json: &Value) -> Result<()> {
    write(file, format!("{json:#}\n").as_bytes())
}

pub fn write(file: &Path, contents: &[u8]) -> Result<()> {
    let written = fs::create_dir_all(file.parent().unwrap_or(file)).and_then(|()| fs::write(file, contents));
    written.with_context(|| format!("could not write {}", file.display()))
}
