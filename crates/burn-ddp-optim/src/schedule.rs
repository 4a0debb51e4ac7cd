//! The learning-rate rules of Goyal et al. (2017): scale with the global batch, and warm up to it.

use std::sync::{Arc, Mutex, PoisonError};

use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn_ddp_common::{json_config, setters};
use burn_ddp_common::{require, require_not_negative, require_positive};
use serde::{Deserialize, Serialize};

use crate::decay::Moment;
use crate::growth::Multiples;
use crate::{BatchGrowth, Decay, OptimError};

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

    /// A plan for data of unknown length, whose schedule must count in steps.
    pub fn without_epochs(global_batch: usize) -> Self {
        Self::new(global_batch, usize::MAX)
    }

    fn moment(self, step: u64) -> Moment {
        Moment { steps: step as f64, epochs: step as f64 / self.steps_per_epoch as f64 }
    }
}

/// How the learning rate follows the global batch.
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
    #[serde(default, skip_serializing_if = "is_default")]
    warmup_steps: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    warmup_from_zero: bool,
    #[serde(default)]
    decay: Decay,
    #[serde(default, skip_serializing_if = "is_default")]
    final_share: f64,
}
json_config!(LrScalingConfig);

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl LrScalingConfig {
    /// For a recipe that uses `base_lr` at a global batch of `reference_batch`.
    pub fn new(base_lr: f64, reference_batch: usize) -> Self {
        Self {
            base_lr,
            reference_batch,
            rule: ScalingRule::Linear,
            warmup_epochs: 0.0,
            warmup_steps: 0,
            warmup_from_zero: false,
            decay: Decay::Constant,
            final_share: 0.0,
        }
    }

    setters! {
        /// How the learning rate follows the batch. Default: linearly.
        with_rule(rule: ScalingRule);
        /// How long the learning rate takes to rise to the scaled one. Default: 0.
        with_warmup_epochs(warmup_epochs: f64);
        /// The same in steps. Set one of the two.
        with_warmup_steps(warmup_steps: u64);
        /// Starts warmup at zero. Default: at the base rate if the scaled one is higher, and otherwise at zero.
        with_warmup_from_zero(warmup_from_zero: bool);
        /// What follows warmup. Default: a constant rate.
        with_decay(decay: Decay);
        /// The share of the scaled rate at which a gradual decay ends. Default: 0.
        with_final_share(final_share: f64);
    }

    /// Builds the schedule.
    pub fn init(&self, plan: BatchPlan) -> Result<LrScaling, OptimError> {
        self.validate().and_then(|()| self.check_plan(plan)).map_err(OptimError::Config)?;
        Ok(LrScaling { config: self.clone(), plan, multiples: None, handed_out: Arc::default(), step: 0 })
    }

    /// For a loader's `grow_batch`, which keeps the two in step.
    #[doc(hidden)]
    pub fn init_growing(&self, plan: BatchPlan, growth: &BatchGrowth) -> Result<LrScaling, OptimError> {
        let schedule = self.init(plan)?;
        let multiples = Multiples::new(growth, plan).map_err(OptimError::Config)?;
        if matches!(growth, BatchGrowth::UpTo(_)) && self.decay == Decay::Constant {
            let reason =
                "the learning rate never falls, so the batch would never grow: give the schedule a `decay`";
            return Err(OptimError::Config(reason.into()));
        }
        Ok(LrScaling { multiples: Some(multiples), ..schedule })
    }

    fn validate(&self) -> Result<(), String> {
        require_positive("base_lr", self.base_lr)?;
        require_positive("reference_batch", self.reference_batch as f64)?;
        require_not_negative("warmup_epochs", self.warmup_epochs)?;
        let has_one_unit = self.warmup_steps == 0 || self.warmup_epochs == 0.0;
        require(has_one_unit, "warmup_steps", self.warmup_steps, "0 if `warmup_epochs` is set")?;
        require((0.0..=1.0).contains(&self.final_share), "final_share", self.final_share, "from 0 to 1")?;
        self.decay.check(Moment { steps: self.warmup_steps as f64, epochs: self.warmup_epochs })
    }

    fn check_plan(&self, plan: BatchPlan) -> Result<(), String> {
        require_positive("global_batch", plan.global_batch as f64)?;
        require_positive("steps_per_epoch", plan.steps_per_epoch as f64)?;
        if self.counts_epochs() && plan == BatchPlan::without_epochs(plan.global_batch) {
            return Err("the data's length is unknown, so give warmup and decay in steps".into());
        }
        self.decay.check(self.warmup(plan))
    }

    fn counts_epochs(&self) -> bool {
        self.warmup_epochs > 0.0 || self.decay.counts_epochs()
    }

    /// When warmup ends.
    fn warmup(&self, plan: BatchPlan) -> Moment {
        match self.warmup_steps {
            0 => {
                Moment { steps: self.warmup_epochs * plan.steps_per_epoch as f64, epochs: self.warmup_epochs }
            }
            steps => plan.moment(steps),
        }
    }
}

