//! What a finished run has in its folder, as far as faults must not change that.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::cargo;

const SCORE: &str = "test_accuracy";
/// Those of a step's metrics that are not times, and do not depend on how ranks share the work.
const COMPARED: [&str; 5] = ["step", "epoch", "loss", "lr", SCORE];

pub(super) struct Results {
    summary: Value,
    metrics: Vec<Value>,
    /// The best model's score and step.
    best: Option<Value>,
}

impl Results {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let metrics = fs::read_to_string(folder.join("metrics.jsonl"))?;
        let best = folder.join("best.json");
        Ok(Self {
            summary: cargo::read_json(&folder.join("summary.json"))?,
            metrics: metrics.lines().map(serde_json::from_str).collect::<Result<_, _>>()?,
            best: best.exists().then(|| cargo::read_json(&best)).transpose()?,
        })
    }

    /// Whether an evaluation follows `step`.
    pub(super) fn has_score(&self, step: u64) -> bool {
        self.metrics.iter().any(|line| line["step"] == step && line[SCORE].is_number())
    }

    pub(super) fn check_against(&self, calm: &Self) -> Result<()> {
        for (ours, calm) in self.metrics.iter().zip(&calm.metrics) {
            let is_equal = COMPARED.iter().all(|name| ours[name] == calm[name]);
            ensure!(is_equal, "the metrics have {ours} where an undisturbed run's have {calm}");
        }
        ensure!(self.metrics.len() == calm.metrics.len(), "the metrics have another number of lines");
        let [ours, theirs] = [self, calm].map(|results| &results.summary["weights_sha256"][0]);
        ensure!(ours.is_string() && ours == theirs, "the weights differ from an undisturbed run's");
        ensure!(
            self.summary[SCORE] == calm.summary[SCORE],
            "the last score differs from an undisturbed run's"
        );
        ensure!(self.best == calm.best, "the best model is {:?}, and not {:?}", self.best, calm.best);
        Ok(())
    }
}
