//! The model that training starts from, with its tokenizer and any adapter.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use burn::tensor::{DType, Device};
use burn_ddp::Group;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::error::typed;
use crate::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, TEMPLATE, read_text, weight_files};
use crate::hub::{self, Remote};
use crate::model::Adapter;
use crate::ranks::first_failure;
use crate::{Llama, LlamaConfig, LlmError, Tokenizer, on_rank_0};

/// Finds `model` on the Hub or in a folder, and gives it for records of up to `context` tokens. Collective.
pub fn load(
    group: &Group,
    model: &str,
    context: usize,
    device: &Device,
) -> Result<(Pretrained, Llama), LlmError> {
    let base = PretrainedConfig::new(model).init(group)?;
    let model = base.model(context, device)?;
    Ok((base, model))
}

/// Which model to start from, and how.
#[derive(Debug, Clone, Default)]
pub struct PretrainedConfig {
    model: String,
    revision: Option<String>,
    chat_template: Option<PathBuf>,
    lora: Option<usize>,
    adapter: Option<PathBuf>,
    own_head: Option<bool>,
    frozen_as_stored: Option<bool>,
    tokenizer_only: bool,
    earlier_run: bool,
}

/// A model's files, on this machine.
#[derive(Debug)]
pub struct Pretrained {
    pub(crate) name: String,
    revision: Option<String>,
    pub(crate) folder: PathBuf,
    pub(crate) json: Map<String, Value>,
    config: LlamaConfig,
    tokenizer: Tokenizer,
    pub(crate) adapter: Option<Adapter>,
    /// The file that replaces the model's own chat templates.
    pub(crate) chat_template: Option<PathBuf>,
    frozen_as_stored: bool,
}

impl PretrainedConfig {
    /// `model` is a name on the Hub, or a folder with `config.json`, `tokenizer.json` and safetensors.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    burn_ddp_common::setters! {
        /// A commit, a branch or a tag on the Hub. The default is `main`.
        with_revision(revision: impl Into<Option<String>>);
        /// A Jinja file to render chats with, instead of the model's own template. The published model gets it too.
        with_chat_template(chat_template: impl Into<Option<PathBuf>>);
        /// Freezes the model, and gives its blocks' seven matrices LoRA adapters of this rank. Alpha is twice the rank.
        with_lora(lora: impl Into<Option<usize>>);
        /// Freezes the model, and gives it the LoRA adapter in this folder, as PEFT stores one. A chat template
        /// in that folder replaces the model's own.
        with_adapter(adapter: impl Into<Option<PathBuf>>);
        /// Whether the output layer is kept apart from the embedding, although the config ties them. By default it is
        /// if the files have one that differs.
        with_own_head(own_head: impl Into<Option<bool>>);
        /// Whether frozen matrices stay in their files' half precision. By default they do if all devices have bf16.
        with_frozen_as_stored(frozen_as_stored: impl Into<Option<bool>>);
        /// Neither downloads nor checks the weights.
        with_tokenizer_only(tokenizer_only: bool);
        /// For resuming a run that `finetune` began in release 7d4ca63, which took no template from its adapter.
        #[doc(hidden)]
        with_earlier_run(earlier_run: bool);
    }

    /// One rank of each machine downloads. Weights that do not fit the config are refused here. Collective.
    pub fn init(&self, group: &Group) -> Result<Pretrained, LlmError> {
        let is_folder = Path::new(&self.model).is_dir();
        let folder = if is_folder {
            typed(LlmError::Model, || Ok(std::path::absolute(&self.model)?))?
        } else {
            typed(LlmError::Hub, || self.download(group))?
        };
        typed(LlmError::Model, || self.open(group, folder, is_folder))
    }

    fn download(&self, group: &Group) -> anyhow::Result<PathBuf> {
        let model = &self.model;
        ensure!(hub::is_name(model), "the model {model} is neither a folder nor a name on the Hub");
        let remote = Remote::new(model, self.revision.clone(), !self.tokenizer_only)?;
        let outcome = if group.local_rank() == 0 { remote.download() } else { Ok(()) };
        if let Some((_, failure)) = first_failure(group, outcome)? {
            bail!("{model} is not a folder, and could not be had from the Hub: {failure}");
        }
        remote.cached().with_context(|| format!("{model} is not in this rank's cache: check HF_HOME"))
    }

    fn open(&self, group: &Group, folder: PathBuf, is_folder: bool) -> anyhow::Result<Pretrained> {
        let model = &self.model;
        ensure!(
            folder.join(CONFIG).exists() || !folder.join(ADAPTER_CONFIG).exists(),
            "{model} holds an adapter: give its base as the model, and it as the adapter (--adapter, `with_adapter`)"
        );
        let (mut json, mut config) = LlamaConfig::read(&folder.join(CONFIG))?;
        // A machine whose download has failed falls back on its own cache, which may have another revision.
        let configs = group.exchange(&json)?;
        if let Some(rank) = configs.iter().position(|config| *config != configs[0]) {
            bail!(
                "rank {rank} has another {CONFIG} for {model} than rank 0: give all machines the same revision"
            );
        }
        let has_own_head =
            || anyhow::Ok(self.own_head.unwrap_or_else(|| Llama::has_own_head(&config, &folder)));
        if config.tie_word_embeddings && !self.tokenizer_only && on_rank_0(group, has_own_head)? {
            config.tie_word_embeddings = false;
            json.insert("tie_word_embeddings".into(), false.into());
        }
        let all_have_bf16 = !group.exchange(&group.device().supports_dtype(DType::BF16))?.contains(&false);
        let commit = folder.file_name().map(|name| name.to_string_lossy().into_owned());
        let mut tokenizer = Tokenizer::new(&folder, &config, self.chat_template.as_deref())?;
        let mut chat_template = self.chat_template.clone();
        if let Some(file) = self.adapter.as_ref().map(|adapter| adapter.join(TEMPLATE))
            && chat_template.is_none()
            && !self.earlier_run
            && file.is_file()
            && !tokenizer.has_template(&read_text(&file)?)
        {
            tokenizer = Tokenizer::new(&folder, &config, Some(&file))?;
            chat_template = Some(file);
        }
        let base = Pretrained {
            name: if is_folder { folder.display().to_string() } else { model.clone() },
            revision: if is_folder { None } else { commit },
            adapter: Adapter::new(&config, self.lora, self.adapter.as_deref())?,
            tokenizer,
            chat_template,
            frozen_as_stored: self.frozen_as_stored.unwrap_or(all_have_bf16),
            folder,
            json,
            config,
        };
        if !self.tokenizer_only {
            base.model(1, &Device::flex().autodiff())?;
        }
        Ok(base)
    }
}