/// A Burn `LrScheduler` that ticks once a step, at any world size.
#[derive(Debug, Clone)]
pub struct LrScaling {
    config: LrScalingConfig,
    plan: BatchPlan,
    multiples: Option<Multiples>,
    /// The base step and the multiple of the loader's last step. The loader's clone of the schedule writes it.
    handed_out: Arc<Mutex<Option<(u64, usize)>>>,
    /// In base steps.
    step: u64,
}

impl LrScaling {
    /// The learning rate of the step with this index, from 0. Under a batch that grows, the index counts steps of its
    /// first size, as the schedule's own settings do.
    pub fn rate_at(&self, step: u64) -> f64 {
        self.rate_for(step, self.multiple_at(step))
    }

    fn rate_for(&self, step: u64, multiple: usize) -> f64 {
        let LrScalingConfig { base_lr, reference_batch, rule, warmup_from_zero, .. } = self.config;
        let ratio = self.plan.global_batch as f64 * multiple as f64 / reference_batch as f64;
        let scaled = base_lr * if rule == ScalingRule::Linear { ratio } else { ratio.sqrt() };
        let now = self.plan.moment(step);
        let warmup = self.config.warmup(self.plan);
        let first = if warmup_from_zero || scaled <= base_lr { 0.0 } else { base_lr };
        let warmed = if now.epochs < warmup.epochs {
            first + (scaled - first) * now.epochs / warmup.epochs
        } else {
            scaled
        };
        warmed * self.share_at(step)
    }

    /// How many base steps each step stands for, from this base step on.
    #[doc(hidden)]
    pub fn multiples(&self, mut base_step: u64) -> impl Iterator<Item = usize> + Clone + Send + Sync + use<> {
        let schedule = self.clone();
        std::iter::repeat_with(move || {
            let multiple = schedule.multiple_at(base_step);
            base_step = base_step.saturating_add(multiple as u64);
            multiple
        })
    }

    #[doc(hidden)]
    pub fn multiple_at(&self, base_step: u64) -> usize {
        self.multiples
            .as_ref()
            .map_or(1, |multiples| multiples.at(base_step, self.share_at(base_step), self.plan))
    }

    /// Gives this base step the learning rate of the multiple that it really has. Once a loop has left an epoch early,
    /// later epochs end where the schedule does not expect it, and so cut their last steps short.
    #[doc(hidden)]
    pub fn note_step(&self, base_step: u64, multiple: usize) {
        *self.handed_out.lock().unwrap_or_else(PoisonError::into_inner) = Some((base_step, multiple));
    }

    #[doc(hidden)]
    pub fn largest_multiple(&self) -> usize {
        self.multiples.as_ref().map_or(1, Multiples::largest).min(self.plan.steps_per_epoch)
    }

    /// What the decay has left of the scaled rate.
    fn share_at(&self, step: u64) -> f64 {
        self.config.decay.share(
            self.plan.moment(step),
            self.config.warmup(self.plan),
            self.config.final_share,
        )
    }
}

impl LrScheduler for LrScaling {
    fn step(&mut self) -> f64 {
        let rate = match *self.handed_out.lock().unwrap_or_else(PoisonError::into_inner) {
            Some((step, multiple)) if step == self.step => self.rate_for(step, multiple),
            _ => self.rate_at(self.step),
        };
        self.step += self.multiple_at(self.step) as u64;
        rate
    }

    fn to_record(&self) -> LrSchedulerRecord {
        let record = LrSchedulerRecord::new().with_scalar("step", self.step);
        record.with_scalar("steps_per_epoch", self.plan.steps_per_epoch as u64)
    }

