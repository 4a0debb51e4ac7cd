//! The frequencies of rotary positions, and the ways to stretch them over longer contexts.

use std::f64::consts::TAU;

use anyhow::{Context, Result, ensure};
use burn_ddp_launch::internal::say;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::from_map;

const ORIGINAL: &str = "original_max_position_embeddings";
/// The settings that `transformers` reads.
const KEYS: [&str; 14] = [
    "rope_type",
    "factor",
    ORIGINAL,
    "partial_rotary_factor",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
    "truncate",
    "short_factor",
    "long_factor",
];

#[derive(Debug, Clone, Default)]
pub(crate) struct Rope {
    /// The angle that each pair of a head's columns turns by, from one position to the next.
    pub(crate) frequencies: Vec<f32>,
    /// What the queries and the keys are each multiplied by.
    pub(crate) amplitude: f64,
    /// The most positions that the model was made for.
    pub(crate) positions: usize,
}

#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "snake_case", deny_unknown_fields)]
enum Scaling {
    Default {},
    Linear { factor: f64 },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_max_position_embeddings: f64 },
    Yarn(Yarn),
}

/// Peng et al. (2023).
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Yarn {
    factor: f64,
    original_max_position_embeddings: f64,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
}

impl Yarn {
    fn amplitude(&self) -> f64 {
        let gain = |weight: f64| 1.0 + 0.1 * weight * self.factor.max(1.0).ln();
        let weights = self.mscale.zip(self.mscale_all_dim).filter(|(own, all)| own * all != 0.0);
        self.attention_factor.unwrap_or(weights.map_or(gain(1.0), |(own, all)| gain(own) / gain(all)))
    }

    /// Pairs that turn often within the original context keep their frequency, and slow ones are scaled in full.
    fn kept_share(&self, pair: usize, pairs: usize, theta: f64) -> f64 {
        let pair_with =
            |turns: f64| pairs as f64 * (self.original_max_position_embeddings / (turns * TAU)).log(theta);
        let mut first = pair_with(self.beta_fast.unwrap_or(32.0));
        let mut last = pair_with(self.beta_slow.unwrap_or(1.0));
        if self.truncate.unwrap_or(true) {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let last = last.min(2.0 * pairs as f64 - 1.0);
        let width = if last == first { 0.001 } else { last - first };
        1.0 - ((pair as f64 - first) / width).clamp(0.0, 1.0)
    }
}

impl Rope {
    /// Reads a whole `config.json`. As in `transformers`, `rope_scaling` overrides `rope_parameters`.
    pub(crate) fn new(json: &Map<String, Value>, head_width: usize, mut positions: usize) -> Result<Self> {
        let given = |key: &str| {
            json.get(key).filter(|value| !value.is_null() && **value != Value::Object(Map::new()))
        };
        let key = if given("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" };
        let refusal = || format!("`{key}` is {}", given(key).unwrap_or(&Value::Null));
        let settings = given(key).map(|settings| settings.as_object().cloned().with_context(refusal));
        let mut settings = settings.transpose()?.unwrap_or_default();
        let theta = settings.remove("rope_theta").or(given("rope_theta").cloned());
        let theta =
            theta.map_or(Some(10_000.0), |theta| theta.as_f64()).context("`rope_theta` is not a number")?;
        settings.retain(|key, value| !(key == "partial_rotary_factor" && *value == 1.0));
        let older_name = settings.remove("type");
        let kind = settings.entry("rope_type").or_insert(older_name.unwrap_or("default".into()));
        if *kind == "llama3" || *kind == "yarn" {
            settings.extend(given(ORIGINAL).map(|original| (ORIGINAL.into(), original.clone())));
            settings.entry(ORIGINAL).or_insert(positions.into());
        }
        // Some configs have keys for other programs, which `transformers` warns of and ignores.
        for foreign in Vec::from_iter(settings.keys().filter(|own| !KEYS.contains(&own.as_str())).cloned()) {
            settings.remove(&foreign);
            say::warn_for_job(format!("{foreign:?} in `{key}` has no effect, as in `transformers`"));
        }
        let scaling =
            from_map(settings).with_context(|| format!("{}, which is not implemented", refusal()))?;

        let pairs = head_width / 2;
        let frequency = |pair: usize| {
            let plain = theta.powf(-(pair as f64) / pairs as f64);
            let (factor, kept) = match &scaling {
                Scaling::Default {} => (1.0, 1.0),
                Scaling::Linear { factor } => (*factor, 0.0),
                Scaling::Llama3 {
                    factor,
                    low_freq_factor: low,
                    high_freq_factor: high,
                    original_max_position_embeddings,
                } => {
                    let turns = original_max_position_embeddings * plain / TAU;
                    (*factor, ((turns - low) / (high - low)).clamp(0.0, 1.0))
                }
                Scaling::Yarn(yarn) => (yarn.factor, yarn.kept_share(pair, pairs, theta)),
            };
            (plain * (kept + (1.0 - kept) / factor)) as f32
        };
        let frequencies: Vec<_> = (0..pairs).map(frequency).collect();
        let is_usable = frequencies.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0);
        ensure!(is_usable, "{} and `rope_theta` is {theta}, which give no usable frequencies", refusal());
        let mut amplitude = 1.0;
        if let Scaling::Yarn(yarn) = &scaling {
            amplitude = yarn.amplitude();
            positions = positions.max((yarn.factor * yarn.original_max_position_embeddings) as usize);
        }
        Ok(Self { frequencies, amplitude, positions })
    }
}
