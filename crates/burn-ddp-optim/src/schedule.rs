//! The learning-rate rules of Goyal et al. (2017): scale with the global batch, and warm up to it.

use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn_ddp_config::{json_config, setters};
use burn_ddp_config::{require, require_not_negative, require_positive};
use serde::{Deserialize, Serialize};

use crate::OptimError;

/// How an epoch is cut into steps. A loader's `plan()` gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchPlan {
    /// Samples in a step, over all ranks and micro-batches.
    pub global_batch: usize,
    /// Optimizer updates in an epoch.
    pub steps_per_epoch: usize,
}

impl BatchPlan {
    /// A plan for data that comes from elsewhere.
    pub fn new(global_batch: usize, steps_per_epoch: usize) -> Self {
        Self { global_batch, steps_per_epoch }
    }
}

/// How the rate follows the global batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScalingRule {
    /// In proportion to it: the rule for SGD.
    #[default]
    Linear,
    /// With its square root: the rule for Adam and its relatives.
    SquareRoot,
}

/// What happens to the scaled rate over the run. Epochs count from the start, warmup included.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Decay {
    /// It stays.
    #[default]
    Constant,
    /// It is multiplied by `factor` at each of `epochs`.
    Step {
        /// When it drops.
        epochs: Vec<f64>,
        /// What each drop multiplies it by.
        factor: f64,
    },
    /// It follows half a cosine from the end of warmup to zero.
    Cosine {
        /// When it reaches zero.
        epochs: f64,
    },
}

/// A schedule for a recipe that was tuned at another batch size.
///
/// ```
/// use burn::lr_scheduler::LrScheduler;
/// use burn_ddp_optim::{BatchPlan, LrScalingConfig};
///
/// let mut lr = LrScalingConfig::new(0.1, 128).with_warmup_epochs(1.0).init(BatchPlan::new(1024, 49))?;
/// assert_eq!(lr.step(), 0.1);
/// assert_eq!(lr.rate_at(49), 0.8);
/// # Ok::<(), burn_ddp_optim::OptimError>(())
/// ```
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LrScalingConfig {
    base_lr: f64,
    reference_batch: usize,
    #[serde(default)]
    rule: ScalingRule,
    #[serde(default)]
    warmup_epochs: f64,
    #[serde(default)]
    decay: Decay,
}
json_config!(LrScalingConfig);

impl LrScalingConfig {
    /// For a recipe that uses `base_lr` at a global batch of `reference_batch`.
    pub fn new(base_lr: f64, reference_batch: usize) -> Self {
        Self {
            base_lr,
            reference_batch,
            rule: ScalingRule::Linear,
            warmup_epochs: 0.0,
            decay: Decay::Constant,
        }
    }

    setters! {
        /// How the rate follows the batch. Default: linearly.
        with_rule(rule: ScalingRule);
        /// How long the rate takes to rise from the base rate to the scaled one. Default: 0.
        /// A scaled rate below the base rate needs no warmup, and gets none.
        with_warmup_epochs(warmup_epochs: f64);
        /// What follows warmup. Default: a constant rate.
        with_decay(decay: Decay);
    }

    /// Builds the schedule.
    pub fn init(&self, plan: BatchPlan) -> Result<LrScaling, OptimError> {
        self.validate()
            .and(require_positive("global_batch", plan.global_batch as f64))
            .and(require_positive("steps_per_epoch", plan.steps_per_epoch as f64))
            .map_err(OptimError::Config)?;
        Ok(LrScaling { config: self.clone(), plan, step: 0 })
    }

    fn validate(&self) -> Result<(), String> {
        require_positive("base_lr", self.base_lr)?;
        require_positive("reference_batch", self.reference_batch as f64)?;
        require_not_negative("warmup_epochs", self.warmup_epochs)?;
        match &self.decay {
            Decay::Constant => Ok(()),
            Decay::Step { epochs, factor } => {
                require_positive("decay.step.factor", *factor)?;
                epochs.iter().try_for_each(|epoch| require_not_negative("decay.step.epochs", *epoch))
            }
            Decay::Cosine { epochs } => {
                let valid = epochs.is_finite() && *epochs > self.warmup_epochs;
                require(valid, "decay.cosine.epochs", epochs, "above `warmup_epochs`")
            }
        }
    }
}

/// A Burn `LrScheduler` that ticks once a step, at any world size.
#[derive(Debug, Clone)]
pub struct LrScaling {
    config: LrScalingConfig,
    plan: BatchPlan,
    step: u64,
}

