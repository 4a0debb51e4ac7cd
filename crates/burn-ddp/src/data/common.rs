//! What the loaders of datasets and of streams both do: they augment and batch samples, tell the step about each
//! micro-batch, and check a resume.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, Weak};

use burn::data::dataloader::batcher::Batcher;
use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;
use burn_ddp_optim::{BatchGrowth, BatchPlan, LrScaling, LrScalingConfig};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::SampleRng;
use super::assigner::MicroBatchAssigner;
use super::config::{MOST_MICRO_BATCHES, Settings};
use super::workers::Batching;
use crate::error::{DdpError, Result};
use crate::extra::{DataPosition, Grown};
use crate::job::{Job, agree};
use crate::seed::{self, Purpose};

type Augmentation<I> = Arc<dyn Fn(I, &mut SampleRng) -> I + Send + Sync>;

/// The part of a loader that does not depend on where its samples come from.
pub(super) struct LoaderCore<I, O> {
    /// Fitting the batch size to the memory changes them, and so does a resume after that.
    pub(super) settings: Cell<Settings>,
    /// If it has been fitted, the largest batch size that a resume may keep.
    pub(super) most_that_fits: Option<usize>,
    pub(super) job: Job,
    /// Under a global batch.
    pub(super) assigner: Option<MicroBatchAssigner>,
    /// Under a batch that grows, the schedule that says when.
    pub(super) growth: Option<LrScaling>,
    /// How many global batches the step that was last handed out has.
    pub(super) multiple: Cell<usize>,
    pub(super) sources: Vec<Source>,
    pub(super) augmentation: Option<Augmentation<I>>,
    pub(super) batching: Batching<I, O>,
    /// The batcher's device. `None` follows the group's replica.
    pub(super) device: Option<Device>,
    pub(super) ends_step: Cell<bool>,
    pub(super) ends_epoch: Cell<bool>,
}

impl<I, O> LoaderCore<I, O> {
    pub(super) fn new(settings: Settings, group: &Group, batcher: impl Batcher<I, O> + 'static) -> Self {
        Self {
            settings: Cell::new(settings),
            most_that_fits: None,
            job: Job::of(group),
            assigner: MicroBatchAssigner::new(group, settings),
            growth: None,
            multiple: Cell::new(1),
            sources: Vec::new(),
            augmentation: None,
            batching: Batching::new(batcher, settings.workers),
            device: settings.is_for_evaluation.then(|| group.device()),
            ends_step: Cell::new(true),
            ends_epoch: Cell::new(false),
        }
    }

    /// Collective.
    pub(super) fn grow(
        &mut self,
        growth: &BatchGrowth,
        config: &LrScalingConfig,
        plan: BatchPlan,
    ) -> Result<LrScaling> {
        agree::on_settings(&self.job.group, "grow_batch", &json!({"growth": growth, "schedule": config}))?;
        let Some(assigner) = &self.assigner else {
            return Err(DdpError::Config(
                "a batch that grows needs a first size: set `with_global_batch`".into(),
            ));
        };
        let schedule = config.init_growing(plan, growth)?;
        if schedule.largest_multiple() > MOST_MICRO_BATCHES / assigner.micro_batches.get() {
            return Err(DdpError::Config(format!(
                "the largest batch must have at most {MOST_MICRO_BATCHES} micro-batches"
            )));
        }
        if schedule.largest_multiple() == 1 {
            say::warn_for_job(
                "`grow_batch` has no effect: an epoch has only one step, or no size is larger than the first",
            );
        }
        Ok(self.growth.insert(schedule).clone())
    }

    /// How many global batches the step has that starts at this base step.
    pub(super) fn multiple_at(&self, base_step: u64) -> usize {
        self.growth.as_ref().map_or(1, |schedule| schedule.multiple_at(base_step))
    }

    pub(super) fn set_batch_size(&self, batch_size: usize) {
        self.settings.set(Settings { batch_size, ..self.settings.get() });
        self.assigner.iter().for_each(|assigner| assigner.set_batch_size(batch_size));
    }

    /// The batch size, if it has been fitted to the memory.
    pub(super) fn fitted_size(&self) -> Option<usize> {
        self.most_that_fits.map(|_| self.settings.get().batch_size)
    }

