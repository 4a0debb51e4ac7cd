//! Reads `config.json`, and refuses the settings in it that `transformers` honours and this model would not.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::rope::Rope;
use crate::LlmError;
use crate::error::typed;
use crate::files::read_json;

/// A model's sizes and settings, under the names and with the defaults of `transformers`.
#[derive(Debug, Clone, Deserialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct LlamaConfig {
    model_type: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    pub attention_dropout: f64,
    sliding_window: Option<usize>,
    #[serde(default)]
    use_sliding_window: bool,
    /// In a Qwen without `layer_types`, the number of layers before the first that has the window.
    #[serde(default)]
    max_window_layers: usize,
    layer_types: Option<Vec<LayerType>>,
    /// The padding token, whose embedding row gets no gradient from lookups. A negative id counts from the end.
    pad_token_id: Option<i64>,
    eos_token_id: Option<Tokens>,
    #[serde(skip)]
    pub(crate) rope: Rope,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged)]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

/// Which linear layers have a bias.
pub(crate) struct Biases {
    pub(crate) query_key_value: bool,
    pub(crate) output: bool,
    pub(crate) feed_forward: bool,
}

impl Family {
    /// What `transformers` takes for a key that is absent. A null key stays unset.
    fn defaults(self) -> Value {
        let mut defaults = match self {
            Self::Llama => json!({"max_position_embeddings": 2048}),
            Self::Mistral => {
                json!({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096})
            }
            Self::Qwen2 | Self::Qwen3 => json!({
                "max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096,
                "max_window_layers": 28,
            }),
        };
        defaults["rms_norm_eps"] = 1e-6.into();
        if self == Self::Qwen3 {
            defaults["head_dim"] = 128.into();
        }
        defaults
    }

    /// As in `transformers`, keys that mean nothing to the model are ignored.
    fn check_others(self, json: &Map<String, Value>) -> Result<()> {
        for (key, value) in json.iter().filter(|(_, value)| !value.is_null()) {
            let only = match (key.as_str(), self) {
                ("hidden_act", _) => json!("silu"),
                ("partial_rotary_factor", _) => json!(1.0),
                ("is_causal", _) => json!(true),
                ("rope_interleaved" | "is_encoder_decoder", _) => json!(false),
                ("quantization_config" | "per_layer_config", _)
                | ("sliding_window", Self::Llama)
                | ("layer_types", Self::Llama | Self::Mistral) => {
                    bail!("`{key}` is {value}, and that setting is not implemented")
                }
                _ => continue,
            };
            let is_it = *value == only || value.is_number() && value.as_f64() == only.as_f64();
            ensure!(is_it, "`{key}` is {value}, and only {only} is implemented");
        }
        Ok(())
    }
}

pub(crate) fn from_map<T: DeserializeOwned>(mut map: Map<String, Value>) -> Result<T> {
    map.retain(|_, value| !value.is_null());
    Ok(serde_path_to_error::deserialize(Value::Object(map))?)
}

impl LlamaConfig {
    /// Parses the contents of a `config.json`.
    pub fn new(json: &Map<String, Value>) -> Result<Self, LlmError> {
        typed(LlmError::Model, || Self::parse(json))
    }

    /// Also gives the file's contents.
    pub(crate) fn read(file: &Path) -> Result<(Map<String, Value>, Self)> {
        let json = read_json(file)?;
        let config = Self::parse(&json).with_context(|| format!("{} cannot be used", file.display()))?;
        Ok((json, config))
    }

    fn parse(json: &Map<String, Value>) -> Result<Self> {
        let kind = json.get("model_type").unwrap_or(&Value::Null);
        let Ok(family) = Family::deserialize(kind) else {
            bail!("`model_type` is {kind}, and only llama, mistral, qwen2 and qwen3 are implemented");
        };
        family.check_others(json)?;
        let mut all = Map::deserialize(family.defaults())?;
        all.extend(json.clone());
        let mut config: Self = from_map(all)?;
        config.check_sizes()?;
        config.rope = Rope::new(json, config.head_width(), config.max_position_embeddings)?;
        Ok(config)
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
        let dropout = self.attention_dropout;
        ensure!(
            (0.0..1.0).contains(&dropout),
            "`attention_dropout` is {dropout}, but must be at least 0 and below 1"
        );
        let layers = self.num_hidden_layers;
        let types = self.layer_types.as_ref().map_or(layers, Vec::len);
        ensure!(types == layers, "`layer_types` has {types} entries, but there are {layers} layers");
        ensure!(
            (0..layers).all(|layer| self.window(layer) != Some(0)),
            "`sliding_window` is 0, but must be at least 1"
        );
        let is_known = |token: &u32| (*token as usize) < self.vocab_size;
        ensure!(self.end_tokens().iter().all(is_known), "`eos_token_id` is not below `vocab_size`");
        Ok(())
    }

    pub(crate) fn is_llama(&self) -> bool {
        self.model_type == Family::Llama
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

    /// The most tokens that the model was made for.
    pub fn longest_context(&self) -> usize {
        self.rope.positions
    }

    /// The sliding window of a layer's attention.
    pub(crate) fn window(&self, layer: usize) -> Option<usize> {
        let slides = match (self.model_type, &self.layer_types) {
            (Family::Llama, _) => false,
            (Family::Mistral, _) => true,
            (_, Some(types)) => self.use_sliding_window && types[layer] == LayerType::SlidingAttention,
            (_, None) => self.use_sliding_window && layer >= self.max_window_layers,
        };
        self.sliding_window.filter(|_| slides)
    }

    pub(crate) fn biases(&self) -> Biases {
        let attention = self.attention_bias && matches!(self.model_type, Family::Llama | Family::Qwen3);
        Biases {
            query_key_value: attention || self.model_type == Family::Qwen2,
            output: attention,
            feed_forward: self.mlp_bias && self.model_type == Family::Llama,
        }
    }

    /// Whether each head's queries and keys pass through an RMS norm.
    pub(crate) fn norms_heads(&self) -> bool {
        self.model_type == Family::Qwen3
    }
}
