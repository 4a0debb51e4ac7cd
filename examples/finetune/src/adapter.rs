//! A run's LoRA adapters, and their description as PEFT has it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn_ddp::{Contents, SafetensorsConfig};
use finetune::Llama;
use serde_json::{Value, json};

use crate::args::Args;
use crate::pretrained::read_json;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// PEFT's settings that change what an adapter computes, or what it stores.
const NOT_IMPLEMENTED: [&str; 12] = [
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
    "use_dora",
    "use_qalora",
];

pub struct Adapter {
    pub rank: usize,
    pub alpha: f64,
    pub layers: Vec<&'static str>,
}

impl Adapter {
    /// `None` for a run that trains the whole model.
    pub fn of(args: &Args) -> Result<Option<Self>> {
        let rank = args.lora.map(usize::from);
        let Some(folder) = &args.adapter else {
            return Ok(rank.map(|rank| Self {
                rank,
                alpha: 2.0 * rank as f64,
                layers: Llama::ADAPTED.into(),
            }));
        };
        let file = folder.join(ADAPTER_CONFIG);
        let adapter =
            Self::read(&file).with_context(|| format!("--adapter {} cannot be used", folder.display()))?;
        let own = adapter.rank;
        ensure!(
            rank.is_none_or(|rank| rank == own),
            "{} has the rank {own}: leave out --lora",
            file.display()
        );
        Ok(Some(adapter))
    }

    fn read(file: &Path) -> Result<Self> {
        let json = Value::from(read_json(file)?);
        ensure!(
            json["peft_type"] == "LORA",
            "`peft_type` is {}, and only LORA is implemented",
            json["peft_type"]
        );
        let unset = [json!(null), json!(false), json!("none"), json!([]), json!({})];
        if let Some(key) = NOT_IMPLEMENTED.iter().find(|key| !unset.contains(&json[**key])) {
            bail!("`{key}` is {}, and that setting is not implemented", json[*key]);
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
        let layer = |name: &Value| {
            let own = name.as_str()?.rsplit('.').next()?;
            Llama::ADAPTED.into_iter().find(|known| *known == own)
        };
        let layers = match &json["target_modules"] {
            all if all == "all-linear" => Some(Llama::ADAPTED.into()),
            names => names.as_array().and_then(|names| names.iter().map(layer).collect::<Option<Vec<_>>>()),
        };
        let mut layers = layers.with_context(|| {
            format!(
                "`target_modules` is {}, but must be a list out of {:?}",
                json["target_modules"],
                Llama::ADAPTED
            )
        })?;
        layers.sort();
        layers.dedup();
        Ok(Self { rank, alpha, layers })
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
