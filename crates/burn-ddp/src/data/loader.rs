//! A deterministic, prefetching loader over Burn's `Dataset` and `Batcher`.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;
use burn_ddp_optim::BatchPlan;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::common::{LoaderCore, StepSize};
use super::order::Shuffle;
use super::packing::TokenBatches;
use super::position::{Position, PositionTracker, Saved};
use super::rounds::{Entries, Rounds};
use super::{Batches, Cycle, DistributedSampler, ShardedLoaderConfig, Source};
use crate::error::{DdpError, Result};
use crate::extra::{Checkpointed, ComingSteps, DataPosition, PerRank, Resumable};
use crate::job::agree;

/// Maps a round, and a micro-batch's number within it, to that micro-batch's augmented samples.
pub(super) type Read<I> = Arc<dyn Fn(usize, usize) -> Result<Vec<I>> + Send + Sync>;

const WEIGHTS_AND_BUDGET: &str = "a loader cannot have both weights and a token budget";

/// This rank's micro-batches, epoch after epoch.
#[derive(derive_more::Debug)]
#[doc(alias("DataLoader"))]
#[debug("ShardedLoader({:?}, {:?})", self.core.settings.get(), self.position())]
pub struct ShardedLoader<I, O> {
    pub(super) core: LoaderCore<I, O>,
    /// Shares out the samples. With a `packing` it shares out whole batches instead.
    sampler: DistributedSampler,
    /// Replaces the sampler's shuffle, because a checkpoint can change it.
    shuffle: Cell<Option<Shuffle>>,
    packing: Option<Arc<TokenBatches>>,
    /// Empty without sampling weights.
    weights_digest: String,
    resumes_on_any_length: bool,
    dataset: Arc<dyn Dataset<I>>,
    /// This loader's number within the group, for error messages.
    pub(super) number: usize,
    pub(super) tracker: RefCell<PositionTracker>,
}

impl ShardedLoaderConfig {
    /// Checks that all ranks have the same settings and as many samples. Collective.
    ///
    /// The batcher gets the device that the group's replica trains on, or under
    /// [`Remainder::Exact`](crate::Remainder::Exact) the group's device without autodiff.
    pub fn init<I: Send + Sync + Clone + 'static, O: Send + 'static>(
        &self,
        group: &Group,
        dataset: impl Dataset<I> + 'static,
        batcher: impl Batcher<I, O> + 'static,
    ) -> Result<ShardedLoader<I, O>> {
        let len = dataset.len();
        self.agree(group, "dataset length", len.into())?;
        let mut sampler =
            DistributedSampler::new(len, group.rank(), group.world_size())?.with_remainder(self.remainder);
        sampler.shuffle = self.shuffle.map(Shuffle::Listed).or(self.lazy_shuffle.map(Shuffle::Lazy));
        let core = LoaderCore::new(self.settings(), group, batcher);
        let rounds = Rounds::new(core.settings.get(), &sampler, false);
        if !core.settings.get().is_for_evaluation && rounds.steps_after(0) == 0 {
            let global = rounds.step_entries();
            return Err(DdpError::Data(format!(
                "the dataset's {len} samples give no step at a global batch of {global} samples"
            )));
        }
        // Each rank checks that there is memory for its own list and those of the local ranks before it. So a
        // machine's last rank checks for all.
        let room = sampler.check_room(group.local_rank() + 1);
        agree::on_success(group, "sampler memory", room, DdpError::Data)?;
        Ok(ShardedLoader {
            shuffle: Cell::new(sampler.shuffle),
            sampler,
            packing: None,
            weights_digest: String::new(),
            resumes_on_any_length: false,
            dataset: Arc::new(dataset),
            number: core.job.next_number("loader"),
            tracker: RefCell::new(PositionTracker::new(core.job.clone())),
            core,
        })
    }
}