impl LrScaling {
    /// The rate of the step with this index, from 0.
    pub fn rate_at(&self, step: u64) -> f64 {
        let LrScalingConfig { base_lr, reference_batch, rule, warmup_epochs, decay } = &self.config;
        let ratio = self.plan.global_batch as f64 / *reference_batch as f64;
        let scaled = base_lr * if *rule == ScalingRule::Linear { ratio } else { ratio.sqrt() };
        let epoch = step as f64 / self.plan.steps_per_epoch as f64;
        let warmed = match epoch < *warmup_epochs {
            true => scaled.min(base_lr + (scaled - base_lr) * epoch / warmup_epochs),
            false => scaled,
        };
        warmed
            * match decay {
                Decay::Constant => 1.0,
                Decay::Step { epochs, factor } => {
                    factor.powi(epochs.iter().filter(|at| epoch >= **at).count() as i32)
                }
                Decay::Cosine { epochs } => {
                    let progress = ((epoch - warmup_epochs) / (epochs - warmup_epochs)).clamp(0.0, 1.0);
                    0.5 * (1.0 + (progress * std::f64::consts::PI).cos())
                }
            }
    }
}

impl LrScheduler for LrScaling {
    fn step(&mut self) -> f64 {
        self.step += 1;
        self.rate_at(self.step - 1)
    }

    fn to_record(&self) -> LrSchedulerRecord {
        let record = LrSchedulerRecord::new().with_scalar("step", self.step);
        record.with_scalar("steps_per_epoch", self.plan.steps_per_epoch as u64)
    }

    /// A record from another global batch resumes at the same epoch, not at the same step.
    fn load_record(&mut self, record: LrSchedulerRecord) {
        let own = self.plan.steps_per_epoch as u64;
        let theirs = record.scalar::<u64>("steps_per_epoch").unwrap_or(own).max(1);
        if let Some(step) = record.scalar::<u64>("step") {
            self.step = (step.saturating_mul(own) + theirs / 2) / theirs;
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::config::Config;
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    fn schedule(config: LrScalingConfig, batch: usize, steps: usize) -> LrScaling {
        config.init(BatchPlan::new(batch, steps)).unwrap()
    }

    #[test]
    fn warmup_rises_by_equal_amounts_from_the_base_rate_to_the_scaled_one() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..200 {
            let (times, steps, epochs) =
                (rng.random_range(1..64), rng.random_range(1..30), rng.random_range(1..6));
            let config = LrScalingConfig::new(0.1, 128).with_warmup_epochs(epochs as f64);
            let mut lr = schedule(config, 128 * times, steps);
            for step in 0..steps * epochs + 3 {
                let share = (step as f64 / (steps * epochs) as f64).min(1.0);
                assert!((lr.step() - 0.1 * (1.0 + (times - 1) as f64 * share)).abs() < 1e-12);
            }
        }
    }

    #[test]
    fn rules_and_decays_give_the_published_rates() {
        let base = || LrScalingConfig::new(1.0, 8);
        assert_eq!(schedule(base().with_rule(ScalingRule::SquareRoot), 32, 1).step(), 2.0);
        assert_eq!(schedule(base().with_warmup_epochs(5.0), 4, 1).step(), 0.5);
        let step = schedule(base().with_decay(Decay::Step { epochs: vec![2.0, 3.0], factor: 0.5 }), 16, 10);
        assert_eq!([19, 20, 30].map(|at| step.rate_at(at)), [2.0, 1.0, 0.5]);
        let cosine =
            schedule(base().with_warmup_epochs(1.0).with_decay(Decay::Cosine { epochs: 3.0 }), 16, 10);
        assert_eq!([10, 20, 30, 99].map(|at| cosine.rate_at(at)), [2.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn a_record_resumes_at_the_same_epoch_under_another_batch() {
        let config = LrScalingConfig::new(0.1, 8);
        let mut first = schedule(config.clone(), 8, 100);
        first.step = 250;
        for (steps, expected) in [(100, 250), (50, 125)] {
            let mut second = schedule(config.clone(), 800 / steps, steps);
            second.load_record(first.to_record());
            assert_eq!(second.step, expected);
        }
    }

    #[test]
    fn bad_json_names_its_key() {
        for (extra, key) in [
            (r#""warmpu": 1"#, "warmpu"),
            (r#""warmup_epochs": -1"#, "warmup_epochs"),
            (r#""rule": "cubic""#, "rule"),
            (r#""decay": {"cosine": {"epochs": 0}}"#, "decay.cosine.epochs"),
        ] {
            let json = format!(r#"{{"base_lr": 0.1, "reference_batch": 8, {extra}}}"#);
            let error = LrScalingConfig::load_binary(json.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(key), "{error}");
        }
    }
}
