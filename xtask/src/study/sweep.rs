//! Counts the steps to a fixed loss at each batch's best learning rate, and fits the critical batch size as McCandlish
//! et al. (2018) do.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::subject::{Line, Setting, Subject};

/// The loss is a mean over this share of a whole run's samples, and over at least so many steps.
const WINDOW_SHARE: usize = 50;
const LEAST_WINDOW: usize = 8;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Arrival {
    pub steps: usize,
    /// The meter's median reading on the way, in the batch's unit.
    pub noise_scale: f64,
}

pub struct Sweep {
    /// For each batch, the learning rate that needed the fewest steps.
    pub best: Vec<(Setting, Arrival)>,
    /// `steps = fewest_steps × (1 + critical_batch / batch)`.
    pub fewest_steps: f64,
    pub critical_batch: f64,
}

pub fn run(subject: &Subject) -> Result<Sweep> {
    let mut best = Vec::new();
    let mut lr = subject.model.first_lr();
    for batch in subject.model.batches() {
        let (setting, arrival) = tune(subject, Setting { batch: *batch, lr })?;
        lr = setting.lr;
        best.push((setting, arrival));
    }
    let points =
        Vec::from_iter(best.iter().map(|(setting, arrival)| [setting.batch as f64, arrival.steps as f64]));
    let [fewest_steps, critical_batch] = fit(&points);
    Ok(Sweep { best, fewest_steps, critical_batch })
}

/// Doubles the learning rate for as long as that helps, or else halves it.
fn tune(subject: &Subject, first: Setting) -> Result<(Setting, Arrival)> {
    let missed = || format!("a batch of {} has not reached a loss of {}", first.batch, subject.model.goal());
    let most_steps = 3 * subject.model.samples() / first.batch;
    let mut best = (first, arrive(subject, first, most_steps)?.with_context(missed)?);
    for factor in [2.0, 0.5] {
        loop {
            let next = Setting { lr: factor * best.0.lr, ..first };
            match arrive(subject, next, best.1.steps)? {
                Some(arrival) if arrival.steps < best.1.steps => best = (next, arrival),
                _ => break,
            }
        }
        if best.0.lr != first.lr {
            break;
        }
    }
    Ok(best)
}

/// `None` if it takes more than `most_steps`.
fn arrive(subject: &Subject, setting: Setting, most_steps: usize) -> Result<Option<Arrival>> {
    let window = (subject.model.samples() / WINDOW_SHARE / setting.batch).max(LEAST_WINDOW);
    let crossing = |lines: &[Line]| {
        let is_below = |part: &[Line]| {
            part.iter().map(|line| line.loss).sum::<f64>() < subject.model.goal() * window as f64
        };
        lines.windows(window).position(is_below).map(|start| start + window / 2)
    };
    subject.kept(&format!("sweep-{}-lr-{}", setting.batch, setting.lr), || {
        let lines = subject
            .train_until(setting, |lines| lines.len() > most_steps + window || crossing(lines).is_some())?;
        Ok(crossing(&lines).filter(|steps| *steps <= most_steps).map(|steps| {
            let lines = &lines[..steps];
            let each = median(lines.iter().map(|line| line.samples)) / setting.batch as f64;
            // No reading means that noise has drowned the gradient.
            Arrival {
                steps,
                noise_scale: median(lines.iter().map(|line| line.noise_scale.unwrap_or(f64::MAX))) / each,
            }
        }))
    })
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The fewest steps and the critical batch, by least squares on the logarithms of the `points`' steps.
fn fit(points: &[[f64; 2]]) -> [f64; 2] {
    let candidate = |critical: f64| {
        let logs =
            Vec::from_iter(points.iter().map(|[batch, steps]| (steps / (1.0 + critical / batch)).ln()));
        let mean = logs.iter().sum::<f64>() / logs.len() as f64;
        (logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>(), [mean.exp(), critical])
    };
    let candidates = (0..2000).map(|power| candidate(2f64.powf(f64::from(power) / 100.0)));
    candidates.min_by(|one, other| one.0.total_cmp(&other.0)).expect("there are candidates").1
}

impl Sweep {
    /// The median over the batches.
    pub fn noise_scale(&self) -> f64 {
        median(self.best.iter().map(|(_, arrival)| arrival.noise_scale))
    }

    pub fn table(&self) -> String {
        let mut table = String::from(
            "| Batch | Best learning rate | Steps | Samples | Noise scale |\n|---|---|---|---|---|\n",
        );
        for (Setting { batch, lr }, Arrival { steps, noise_scale }) in &self.best {
            table += &format!("| {batch} | {lr} | {steps} | {} | {noise_scale:.0} |\n", steps * batch);
        }
        let Self { fewest_steps, critical_batch, .. } = self;
        let noise_scale = self.noise_scale();
        table
            + &format!(
                "\nThe fit: {fewest_steps:.0} steps at the least, and a critical batch of {critical_batch:.0}. The meter: {noise_scale:.0}.\n"
            )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fit_finds_the_curve_that_made_its_points() {
        let points = [8.0, 32.0, 128.0, 512.0].map(|batch| [batch, 70.0 * (1.0 + 300.0 / batch)]);
        let [steps, critical] = fit(&points);
        assert!((steps - 70.0).abs() < 1.0 && (critical - 300.0).abs() < 3.0, "{steps} and {critical}");
    }
}