impl<I: Send + Sync + Clone + 'static, O: Send + 'static> ShardedLoader<I, O> {
    /// Adds something that the dataset was read from. A resume is refused if that has changed.
    #[must_use]
    pub fn with_source(mut self, source: Source) -> Self {
        self.core.sources.push(source);
        self
    }

    /// Lets a run resume on a dataset of another length, which is otherwise refused. It continues at the same share of
    /// its epoch, so some of that epoch's samples come twice and others not at all.
    #[must_use]
    pub fn with_any_length(mut self, is_allowed: bool) -> Self {
        self.resumes_on_any_length = is_allowed;
        self
    }

    /// Draws samples with replacement, in proportion to `weights`. An epoch has as many draws as the dataset
    /// has samples. Collective.
    #[doc(alias("WeightedRandomSampler"))]
    pub fn with_weights(mut self, weights: &[f64]) -> Result<Self> {
        let mut digest = Sha256::new();
        weights.iter().for_each(|weight| digest.update(weight.to_le_bytes()));
        self.weights_digest = format!("{:.12x}", digest.finalize());
        let settings = json!({"digest of the weights": self.weights_digest});
        agree::on_settings(&self.core.job.group, "ShardedLoader", &settings)?;
        if self.packing.is_some() {
            return Err(DdpError::Config(WEIGHTS_AND_BUDGET.into()));
        }
        self.sampler = self.sampler.with_weights(weights)?;
        Ok(self)
    }

    /// Batches samples of similar `lengths`, so that a micro-batch has at most `tokens` once it is padded to
    /// its longest, and at most the batch size in samples. The shuffle and the remainder then apply to whole
    /// batches. Under a global batch, a step has as many of them as it would have micro-batches. Collective.
    pub fn with_token_budget(mut self, tokens: usize, lengths: &[usize]) -> Result<Self> {
        let samples = self.dataset.len();
        let packing = match (&self.sampler.weights, lengths.len()) {
            (Some(_), _) => Err(WEIGHTS_AND_BUDGET.into()),
            (None, given) if given != samples => {
                Err(format!("{samples} samples need as many lengths, not {given}"))
            }
            _ => TokenBatches::new(lengths, tokens, self.core.settings.get().batch_size),
        };
        let packing = agree::on_success(&self.core.job.group, "token budget", packing, DdpError::Config)?;
        let settings = json!({"digest of the lengths and the budget": packing.digest[..12]});
        agree::on_settings(&self.core.job.group, "ShardedLoader", &settings)?;
        self.sampler.len = packing.batches();
        self.packing = Some(Arc::new(packing));
        if !self.core.settings.get().is_for_evaluation && self.steps_after(0) == 0 {
            let batches = self.sampler.len;
            let step = self.rounds().step_entries();
            return Err(DdpError::Data(format!(
                "the budget gives {batches} batches, and a step takes {step} batches"
            )));
        }
        Ok(self)
    }

    /// The global batch and the steps in an epoch, for a schedule. That batch is never larger than an epoch,
    /// and under a token budget it is the mean.
    pub fn plan(&self) -> BatchPlan {
        let rounds = self.rounds();
        let entries = rounds.step_entries().min(rounds.entries_after(0).max(1));
        let global_batch = self.mean_samples(entries).unwrap_or(entries);
        BatchPlan::new(global_batch, self.steps_after(0))
    }

    /// The number of epochs whose last batch has been handed out.
    pub fn epoch(&self) -> u64 {
        self.position().epoch
    }

    /// Makes the next [`iter`](Self::iter) start `epoch`. Training does not need it.
    pub fn set_epoch(&self, epoch: u64) {
        let start = self.position().at_start_of(epoch);
        self.tracker.borrow_mut().go_to(start);
    }