    /// If any setting counts epochs, a record from another global batch resumes at the same epoch.
    fn load_record(&mut self, record: LrSchedulerRecord) {
        let Some(step) = record.scalar::<u64>("step") else { return };
        let own = self.plan.steps_per_epoch as u64;
        let theirs = record.scalar::<u64>("steps_per_epoch").unwrap_or(own).max(1);
        let keeps_epoch = self.config.counts_epochs() && theirs != usize::MAX as u64;
        self.step = if keeps_epoch { (step.saturating_mul(own) + theirs / 2) / theirs } else { step };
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
            let times = rng.random_range(2..64);
            let steps = rng.random_range(1..30);
            let epochs = rng.random_range(1..6);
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
        let small = schedule(base().with_warmup_epochs(2.0), 4, 1);
        assert_eq!([0, 1, 2].map(|at| small.rate_at(at)), [0.0, 0.25, 0.5]);
        let step = schedule(base().with_decay(Decay::Step { epochs: vec![2.0, 3.0], factor: 0.5 }), 16, 10);
        assert_eq!([19, 20, 30].map(|at| step.rate_at(at)), [2.0, 1.0, 0.5]);
        let cosine =
            schedule(base().with_warmup_epochs(1.0).with_decay(Decay::Cosine { epochs: 3.0 }), 16, 10);
        assert_eq!([10, 20, 30, 99].map(|at| cosine.rate_at(at)), [2.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn a_record_resumes_at_the_same_epoch_under_another_batch() {
        let config = LrScalingConfig::new(0.1, 8).with_decay(Decay::Linear { epochs: 9.0 });
        let mut first = schedule(config.clone(), 8, 100);
        first.step = 250;
        for (steps, expected) in [(100, 250), (50, 125)] {
            let mut second = schedule(config.clone(), 800 / steps, steps);
            second.load_record(first.to_record());
            assert_eq!(second.step, expected);
        }
    }

    #[test]
    fn a_schedule_in_steps_needs_no_epochs_and_resumes_at_the_same_step() {
        let config = LrScalingConfig::new(1.0, 8).with_warmup_steps(4).with_warmup_from_zero(true);
        for (decay, rates) in [
            (Decay::LinearBySteps { steps: 20 }, [0.0, 0.25, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]),
            (Decay::CosineBySteps { steps: 20 }, [0.0, 0.25, 1.0, 0.8536, 0.5, 0.1464, 0.0, 0.0]),
            (
                Decay::StableThenLinearBySteps { from: 12, steps: 20 },
                [0.0, 0.25, 1.0, 1.0, 1.0, 0.5, 0.0, 0.0],
            ),
        ] {
            let config = config.clone().with_decay(decay);
            let mut lr = config.init(BatchPlan::without_epochs(8)).unwrap();
            for (step, rate) in [0, 1, 4, 8, 12, 16, 20, 99].into_iter().zip(rates) {
                assert!((lr.rate_at(step) - rate).abs() < 1e-4, "{config:?} at {step}");
            }
            lr.step = 16;
            let mut resumed = schedule(config.with_final_share(0.2), 8, 3);
            resumed.load_record(lr.to_record());
            assert!((resumed.step() - (0.2 + 0.8 * lr.step())).abs() < 1e-12);
        }
        let by_epochs = config.with_decay(Decay::Cosine { epochs: 3.0 });
        assert!(by_epochs.init(BatchPlan::without_epochs(8)).unwrap_err().to_string().contains("in steps"));
        assert!(by_epochs.init(BatchPlan::new(8, 1)).unwrap_err().to_string().contains("after warmup"));
    }

    #[test]
    fn epochs_and_steps_give_the_same_rates() {
        let in_epochs = LrScalingConfig::new(0.1, 8).with_warmup_epochs(1.5);
        let in_steps = LrScalingConfig::new(0.1, 8).with_warmup_steps(15);
        for decays in [
            [Decay::Linear { epochs: 6.0 }, Decay::LinearBySteps { steps: 60 }],
            [Decay::Cosine { epochs: 6.0 }, Decay::CosineBySteps { steps: 60 }],
            [
                Decay::StableThenLinear { from: 4.0, epochs: 6.0 },
                Decay::StableThenLinearBySteps { from: 40, steps: 60 },
            ],
        ] {
            let both = |config: &LrScalingConfig| {
                decays.clone().map(|decay| schedule(config.clone().with_decay(decay), 32, 10))
            };
            let all = [both(&in_epochs), both(&in_steps)].concat();
            assert!(
                (0..70)
                    .all(|step| all.iter().all(|lr| (lr.rate_at(step) - all[0].rate_at(step)).abs() < 1e-12))
            );
        }
    }

    #[test]
    fn bad_json_names_its_key() {
        for (extra, key) in [
            (r#""warmpu": 1"#, "warmpu"),
            (r#""warmup_epochs": -1"#, "warmup_epochs"),
            (r#""rule": "cubic""#, "rule"),
            (r#""decay": {"cosine": {"epochs": 0}}"#, "decay.cosine.epochs"),
            (r#""warmup_steps": 9, "decay": {"linear_by_steps": {"steps": 9}}"#, "linear_by_steps.steps"),
            (r#""decay": {"stable_then_linear": {"from": 5, "epochs": 4}}"#, "stable_then_linear.epochs"),
            (r#""warmup_steps": 9, "warmup_epochs": 1"#, "warmup_steps"),
            (r#""final_share": 2"#, "final_share"),
        ] {
            let json = format!(r#"{{"base_lr": 0.1, "reference_batch": 8, {extra}}}"#);
            let error = LrScalingConfig::load_binary(json.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(key), "{error}");
        }
    }
}
