//! Reads `config.json`, and refuses whatever in it the model would not honour.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// Keys that do not change what a trained model computes.
const HARMLESS: [&str; 17] = [
    "architectures",
    "bos_token_id",
    "chunk_size_feed_forward",
    "dtype",
    "id2label",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "output_attentions",
    "output_hidden_states",
    "pretraining_tp",
    "return_dict",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_version",
    "use_cache",
];

/// A model's sizes and settings, under the names and with the defaults of `transformers`.
#[derive(Debug, Clone, Deserialize)]
#[allow(missing_docs)]
pub struct LlamaConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(default = "default_positions")]
    pub max_position_embeddings: usize,
    #[serde(default = "default_epsilon")]
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    /// Its row of the embedding gets no gradient from lookups. A negative one counts from the end.
    pad_token_id: Option<i64>,
    eos_token_id: Option<Tokens>,
    rope_theta: Option<f64>,
    #[serde(alias = "rope_parameters")]
    rope_scaling: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged)]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

fn default_positions() -> usize {
    2048
}

fn default_epsilon() -> f64 {
    1e-6
}

/// How the rotary positions' frequencies are lowered for long contexts.
#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "snake_case", deny_unknown_fields)]
enum Scaling {
    Default {},
    Linear { factor: f64 },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_max_position_embeddings: f64 },
}

impl Scaling {
    fn apply(&self, frequency: f64) -> f64 {
        match *self {
            Self::Default {} => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings,
            } => {
                let turns = original_max_position_embeddings * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}

fn from_map<T: DeserializeOwned>(mut map: Map<String, Value>) -> Result<T> {
    map.retain(|_, value| !value.is_null());
    Ok(serde_path_to_error::deserialize(Value::Object(map))?)
}

impl LlamaConfig {
    /// From the contents of a `config.json`.
    pub fn new(json: &Map<String, Value>) -> Result<Self> {
        let kind = json.get("model_type").unwrap_or(&Value::Null);
        ensure!(kind == "llama", "`model_type` is {kind}, and only \"llama\" is implemented");
        let config: Self = from_map(json.clone())?;
        config.check_others()?;
        config.check_sizes()?;
        config.frequencies()?;
        Ok(config)
    }

    fn check_others(&self) -> Result<()> {
        for (key, value) in &self.others {
            let only = match key.as_str() {
                key if key == "model_type" || key.starts_with('_') || HARMLESS.contains(&key) => continue,
                "hidden_act" => json!("silu"),
                "attention_dropout" => json!(0.0),
                "partial_rotary_factor" => json!(1.0),
                "rope_interleaved" | "is_encoder_decoder" => json!(false),
                _ => bail!("`{key}` is {value}, and that setting is not implemented"),
            };
            let is_it = *value == only || value.is_number() && value.as_f64() == only.as_f64();
            ensure!(is_it, "`{key}` is {value}, and only {only} is implemented");
        }
        Ok(())
    }

    fn check_sizes(&self) -> Result<()> {
        let heads = self.num_attention_heads;
        let shared = self.key_value_heads();
        let sizes = [
            ("vocab_size", self.vocab_size, 1 << 24),
            ("hidden_size", self.hidden_size, 1 << 20),
            ("intermediate_size", self.intermediate_size, 1 << 20),
            ("num_hidden_layers", self.num_hidden_layers, 1 << 12),
            ("num_attention_heads", heads, 1 << 12),
            ("num_key_value_heads", shared, 1 << 12),
            ("head_dim", self.head_width(), 1 << 12),
        ];
        for (key, size, most) in sizes {
            ensure!((1..=most).contains(&size), "`{key}` is {size}, but must be from 1 to {most}");
        }
        ensure!(
            heads.is_multiple_of(shared),
            "`num_key_value_heads` is {shared}, which does not divide {heads} heads"
        );
        ensure!(self.head_width().is_multiple_of(2), "`head_dim` is {}, but must be even", self.head_width());
        ensure!(self.rms_norm_eps > 0.0, "`rms_norm_eps` is {}, but must be above 0", self.rms_norm_eps);
        let is_known = |token: &u32| (*token as usize) < self.vocab_size;
        ensure!(self.end_tokens().iter().all(is_known), "`eos_token_id` is not below `vocab_size`");
        Ok(())
    }

    pub(crate) fn key_value_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(crate) fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    pub(crate) fn padding_token(&self) -> Option<i64> {
        self.pad_token_id.map(|token| if token < 0 { token + self.vocab_size as i64 } else { token })
    }

    /// The tokens that end a text. The first is the usual one.
    pub fn end_tokens(&self) -> &[u32] {
        match &self.eos_token_id {
            None => &[],
            Some(Tokens::One(token)) => std::slice::from_ref(token),
            Some(Tokens::Several(tokens)) => tokens,
        }
    }

    /// The angle that each pair of a head's columns turns by, from one position to the next.
    pub(crate) fn frequencies(&self) -> Result<Vec<f32>> {
        let refusal = || format!("`rope_scaling` or `rope_parameters` is {}", json!(self.rope_scaling));
        let mut settings = self.rope_scaling.clone().unwrap_or_default();
        let theta =
            settings.remove("rope_theta").map(|theta| theta.as_f64().with_context(refusal)).transpose()?;
        let theta = theta.or(self.rope_theta).unwrap_or(10_000.0);
        let older_name = settings.remove("type");
        settings.entry("rope_type").or_insert(older_name.unwrap_or("default".into()));
        let scaling: Scaling =
            from_map(settings).with_context(|| format!("{}, which is not implemented", refusal()))?;
        let pairs = self.head_width() / 2;
        let frequency = |pair: usize| scaling.apply(theta.powf(-(pair as f64) / pairs as f64)) as f32;
        let frequencies: Vec<_> = (0..pairs).map(frequency).collect();
        let is_usable = frequencies.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0);
        ensure!(is_usable, "{} and `rope_theta` is {theta}, which give no usable frequencies", refusal());
        Ok(frequencies)
    }
}