    /// The next epoch's batches, or after a resume the rest of the interrupted one.
    ///
    /// It starts the same epoch again if you left the last one early without training on it, or read it inside
    /// [`evaluate`](crate::Replica::evaluate).
    pub fn iter(&self) -> Batches<'_, I, O> {
        Batches::new(self)
    }

    /// So many samples from all over the dataset, as training would get them.
    pub(super) fn trial_samples(&self, count: usize) -> Result<Vec<I>> {
        if self.packing.is_some() {
            return Err(DdpError::Config(
                "under a token budget, that budget sets a micro-batch's size".into(),
            ));
        }
        let fetch = self.fetcher(0);
        let index = |turn: usize| (turn as u128 * self.dataset.len() as u128 / count as u128) as usize;
        (0..count).map(|turn| fetch((index(turn), index(turn)))).collect()
    }

    /// Reads and augments a sample of `epoch`, given its index and the identity that seeds its augmentation.
    fn fetcher(&self, epoch: u64) -> impl Fn((usize, usize)) -> Result<I> + use<I, O> {
        let dataset = self.dataset.clone();
        let augment = self.core.augmenter(self.shuffle.get().map(Shuffle::seed), epoch);
        move |(index, identity)| match dataset.get(index) {
            Ok(sample) => Ok(augment(identity as u64, sample)),
            Err(error) => Err(DdpError::Data(format!("could not read sample {index}: {error}"))),
        }
    }

    /// Reads the rounds that follow a position.
    pub(super) fn reader(&self, Position { epoch, offset, .. }: Position) -> Read<I> {
        let members = self.members(epoch, offset);
        let fetch = self.fetcher(epoch);
        Arc::new(move |round, number| match &members {
            Ok(members) => members(round, number).into_iter().map(&fetch).collect(),
            Err(reason) => Err(DdpError::Data(reason.clone())),
        })
    }

    /// The batches of epoch after epoch, without end. [`Run::batches`](crate::Run::batches) ends them.
    pub fn cycle(&self) -> impl Iterator<Item = Result<O>> {
        let has_batches = self.rounds().own_after(0) > 0;
        let batches = std::iter::from_fn(move || has_batches.then(|| self.iter())).flatten();
        Cycle { batches, has_batches: false }
    }

    /// The samples of each micro-batch.
    fn members(&self, epoch: u64, offset: usize) -> Result<Entries, String> {
        let mut sampler = self.sampler.clone();
        sampler.shuffle = self.shuffle.get();
        let entries =
            Rounds::new(self.core.settings.get(), &sampler, self.packing.is_some()).entries(epoch, offset)?;
        let Some(packing) = self.packing.clone() else { return Ok(entries) };
        let sorted = packing.sorted(self.shuffle.get().map(Shuffle::seed), epoch);
        Ok(Box::new(move |round, number| {
            let batches = entries(round, number).into_iter();
            batches
                .flat_map(|(batch, _)| packing.batch(&sorted, batch))
                .map(|index| (*index, *index))
                .collect()
        }))
    }
}

impl<I, O> ShardedLoader<I, O> {
    pub(super) fn rounds(&self) -> Rounds<'_> {
        Rounds::new(self.core.settings.get(), &self.sampler, self.packing.is_some())
    }

    fn steps_after(&self, offset: usize) -> usize {
        self.rounds().steps_after(offset)
    }

    fn step_size(&self) -> StepSize {
        let entries = self.rounds().step_entries();
        StepSize {
            ranks: self.core.job.group.world_size(),
            entries,
            mean_samples: self.mean_samples(entries),
            fitted_size: self.core.fitted_size(),
        }
    }

    /// Under a token budget, the mean samples in so many micro-batches.
    fn mean_samples(&self, micro_batches: usize) -> Option<usize> {
        self.packing.as_ref().map(|_| (micro_batches * self.dataset.len() / self.sampler.len.max(1)).max(1))
    }

    fn position(&self) -> Position {
        self.tracker.borrow().current()
    }

    fn save_at(&self, at: Position) -> Vec<u8> {
        let saved = Saved {
            at,
            samples: self.dataset.len(),
            shuffle: self.shuffle.get(),
            packing: self.packing.as_ref().map(|packing| packing.digest.clone()),
            sources: self.core.sources.clone(),
            step: Some(self.step_size()),
            weights: Some(self.weights_digest.clone()),
            base_steps: self.core.growth.as_ref().map(|_| at.base_steps),
        };
        serde_json::to_vec(&saved).expect("plain data")
    }
}