    /// Goes back to the batch size that a checkpoint's run had fitted, if that still fits.
    pub(super) fn keep_fitted_size(&self, saved: Option<StepSize>) {
        let Some((before, most)) = saved.and_then(|saved| saved.fitted_size).zip(self.most_that_fits) else {
            return;
        };
        if (1..=most).contains(&before) {
            if before != self.settings.get().batch_size && self.job.group.rank() == 0 {
                say::info(format!("the run keeps its checkpoint's batch size of {before} instead"));
            }
            return self.set_batch_size(before);
        }
        say::warn_for_job(format!(
            "the batch size was {before}, which no longer fits in memory: the run resumes with {}, and so with other \
             micro-batches",
            self.settings.get().batch_size
        ));
    }

    /// A schedule counts steps of the first size, so the loader's count must be of the same steps.
    pub(super) fn check_growth(
        &self,
        has_grown: bool,
        saved: Option<StepSize>,
        current: StepSize,
    ) -> Result<(), String> {
        if has_grown && self.growth.is_none() {
            return Err(
                "its batch grows: call `grow_batch` as before, or give the examples `--grow-batch`".into()
            );
        }
        match saved.map(StepSize::samples) {
            Some(before) if self.growth.is_some() && before != current.samples() => Err(format!(
                "its global batch began at {before}, and this one grows from {}: {KEEP_BATCH}",
                current.samples()
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn device(&self) -> Device {
        self.device.clone().unwrap_or_else(|| self.job.training_device())
    }

    /// The device that the workers may batch on, if any.
    pub(super) fn workers_device(&self) -> Option<Device> {
        Some(self.device()).filter(|device| self.batching.may_run_on_workers(device))
    }

    /// Augments a sample of `epoch`. Its `identity` must not depend on the ranks.
    pub(super) fn augmenter(&self, shuffle: Option<u64>, epoch: u64) -> impl Fn(u64, I) -> I + use<I, O> {
        let augmentation = self.augmentation.clone();
        move |identity, sample| {
            let Some(augment) = &augmentation else { return sample };
            let seed = seed::derive(shuffle.unwrap_or(0), Purpose::Sample, [epoch, identity]);
            let mut rng = SampleRng::new(seed);
            rng.epoch = epoch;
            augment(sample, &mut rng)
        }
    }

    /// Whether a batch that is taken now is training data.
    pub(super) fn is_training_data(&self) -> bool {
        !self.settings.get().is_for_evaluation && !self.job.usage().is_evaluating
    }

    /// Under a global batch, tells the step that micro-batch `number` of this rank's `own` comes next.
    /// A spare one counts as empty in every step for as long as the result is held.
    pub(super) fn announce(&self, number: usize, own: &Range<usize>, multiple: usize) -> Option<Arc<()>> {
        self.multiple.set(multiple);
        let in_hand = Arc::new(());
        self.job.assignments().in_hand = Weak::new();
        self.assigner.as_ref()?.announce(number, own.clone(), multiple);
        self.job.assignments().in_hand = Arc::downgrade(&in_hand);
        Some(in_hand)
    }

    /// Notes what the batch that is being handed out ends. `whole_rounds` counts from the first batch that was read, and is
    /// `None` within a round.
    pub(super) fn note_ends(&self, whole_rounds: Option<usize>, ends_epoch: bool) {
        let ends_step =
            whole_rounds.is_some_and(|rounds| rounds.is_multiple_of(self.settings.get().accumulation));
        self.ends_step.set(ends_step || ends_epoch);
        self.ends_epoch.set(ends_epoch);
    }

    /// An evaluation's epochs may end at different steps on different ranks, so a run cannot count by them.
    pub(super) fn data_position(
        &self,
        epoch: u64,
        base_steps: u64,
        steps: Option<(usize, usize)>,
        size: StepSize,
    ) -> Option<DataPosition> {
        let has_global_batch = self.assigner.is_some();
        let grown = Grown { global_batch: self.multiple.get() * size.samples(), base_steps };
        let grown = self.growth.is_some().then_some(grown);
        let position = DataPosition { epoch, steps, global_batch: size.samples(), grown, has_global_batch };
        (!self.settings.get().is_for_evaluation).then_some(position)
    }

    /// Names the first source that differs from the one that a checkpoint has in its place.
    pub(super) fn check_sources(&self, saved: &[Source]) -> Result<(), String> {
        match saved.iter().zip(&self.sources).find(|(saved, own)| saved.digest != own.digest) {
            None => Ok(()),
            Some((_, Source { name, advice, .. })) => Err(format!(
                "{name} has changed since the checkpoint: restore it, or start a new run from the checkpoint's weights{}",
                advice.as_ref().map_or(String::new(), |advice| format!(" ({advice})"))
            )),
        }
    }

    /// Tells the user when a resumed run has another global batch. Checkpoints up to format 4 have none `saved`.
    pub(super) fn warn_if_resized(&self, saved: Option<StepSize>, current: StepSize) {
        let Some(saved) = saved else { return };
        let [before, now] = [saved, current].map(StepSize::samples);
        if before == now || self.settings.get().is_for_evaluation {
            return;
        }
        let cause = if saved.ranks == current.ranks {
            "the loader's settings have changed".into()
        } else {
            format!("the world size was {} and is now {}", saved.ranks, current.ranks)
        };
        say::warn_for_job(format!(
            "the global batch was {before} and is now {now}, which is {:.2} times as large, and a scaled learning rate \
             follows it ({cause}): {KEEP_BATCH}",
            now as f64 / before as f64
        ));
    }
}

/// The cure for a global batch that has changed.
pub(crate) const KEEP_BATCH: &str =
    "to keep it, give its old size to `with_global_batch`, or to `--global-batch` in the examples";

/// The global batch, as a checkpoint keeps it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct StepSize {
    pub(super) ranks: usize,
    /// Samples over all ranks, or micro-batches under a token budget.
    pub(super) entries: usize,
    /// Under a token budget, the mean samples in a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) mean_samples: Option<usize>,
    /// The batch size, if it was fitted to the memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) fitted_size: Option<usize>,
}

impl StepSize {
    fn samples(self) -> usize {
        self.mean_samples.unwrap_or(self.entries)
    }
}

/// Something that data is read from, such as a file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    name: String,
    digest: String,
    #[serde(skip)]
    advice: Option<String>,
}

impl Source {
    /// `name` is for messages, and may change. `digest` is anything short that changes with the contents.
    pub fn new(name: impl ToString, digest: impl ToString) -> Self {
        Self { name: name.to_string(), digest: digest.to_string(), advice: None }
    }

    /// Adds to the error how this program starts a new run from a checkpoint's weights.
    #[must_use]
    pub fn with_advice(self, advice: impl ToString) -> Self {
        Self { advice: Some(advice.to_string()), ..self }
    }
}

/// Notices a loop that takes a batch before it has trained on the one before, as `peekable()` does.
///
/// `ends_step` is then about another batch than the one in the loop's hands. Under a global batch, so is the device's seed.
#[derive(Default)]
pub(super) struct LookAhead {
    /// The batches that this iterator has handed out.
    taken: u64,
    /// How many micro-batches this rank had trained on when it took the last one.
    trained: Option<u64>,
    is_ahead: bool,
    has_ended_step: bool,
}

impl LookAhead {
    /// Tells the next step how many micro-batches this rank must have trained on by then.
    ///
    /// Without a global batch, a loop may skip batches, join them, or collect a step's before it trains. So only
    /// the program's first step is checked there: one that has looked ahead from the start is then short.
    pub(super) fn note_batch<I, O>(&mut self, loader: &LoaderCore<I, O>) {
        let has_global_batch = loader.assigner.is_some();
        let ends_step = loader.ends_step.get();
        let trained = loader.job.usage().micro_batches;
        let is_untrained = self.trained.replace(trained) == Some(trained);
        self.taken += 1;
        self.is_ahead |= is_untrained && (has_global_batch || (self.taken == 2 && trained == 0));
        let ends_first_step = ends_step && !self.has_ended_step;
        self.has_ended_step |= ends_step;
        let expected = if has_global_batch { u64::MAX } else { self.taken };
        let is_checked = self.is_ahead && (has_global_batch || ends_first_step);
        loader.job.usage().expected_micro_batches = if is_checked { expected } else { 0 };
    }
}
