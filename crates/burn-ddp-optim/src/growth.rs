//! A global batch that grows during a run (Smith et al., 2018).
//!
//! It is always a whole multiple of the loader's own global batch, so its micro-batches never change. A *base step* is a
//! step of that first size, and a step of a larger batch stands for several of them.

use burn_ddp_common::require_not_negative;
use serde::{Deserialize, Serialize};

use crate::BatchPlan;

/// When the global batch grows, for a loader's `grow_batch`. Sizes are in samples.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BatchGrowth {
    /// Where the schedule would divide the learning rate by a whole number, the batch is multiplied by it, up to this size.
    UpTo(usize),
    /// Each size holds from its step on, counted from 0.
    ByStep(Vec<(u64, usize)>),
    /// Each size holds from its epoch on, counted from 0.
    ByEpoch(Vec<(f64, usize)>),
}

/// The same, in multiples of the first size.
#[derive(Debug, Clone)]
pub(crate) enum Multiples {
    UpTo(usize),
    /// Each holds from its base step on.
    From(Vec<(u64, usize)>),
}

impl Multiples {
    pub(crate) fn new(growth: &BatchGrowth, plan: BatchPlan) -> Result<Self, String> {
        let first = plan.global_batch;
        let multiple = |size: usize| {
            (size > 0 && size.is_multiple_of(first)).then_some(size / first).ok_or_else(|| {
                format!("a batch cannot grow to {size}: that must be a multiple of the global batch, {first}")
            })
        };
        let mut stages = Vec::new();
        match growth {
            BatchGrowth::UpTo(most) => {
                if most / first < 2 {
                    return Err(format!(
                        "a batch cannot grow up to {most}: that must be at least twice the global batch, {first}"
                    ));
                }
                return Ok(Self::UpTo(most / first));
            }
            BatchGrowth::ByStep(sizes) => {
                let (mut step, mut stage) = (0, (0, 1));
                for (start, size) in sizes {
                    let steps = start
                        .checked_sub(step)
                        .ok_or("the batch's sizes must be in the order of their steps")?;
                    (step, stage) = (*start, (after_steps(stage, steps, plan), multiple(*size)?));
                    stages.push(stage);
                }
            }
            BatchGrowth::ByEpoch(sizes) => {
                if plan == BatchPlan::without_epochs(first) {
                    return Err("the data's length is unknown, so give the batch's sizes by step".into());
                }
                for (epoch, size) in sizes {
                    require_not_negative("a batch's epoch", *epoch)?;
                    stages.push(((epoch * plan.steps_per_epoch as f64).round() as u64, multiple(*size)?));
                }
                if !sizes.is_sorted_by_key(|(epoch, _)| *epoch) {
                    return Err("the batch's sizes must be in the order of their epochs".into());
                }
            }
        }
        Ok(Self::From(stages))
    }

    pub(crate) fn largest(&self) -> usize {
        match self {
            Self::UpTo(most) => *most,
            Self::From(stages) => stages.iter().map(|(_, multiple)| *multiple).fold(1, usize::max),
        }
    }

    /// `share` is what the decay has left of the learning rate. A step ends with its epoch.
    pub(crate) fn at(&self, base_step: u64, share: f64, plan: BatchPlan) -> usize {
        // A share of 0.1 × 0.1 is to give 100.
        const ROUNDING: f64 = 1.0 + 1e-9;
        let multiple = match self {
            Self::UpTo(most) => ((ROUNDING / share) as usize).clamp(1, *most),
            Self::From(stages) => {
                stages.iter().rfind(|(start, _)| *start <= base_step).map_or(1, |stage| stage.1)
            }
        };
        multiple.min(left_of_epoch(base_step, plan) as usize)
    }
}

fn left_of_epoch(base_step: u64, plan: BatchPlan) -> u64 {
    plan.steps_per_epoch as u64 - base_step % plan.steps_per_epoch as u64
}

/// The base step that follows so many `steps` of one multiple.
fn after_steps((base_step, multiple): (u64, usize), steps: u64, plan: BatchPlan) -> u64 {
    let [multiple, epoch] = [multiple, plan.steps_per_epoch].map(|count| count as u64);
    let left = left_of_epoch(base_step, plan);
    let Some(later) = steps.checked_sub(left.div_ceil(multiple)) else {
        return base_step.saturating_add(steps * multiple);
    };
    let each = epoch.div_ceil(multiple);
    [left, (later / each).saturating_mul(epoch), later % each * multiple]
        .into_iter()
        .fold(base_step, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use burn::lr_scheduler::LrScheduler;
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;
    use crate::{Decay, LrScalingConfig, ScalingRule};

    #[test]
    fn sgd_keeps_its_learning_rate_while_the_batch_can_grow_and_adam_takes_its_root() {
        let config =
            LrScalingConfig::new(1.0, 8).with_decay(Decay::Step { epochs: vec![1.0, 2.0], factor: 0.25 });
        for (rule, rates) in [
            (ScalingRule::Linear, [1.0, 1.0, 0.5]),
            (ScalingRule::SquareRoot, [1.0, 0.5, 8f64.sqrt() / 16.0]),
        ] {
            let config = config.clone().with_rule(rule);
            let mut schedule = config.init_growing(BatchPlan::new(8, 8), &BatchGrowth::UpTo(70)).unwrap();
            assert_eq!(Vec::from_iter(schedule.multiples(0).take(11)), [1, 1, 1, 1, 1, 1, 1, 1, 4, 4, 8]);
            let all = Vec::from_iter((0..11).map(|_| schedule.step()));
            assert_eq!([all[7], all[9], all[10]], rates);
        }
    }

    #[test]
    fn a_size_by_step_starts_at_that_step_wherever_epochs_end() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..500 {
            let epoch = [rng.random_range(1..12), usize::MAX][rng.random_range(0..2)];
            let mut sizes =
                Vec::from_iter((0..3).map(|_| (rng.random_range(0..30), 8 * rng.random_range(1..6))));
            sizes.sort();
            let growth = BatchGrowth::ByStep(sizes.clone());
            let schedule =
                LrScalingConfig::new(1.0, 8).init_growing(BatchPlan::new(8, epoch), &growth).unwrap();
            let mut done = 0;
            for (step, multiple) in (0..40).zip(schedule.multiples(0)) {
                let size = sizes.iter().rfind(|(start, _)| *start <= step).map_or(8, |(_, size)| *size);
                assert_eq!(multiple, (size / 8).min(epoch - done % epoch), "{sizes:?} at {step}");
                done += multiple;
            }
        }
    }

    #[test]
    fn impossible_growth_is_refused_with_its_cause() {
        for (growth, epoch, cause) in [
            (BatchGrowth::UpTo(15), 9, "at least twice"),
            (BatchGrowth::UpTo(16), 9, "never falls"),
            (BatchGrowth::ByStep(vec![(3, 20)]), 9, "a multiple of"),
            (BatchGrowth::ByStep(vec![(3, 16), (2, 32)]), 9, "order"),
            (BatchGrowth::ByEpoch(vec![(3.0, 16), (2.0, 32)]), 9, "order"),
            (BatchGrowth::ByEpoch(vec![(f64::NAN, 16)]), 9, "epoch"),
            (BatchGrowth::ByEpoch(vec![(1.0, 16)]), usize::MAX, "by step"),
        ] {
            let error =
                LrScalingConfig::new(1.0, 8).init_growing(BatchPlan::new(8, epoch), &growth).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
