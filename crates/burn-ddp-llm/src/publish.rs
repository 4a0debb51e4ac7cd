//! Writes a trained model and its adapter as `transformers` and PEFT read them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use burn::module::Module;
use burn::tensor::DType;
use burn_ddp::Replica;
use serde_json::{Value, json};

use crate::error::typed;
use crate::files::*;
use crate::model::Adapter;
use crate::{Llama, LlmError, Pretrained, on_rank_0};

const MODEL: &str = "model";
const ADAPTER: &str = "adapter";

/// How a model is published.
#[derive(Debug, Clone)]
pub struct PublishConfig {
    folder: PathBuf,
    dtype: DType,
    max_file_bytes: u64,
}

/// The model or the adapter that publishing in `folder` would replace, if there is one.
pub fn published_in(folder: &Path) -> Option<PathBuf> {
    let weights = [(MODEL, WEIGHTS), (MODEL, INDEX), (ADAPTER, ADAPTER_WEIGHTS)];
    let (own, _) = weights.into_iter().find(|(own, weights)| folder.join(own).join(weights).exists())?;
    Some(folder.join(own))
}

impl Pretrained {
    /// [`PublishConfig::publish`], with its defaults. Collective.
    pub fn publish(&self, replica: &mut Replica<Llama>, folder: impl Into<PathBuf>) -> Result<(), LlmError> {
        PublishConfig::new(folder).publish(self, replica)
    }
}

impl PublishConfig {
    /// Writes to `model/` and `adapter/` in `folder`.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), dtype: DType::F32, max_file_bytes: 5_000_000_000 }
    }

    burn_ddp_common::setters! {
        /// That of the merged model: f32 by default. Half precision rounds away much of what a short run has changed.
        with_dtype(dtype: DType);
        /// A larger model is split into several files, with an index. The default is 5 GB.
        with_max_file_bytes(max_file_bytes: u64);
    }

    /// Refuses settings that [`publish`](Self::publish) would refuse, such as the folder of the base itself.
    pub fn check(&self, base: &Pretrained) -> Result<(), LlmError> {
        typed(LlmError::Publish, || {
            self.dtype_name()?;
            let adapter = self.folder.join(ADAPTER);
            ensure!(
                base.adapter.is_some() || !adapter.join(ADAPTER_WEIGHTS).exists(),
                "{} is of another model than the one that would be published beside it: choose another folder",
                adapter.display()
            );
            let own = base.folder.canonicalize()?;
            let is_base =
                |name: &str| self.folder.join(name).canonicalize().is_ok_and(|folder| folder == own);
            ensure!(
                ![".", MODEL, ADAPTER].into_iter().any(is_base),
                "publishing in {} would write into the base model, {}: choose another folder",
                self.folder.display(),
                own.display()
            );
            Ok(())
        })
    }

    /// The bytes that `model` will take on disk, with the files beside it.
    pub fn bytes(&self, base: &Pretrained, model: &Llama) -> u64 {
        let others = companions(&base.folder).into_iter().flat_map(|name| base.folder.join(name).metadata());
        (self.dtype.size() * model.num_params()) as u64 + others.map(|file| file.len()).sum::<u64>()
    }

    /// Writes the model with any adapters merged in, its tokenizer, and then the adapters alone. It replaces what the
    /// folder has. Collective.
    pub fn publish(&self, base: &Pretrained, replica: &mut Replica<Llama>) -> Result<(), LlmError> {
        typed(LlmError::Publish, || {
            let folder = self.folder.join(MODEL);
            on_rank_0(replica.group(), || {
                self.check(base)?;
                let mut config = base.json.clone();
                config.remove("torch_dtype");
                config.insert("dtype".into(), self.dtype_name()?.into());
                write_json(&folder.join(CONFIG), &config.into())?;
                copy_companions(base, &folder)?;
                write_stop_tokens(base, &folder)
            })?;
            let files =
                replica.model().files().with_dtype(self.dtype).with_max_file_bytes(self.max_file_bytes);
            replica.export_safetensors(&files, folder.join(WEIGHTS))?;

            let Some(adapter) = &base.adapter else { return Ok(()) };
            let folder = self.folder.join(ADAPTER);
            on_rank_0(replica.group(), || {
                write_json(&folder.join(ADAPTER_CONFIG), &adapter.config(&base.name))?;
                copy_companions(base, &folder)?;
                write_stop_tokens(base, &folder)
            })?;
            Ok(replica.export_safetensors(&Adapter::files(replica.model()), folder.join(ADAPTER_WEIGHTS))?)
        })
    }

    fn dtype_name(&self) -> anyhow::Result<&'static str> {
        Ok(match self.dtype {
            DType::F32 => "float32",
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            other => bail!("a model is published in f32, bf16 or f16, and not in {}", other.name()),
        })
    }
}

fn is_template(name: &str) -> bool {
    name.contains("chat_template")
}

/// A template that has replaced the model's own replaces all of them, such as the one for tools.
fn copy_companions(base: &Pretrained, folder: &Path) -> anyhow::Result<()> {
    for stale in companions(folder).into_iter().filter(|name| is_template(name)) {
        fs::remove_file(folder.join(stale))?;
    }
    for name in companions(&base.folder) {
        let from = base.folder.join(&name);
        let to = folder.join(&name);
        match &base.chat_template {
            Some(_) if is_template(&name) => {}
            Some(_) if name == TOKENIZER_CONFIG => {
                let mut config = read_json(&from)?;
                config.remove("chat_template");
                write_json(&to, &config.into())?;
            }
            _ if name.ends_with(".json") => write(&to, read_text(&from)?.as_bytes())?,
            _ => write(&to, &fs::read(&from)?)?,
        }
    }
    base.chat_template.iter().try_for_each(|file| write(&folder.join(TEMPLATE), read_text(file)?.as_bytes()))
}

/// `generate` must stop at every token that training has ended a text or a turn with.
fn write_stop_tokens(base: &Pretrained, folder: &Path) -> anyhow::Result<()> {
    let mut config = optional_json(&base.folder.join(GENERATION_CONFIG))?;
    if config.is_null() {
        let tokens = ["bos_token_id", "eos_token_id", "pad_token_id"];
        config = tokens.into_iter().filter_map(|key| Some((key, base.json.get(key)?.clone()))).collect();
    }
    let mut stops = match &config["eos_token_id"] {
        Value::Null => Vec::new(),
        Value::Array(tokens) => tokens.clone(),
        token => vec![token.clone()],
    };
    let known = stops.len();
    for token in base.tokenizer().learned_stops().map(|token| json!(token)) {
        if !stops.contains(&token) {
            stops.push(token);
        }
    }
    if stops.len() == known {
        return Ok(());
    }
    config["eos_token_id"] = stops.into();
    write_json(&folder.join(GENERATION_CONFIG), &config)
}