impl Pretrained {
    /// Its name on the Hub or its folder, as `from_pretrained` takes it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The commit, for a model from the Hub.
    pub fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    /// The folder of its files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Its sizes and settings.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// Its tokenizer, with its chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// A model with these weights, for records of up to `context` tokens. Each weight is read when it is first used.
    pub fn model(&self, context: usize, device: &Device) -> Result<Llama, LlmError> {
        typed(LlmError::Model, || {
            // A record's last token is only a target.
            let most = self.config.longest_context();
            ensure!(
                (1..=most + 1).contains(&context),
                "the context is {context}, but the model was made for at most {most} tokens"
            );
            let mut model = Llama::new(&self.config, context, device);
            if let Some(adapter) = &self.adapter {
                model = adapter.apply(model);
            }
            model = model.files().with_frozen_as_stored(self.frozen_as_stored).load(&self.folder, model)?;
            match self.adapter.as_ref().and_then(|adapter| adapter.folder.as_ref()) {
                Some(folder) => Ok(Adapter::files(&model).load(folder.join(ADAPTER_WEIGHTS), model)?),
                None => Ok(model),
            }
        })
    }

    /// A digest of its config and its weights. It reads all of them.
    pub fn digest(&self) -> Result<String, LlmError> {
        typed(LlmError::Model, || {
            let mut digest = Sha256::new_with_prefix(Value::from(self.json.clone()).to_string());
            for file in weight_files(&self.folder)? {
                let copied = File::open(&file).and_then(|mut file| std::io::copy(&mut file, &mut digest));
                copied.with_context(|| format!("could not read {}", file.display()))?;
            }
            Ok(format!("{:.16x}", digest.finalize()))
        })
    }
}
