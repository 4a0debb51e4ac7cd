//! What is known of a step once all ranks' parts are in. It is also a line of `metrics.jsonl`.
//!
//! Times are here and not in `StepReport`, because programs compare reports, and times never repeat.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;

use crate::step::Entry;

/// The names of the fields of [`StepMetrics`]. The first three also appear with a number, such as `loss_2`, for
/// further replicas.
pub(super) const OWN_NAMES: [&str; 15] = [
    "loss",
    "lr",
    "grad_norm",
    "step",
    "epoch",
    "samples",
    "samples_per_second",
    "data_seconds",
    "compute_seconds",
    "waiting_seconds",
    "slow_rank",
    "local_norm_sq",
    "global_norm_sq",
    "noise_scale",
    "time",
];
const LONGEST_NAME: usize = 200;

/// One step of a [`Run`](super::Run), over all ranks. Where the replica stepped several times before
/// [`end_step`](super::Run::end_step), samples and seconds are sums, the loss is a mean, and the rest is the last.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepMetrics {
    /// The number of steps so far, this one included.
    pub step: u64,
    /// The epoch, from 1, if a loader is among the run's extras.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<u64>,
    /// The mean loss, unless no rank had one.
    pub loss: Option<f64>,
    /// The base rate.
    pub lr: Option<f64>,
    /// The samples, if the losses came with counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<usize>,
    /// The samples divided by the sum of the three times below, which leave out evaluations and saves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples_per_second: Option<f64>,
    /// The averaged gradient's norm before clipping, unless the step was skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grad_norm: Option<f64>,
    /// How long the mean rank waited for its batches.
    pub data_seconds: f64,
    /// How long the mean rank did anything but wait.
    pub compute_seconds: f64,
    /// How long it waited for other ranks, and for tensors to travel.
    pub waiting_seconds: f64,
    /// A rank that was behind the others by a tenth of the step or more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slow_rank: Option<usize>,
    /// As in [`NoiseScale`](crate::NoiseScale), if the meter is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_norm_sq: Option<f64>,
    /// The squared norm of the averaged gradient, if the meter is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub global_norm_sq: Option<f64>,
    /// The estimated noise scale, if the meter is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noise_scale: Option<f64>,
    /// When it ended on this rank, in seconds since 1970.
    pub time: f64,
    /// The program's own metrics and scores, and a second replica's `loss_2`, `lr_2` and `grad_norm_2`.
    #[serde(flatten)]
    pub scalars: BTreeMap<String, f64>,
}

impl StepMetrics {
    /// `entries` are one replica's. `None` if there are none.
    pub(super) fn of(entries: &[Entry]) -> Option<Self> {
        let Entry { report, lr, pace, .. } = entries.last()?;
        let times = entries.iter().map(|entry| entry.pace.mean()).reduce(std::ops::Add::add)?;
        let losses: Vec<_> = entries.iter().filter_map(|entry| entry.report.loss).collect();
        let samples: Option<usize> = entries.iter().map(|entry| entry.report.samples).sum();
        Some(Self {
            step: report.step,
            epoch: None,
            loss: (!losses.is_empty()).then(|| losses.iter().sum::<f64>() / losses.len() as f64),
            lr: *lr,
            samples,
            samples_per_second: samples.map(|samples| samples as f64 / times.total()),
            grad_norm: report.grad_norm,
            data_seconds: times.data,
            compute_seconds: times.compute,
            waiting_seconds: times.waiting,
            slow_rank: pace.straggler().map(|straggler| straggler.rank),
            local_norm_sq: report.noise.map(|noise| noise.local_norm_sq),
            global_norm_sq: report.noise.map(|noise| noise.global_norm_sq),
            noise_scale: report.noise.and_then(|noise| noise.noise_scale),
            time: 0.0,
            scalars: BTreeMap::new(),
        })
    }

    /// Adds what the replica at `position` did meanwhile.
    pub(super) fn add_replica(&mut self, position: usize, other: &Self) {
        for (name, value) in OWN_NAMES.iter().zip([other.loss, other.lr, other.grad_norm]) {
            self.scalars.extend(value.map(|value| (format!("{name}_{}", position + 1), value)));
        }
    }
}

pub(super) fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1e3
}

/// Whether the program may give a metric this name, in a run of so many `replicas`.
pub(super) fn check_name(name: &str, replicas: usize) -> Result<(), String> {
    if name.len() > LONGEST_NAME {
        return Err(format!("a metric's name has {} bytes, and the limit is {LONGEST_NAME}", name.len()));
    }
    if name.trim().is_empty() || name.contains(char::is_control) {
        return Err(format!("{name:?} cannot name a metric: it is blank, or has a control character"));
    }
    let is_a_replicas = name.rsplit_once('_').is_some_and(|(stem, number)| {
        OWN_NAMES[..3].contains(&stem) && number.parse().is_ok_and(|number| (2..=replicas).contains(&number))
    });
    if OWN_NAMES.contains(&name) || is_a_replicas {
        return Err(format!("the run records `{name}` itself: give your metric another name"));
    }
    Ok(())
}
