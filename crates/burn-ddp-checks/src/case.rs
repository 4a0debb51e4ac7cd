//! A case's file. `README.md` describes the format.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Case {
    pub world_size: usize,
    pub model: Architecture,
    pub optimizer: OptimizerSpec,
    pub max_grad_norm: Option<f64>,
    pub frozen: Vec<String>,
    pub weighting: Weighting,
    pub initial: Parameters,
    pub steps: Vec<Step>,
    pub expected: Expected,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    Mlp,
    Convnet,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
pub enum OptimizerSpec {
    Sgd { momentum: f64, weight_decay: f64 },
    AdamW { betas: [f64; 2], eps: f64, weight_decay: f64 },
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Weighting {
    Ranks,
    Samples,
}

/// By PyTorch's names, in PyTorch's layouts.
pub type Parameters = BTreeMap<String, Values>;

#[derive(Deserialize)]
pub struct Values {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

#[derive(Deserialize)]
pub struct Step {
    pub lr: f64,
    pub ranks: Vec<Vec<Batch>>,
}

#[derive(Deserialize)]
pub struct Batch {
    pub x: Vec<f32>,
    pub y: Vec<i64>,
    pub head: usize,
    pub repeats: usize,
}

#[derive(Deserialize)]
pub struct Expected {
    pub grad_norms: Vec<f64>,
    pub parameters: Parameters,
}

impl Case {
    pub fn read(file: &Path) -> Result<Self> {
        let read = || {
            let case: Self = serde_json::from_slice(&std::fs::read(file)?)?;
            ensure!(
                case.expected.grad_norms.len() == case.steps.len(),
                "it needs one gradient norm for each step"
            );
            let inputs = if case.model == Architecture::Mlp { 7 } else { 32 };
            for (number, step) in case.steps.iter().enumerate() {
                ensure!(
                    step.ranks.len() == case.world_size,
                    "step {number} does not have {} ranks",
                    case.world_size
                );
                for batch in step.ranks.iter().flatten() {
                    let fits = batch.x.len() == batch.y.len() * inputs
                        && batch.y.iter().all(|label| (0..5).contains(label));
                    ensure!(fits && batch.head < 3, "a micro-batch of step {number} does not fit the model");
                }
            }
            Ok(case)
        };
        read().with_context(|| format!("{} is not a parity case", file.display()))
    }
}
