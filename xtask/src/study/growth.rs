//! Holds a batch that grows against the largest fixed batch that costs no accuracy, on as many samples.

use anyhow::Result;

use super::subject::{Model, Outcome, Setting, Subject};
use super::sweep::Sweep;

const GROWTH: usize = 4;
const SEEDS: u64 = 3;

/// How much worse `score` is than `best`, where 1 is the most that counts as equal: half a point, or 1% of the loss.
fn cost(model: Model, score: f64, best: f64) -> f64 {
    if model == Model::ResNet { (best - score) / 0.5 } else { (score / best - 1.0) / 0.01 }
}

/// The tables of its runs.
pub fn run(subject: &Subject, sweep: &Sweep) -> Result<String> {
    let model = subject.model;
    let mut report = String::from("| Fixed batch | Best learning rate | Score, seed 0 |\n|---|---|---|\n");
    let mut best: Option<f64> = None;
    let mut largest = sweep.best[0].0;
    for (setting, _) in &sweep.best {
        let (setting, score) = tune(subject, *setting)?;
        report += &format!("| {} | {} | {score:.3} |\n", setting.batch, setting.lr);
        let best = best.insert(best.filter(|best| cost(model, score, *best) > 0.0).unwrap_or(score));
        if cost(model, score, *best) > 1.0 {
            break;
        }
        largest = setting;
    }
    report += "\n| Batch | Steps | Score of each seed | Mean |\n|---|---|---|---|\n";
    for most in [None, Some(GROWTH * largest.batch)] {
        let outcomes =
            (0..SEEDS).map(|seed| subject.train(largest, most, seed)).collect::<Result<Vec<Outcome>>>()?;
        let scores =
            Vec::from_iter(outcomes.iter().map(|outcome| format!("{:.3}", outcome.score))).join(", ");
        let mean = outcomes.iter().map(|outcome| outcome.score).sum::<f64>() / SEEDS as f64;
        let growth = most.map_or(String::new(), |most| format!(", growing to {most}"));
        report += &format!("| {}{growth} | {} | {scores} | {mean:.3} |\n", largest.batch, outcomes[0].steps);
    }
    Ok(report + "\n")
}

/// A run that decays its learning rate can start higher than the sweep's. So that is doubled for as long as it helps.
fn tune(subject: &Subject, setting: Setting) -> Result<(Setting, f64)> {
    let mut best = (setting, subject.train(setting, None, 0)?.score);
    loop {
        let next = Setting { lr: 2.0 * best.0.lr, ..setting };
        let score = subject.train(next, None, 0)?.score;
        if cost(subject.model, score, best.1) >= 0.0 {
            return Ok(best);
        }
        best = (next, score);
    }
}
