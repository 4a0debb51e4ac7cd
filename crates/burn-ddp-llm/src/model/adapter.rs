//! LoRA adapters, and their description as PEFT has it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn_ddp::{Contents, SafetensorsConfig};
use regex::Regex;
use serde_json::{Value, json};

use crate::files::{ADAPTER_CONFIG, read_json};
use crate::{Llama, LlamaConfig};

/// PEFT's settings that change what an adapter computes, or what it stores.
const NOT_IMPLEMENTED: [&str; 10] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "bias",
    "fan_in_fan_out",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
];
/// Any other setting that starts with `use_` or ends in `_config` turns on a variant of LoRA.
const HARMLESS: [&str; 4] = ["use_rslora", "eva_config", "megatron_config", "runtime_config"];

#[derive(Debug)]
pub struct Adapter {
    rank: usize,
    alpha: f64,
    /// The names of the adapted layers. They are whole paths, unless all blocks have the same.
    layers: Vec<String>,
    /// Where its weights are, unless it is new.
    pub folder: Option<PathBuf>,
}

impl Adapter {
    /// `None` if the whole model is trained.
    pub fn new(model: &LlamaConfig, rank: Option<usize>, folder: Option<&Path>) -> Result<Option<Self>> {
        let Some(folder) = folder else {
            let Some(rank) = rank else { return Ok(None) };
            let width = model.hidden_size;
            ensure!(
                (1..=width).contains(&rank),
                "LoRA's rank is {rank}, but must be from 1 to the model's width, {width}"
            );
            let layers = Llama::ADAPTED.map(Into::into).into();
            return Ok(Some(Self { rank, alpha: 2.0 * rank as f64, layers, folder: None }));
        };
        let file = folder.join(ADAPTER_CONFIG);
        let adapter = Self::read(model, folder)
            .with_context(|| format!("the adapter {} cannot be used", folder.display()))?;
        let own = adapter.rank;
        ensure!(
            rank.is_none_or(|rank| rank == own),
            "{} has the rank {own}: ask for no other",
            file.display()
        );
        Ok(Some(adapter))
    }

    fn read(model: &LlamaConfig, folder: &Path) -> Result<Self> {
        let json = Value::from(read_json(&folder.join(ADAPTER_CONFIG))?);
        ensure!(
            json["peft_type"] == "LORA",
            "`peft_type` is {}, and only LORA is implemented",
            json["peft_type"]
        );
        let unset = [json!(null), json!(false), json!("none"), json!([]), json!({})];
        let is_variant = |key: &str| {
            NOT_IMPLEMENTED.contains(&key)
                || (key.starts_with("use_") || key.ends_with("_config")) && !HARMLESS.contains(&key)
        };
        if let Some((key, value)) = json
            .as_object()
            .into_iter()
            .flatten()
            .find(|(key, value)| is_variant(key) && !unset.contains(value))
        {
            bail!("`{key}` is {value}, and that setting is not implemented");
        }
        let start = json["init_lora_weights"].as_str().unwrap_or_default();
        let changes_base = !["", "gaussian", "eva", "orthogonal"].contains(&start);
        ensure!(
            !changes_base,
            "`init_lora_weights` is {start}, which changes the base and is not implemented"
        );

        let rank = json["r"].as_u64().filter(|rank| *rank > 0).context("`r` is not a rank")? as usize;
        let alpha = json["lora_alpha"].as_f64().context("`lora_alpha` is not a number")?;
        // Rank-stabilised LoRA divides by the root of the rank, and not by the rank.
        let alpha = if json["use_rslora"] == true { alpha * (rank as f64).sqrt() } else { alpha };
        Ok(Self {
            rank,
            alpha,
            layers: targets(&json, model.num_hidden_layers)?,
            folder: Some(folder.into()),
        })
    }

    pub fn apply(&self, model: Llama) -> Llama {
        model.with_lora(self.rank, self.alpha, &Vec::from_iter(self.layers.iter().map(String::as_str)))
    }

    /// PEFT's adapter config, for the model that `from_pretrained` finds as `base`.
    pub fn config(&self, base: &str) -> Value {
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.rank,
            "lora_alpha": if self.alpha.fract() == 0.0 { json!(self.alpha as i64) } else { json!(self.alpha) },
            "target_modules": self.layers,
        })
    }

    /// How PEFT stores the adapters of `model`.
    pub fn files(model: &Llama) -> SafetensorsConfig {
        model.files().with_contents(Contents::Adapters).with_rename("^", "base_model.model.")
    }
}

/// The layers that PEFT adapts under this config, in a model of so many `blocks`.
fn targets(json: &Value, blocks: usize) -> Result<Vec<String>> {
    let wanted = &json["target_modules"];
    let is_target = |path: &str| {
        let is_wanted =
            if wanted == "all-linear" { path.starts_with("model.layers.") } else { matches(wanted, path)? };
        anyhow::Ok(is_wanted && !matches(&json["exclude_modules"], path)?)
    };
    for other in ["lm_head", "model.embed_tokens"] {
        ensure!(
            !is_target(other)?,
            "`target_modules` has {other}, and only {:?} are implemented",
            Llama::ADAPTED
        );
    }
    let has_block = |block: usize| match &json["layers_to_transform"] {
        Value::Null => true,
        Value::Array(list) => list.is_empty() || list.contains(&block.into()),
        only => *only == block,
    };
    let mut paths = Vec::new();
    let mut names = Vec::new();
    for (name, part) in Llama::ADAPTED.into_iter().zip(["self_attn"; 4].into_iter().chain(["mlp"; 3])) {
        let before = paths.len();
        for block in (0..blocks).filter(|block| has_block(*block)) {
            let path = format!("model.layers.{block}.{part}.{name}");
            paths.extend(is_target(&path)?.then_some(path));
        }
        names.extend((paths.len() > before).then(|| name.to_owned()));
    }
    ensure!(!paths.is_empty(), "`target_modules` is {wanted}, which matches none of {:?}", Llama::ADAPTED);
    Ok(if paths.len() == names.len() * blocks { names } else { paths })
}

/// A string is a pattern for the whole path, and a list has ends of paths.
fn matches(setting: &Value, path: &str) -> Result<bool> {
    if let Some(pattern) = setting.as_str() {
        let whole = Regex::new(&format!("^(?:{pattern})$"));
        return Ok(whole
            .with_context(|| format!("the pattern {pattern:?} is not implemented"))?
            .is_match(path));
    }
    let mut ends = setting.as_array().into_iter().flatten().filter_map(Value::as_str);
    Ok(ends.any(|end| path == end || path.ends_with(&format!(".{end}"))))
}
