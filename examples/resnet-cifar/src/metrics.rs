//! `metrics.jsonl`, which has a line for each step.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Line {
    pub step: u64,
    /// From 1.
    pub epoch: u64,
    pub loss: f64,
    pub lr: f64,
    pub samples_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_norm_sq: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub global_norm_sq: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noise_scale: Option<f64>,
}

/// Drops the steps after `done`, which the run will repeat, and a last line that a kill cut short.
pub fn reopen(path: &Path, done: u64) -> io::Result<(File, Vec<Line>)> {
    #[derive(Deserialize)]
    struct Step {
        step: u64,
    }
    let earlier = if done > 0 && path.exists() { fs::read_to_string(path)? } else { String::new() };
    let is_kept = |text: &&str| match serde_json::from_str::<Step>(text) {
        Ok(line) => line.step <= done,
        Err(_) => text.ends_with('\n') && !text.trim().is_empty(),
    };
    let kept = earlier.trim_start_matches('\u{feff}').split_inclusive('\n').filter(is_kept);
    let kept: String = kept.flat_map(|text| [text.trim_end(), "\n"]).collect();
    let draft = path.with_added_extension("draft");
    fs::write(&draft, &kept).and_then(|()| fs::rename(draft, path))?;
    Ok((File::options().append(true).open(path)?, kept.lines().flat_map(serde_json::from_str).collect()))
}