impl<I, O> Resumable for ShardedLoader<I, O> {
    fn save(&self) -> Result<Vec<u8>, String> {
        Ok(self.save_at(self.position()))
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        self.restore_in_place(saved)
    }

    /// The position counts all ranks' samples. Rank 0's is saved, because rank 0 is the last to run out of them.
    fn per_rank(&self) -> PerRank {
        PerRank::Never
    }
}

impl<I, O> Checkpointed for ShardedLoader<I, O> {
    fn restore_in_place(&self, saved: &[u8]) -> Result<(), String> {
        let Saved { mut at, samples, shuffle, packing, sources, mut step, weights, base_steps } =
            Saved::from_bytes(saved)?;
        self.core.check_sources(&sources)?;
        if samples != self.dataset.len() {
            let change =
                format!("its dataset had {samples} samples, and this one has {}", self.dataset.len());
            if !self.resumes_on_any_length {
                return Err(change);
            }
            say::warn_for_job(format!("the loader continues at the same share of its epoch: {change}"));
            let scaled = |offset: usize| {
                (offset as u128 * self.dataset.len() as u128 / samples.max(1) as u128) as usize
            };
            at = Position { offset: scaled(at.offset), end: at.end.map(scaled), ..at };
        }
        if at.offset > 0 && packing.as_ref() != self.packing.as_ref().map(|packing| &packing.digest) {
            return Err("it is partway through an epoch of other batches: \
                        keep the token budget, the lengths and the batch size until that epoch has ended"
                .into());
        }
        // Earlier releases saved only a token budget's number of micro-batches.
        if let (Some(step @ StepSize { mean_samples: None, .. }), Some(_)) = (&mut step, &packing) {
            step.mean_samples = self.mean_samples(step.entries);
        }
        self.core.keep_fitted_size(step);
        self.core.check_growth(base_steps.is_some(), step, self.step_size())?;
        let in_whole_epochs = at.epoch.saturating_mul(self.steps_after(0) as u64);
        at.base_steps =
            base_steps.unwrap_or(in_whole_epochs.saturating_add((at.offset / self.rounds().stride()) as u64));
        self.core.warn_if_resized(step, self.step_size());
        if weights.is_some_and(|weights| weights != self.weights_digest) {
            say::warn_for_job(
                "the loader's sampling weights differ from the checkpoint's, so the run resumes with other samples: \
                 to keep them, call `with_weights` as before",
            );
        }
        // The checkpoint's shuffle wins, because its position means nothing in another order.
        self.shuffle.set(shuffle);
        let is_used_up = at.offset > 0 && self.steps_after(at.offset) == 0;
        self.tracker.borrow_mut().go_to(if is_used_up { at.at_start_of(at.epoch + 1) } else { at });
        Ok(())
    }

    fn coming_steps(&self) -> Option<ComingSteps> {
        Some(Box::new(self.core.growth.as_ref()?.multiples(self.position().base_steps)))
    }

    fn rewind_if_untrained(&self) {
        self.tracker.borrow_mut().rewind_if_untrained();
    }

    fn save_after_break(&self) -> Option<(u64, Vec<u8>)> {
        self.tracker.borrow().after_break().map(|start| (start.epoch, self.save_at(start)))
    }

    fn data_position(&self) -> Option<DataPosition> {
        let Position { epoch, offset, base_steps, .. } = self.position();
        self.core.data_position(
            epoch,
            base_steps,
            Some((self.steps_after(offset), self.steps_after(0))),
            self.step_size(),
        )
    }
}
