//! A deterministic, prefetching loader over Burn's `Dataset` and `Batcher`.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use burn::data::dataset::Dataset;
use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;
use burn_ddp_optim::BatchPlan;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::batching::Batching;
use super::order::Shuffle;
use super::packing::Packing;
use super::place::Place;
use super::position::{Position, Saved};
use super::rounds::{Entries, Rounds};
use super::{
    Batches, Dealer, DistributedSampler, Remainder, SampleRng, ShardedLoaderConfig, Source, StepSize,
    check_unchanged,
};
use crate::error::Result;
use crate::extra::{Checkpointed, DataPosition};
use crate::job::Usage;
use crate::job::agree;
use crate::seed::{self, Purpose};
use crate::{DdpError, PerRank, Resumable};

type Augment<I> = Arc<dyn Fn(I, &mut SampleRng) -> I + Send + Sync>;
/// Maps a round, and a micro-batch's number within it, to that micro-batch's augmented samples.
pub(super) type Read<I> = Arc<dyn Fn(usize, usize) -> Result<Vec<I>> + Send + Sync>;

const WEIGHTS_AND_BUDGET: &str = "a loader cannot have both weights and a token budget";

/// This rank's micro-batches, epoch after epoch.
#[doc(alias("DataLoader"))]
pub struct ShardedLoader<I, O> {
    pub(super) config: ShardedLoaderConfig,
    /// Shares out the samples. With a `packing` it shares out whole batches instead.
    sampler: DistributedSampler,
    /// It takes the place of the sampler's, because a checkpoint can change it.
    shuffle: Cell<Option<Shuffle>>,
    packing: Option<Arc<Packing>>,
    /// Empty without sampling weights.
    weights_digest: String,
    /// Under a global batch.
    pub(super) dealer: Option<Dealer>,
    dataset: Arc<dyn Dataset<I>>,
    pub(super) batching: Batching<I, O>,
    augment: Option<Augment<I>>,
    sources: Vec<Source>,
    pub(super) group: Group,
    pub(super) usage: Usage,
    /// This loader's number within the group, for error messages.
    pub(super) number: usize,
    pub(super) device: Option<Device>,
    pub(super) place: RefCell<Place>,
    pub(super) ends_step: Cell<bool>,
    pub(super) ends_epoch: Cell<bool>,
}

impl<I, O> std::fmt::Debug for ShardedLoader<I, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ShardedLoader({:?}, {:?})", self.config, self.position())
    }
}

impl<I: Send + Sync + Clone + 'static, O: Send + 'static> ShardedLoader<I, O> {
    pub(super) fn new(
        config: ShardedLoaderConfig,
        group: &Group,
        sampler: DistributedSampler,
        dealer: Option<Dealer>,
        dataset: Arc<dyn Dataset<I>>,
        batching: Batching<I, O>,
    ) -> Self {
        let usage = Usage::of(group);
        Self {
            device: (config.remainder == Remainder::Exact).then(|| group.device()),
            config,
            shuffle: Cell::new(sampler.shuffle),
            sampler,
            packing: None,
            weights_digest: String::new(),
            dealer,
            dataset,
            batching,
            augment: None,
            group: group.clone(),
            sources: Vec::new(),
            number: usage.number_loader(),
            place: RefCell::new(Place::new(usage.clone())),
            usage,
            ends_step: Cell::new(true),
            ends_epoch: Cell::new(false),
        }
    }

    /// Passes every sample through `augment`, on the loader's threads.
    #[must_use]
    pub fn with_augmentation(
        mut self,
        augment: impl Fn(I, &mut SampleRng) -> I + Send + Sync + 'static,
    ) -> Self {
        self.augment = Some(Arc::new(augment));
        self
    }

    /// Adds something that the dataset was read from. A resume is refused if that has changed.
    #[must_use]
    pub fn with_source(mut self, source: Source) -> Self {
        self.sources.push(source);
        self
    }

    /// Sets the device that the batcher gets.
    #[must_use]
    pub fn with_device(mut self, device: Device) -> Self {
        self.device = Some(device);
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
        agree::on_settings(&self.group, "ShardedLoader", &settings)?;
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
            _ => Packing::new(lengths, tokens, self.config.batch_size),
        };
        let packing = agree::on_success(&self.group, "token budget", packing, DdpError::Config)?;
        let settings = json!({"digest of the lengths and the budget": packing.digest[..12]});
        agree::on_settings(&self.group, "ShardedLoader", &settings)?;
        self.sampler.len = packing.batches();
        self.packing = Some(Arc::new(packing));
        if self.config.remainder != Remainder::Exact && self.steps_after(0) == 0 {
            let batches = self.sampler.len;
            let step = self.rounds().step_entries();
            return Err(DdpError::Data(format!(
                "the budget gives {batches} batches, and a step takes {step}"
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
        self.place.borrow_mut().go_to(Position::start_of(epoch));
    }

    /// Whether the batch just handed out is the last of its step.
    pub fn ends_step(&self) -> bool {
        self.ends_step.get()
    }

    /// Whether the batch just handed out is the last of its epoch.
    pub fn ends_epoch(&self) -> bool {
        self.ends_epoch.get()
    }

    /// The next epoch's batches, or after a resume the rest of the interrupted one.
    ///
    /// Looking does not move the loader. A pass is a look if it is inside [`evaluate`](crate::Replica::evaluate), or
    /// if it stops early and nothing is trained before the next.
    pub fn iter(&self) -> Batches<'_, I, O> {
        Batches::new(self)
    }

    /// Reads the rounds that follow a position.
    pub(super) fn reader(&self, Position { epoch, offset, .. }: Position) -> Read<I> {
        let members = self.members(epoch, offset);
        let dataset = self.dataset.clone();
        let augment = self.augment.clone();
        let seed = self.shuffled().seed();
        let fetch = move |(index, identity): (usize, usize)| {
            let item = dataset
                .get(index)
                .map_err(|error| DdpError::Data(format!("could not read sample {index}: {error}")))?;
            Ok(match &augment {
                Some(augment) => augment(
                    item,
                    &mut SampleRng::new(seed::derive(seed, Purpose::Sample, [epoch, identity as u64])),
                ),
                None => item,
            })
        };
        Arc::new(move |round, number| match &members {
            Ok(members) => members(round, number).into_iter().map(&fetch).collect(),
            Err(reason) => Err(DdpError::Data(reason.clone())),
        })
    }

    /// The batches of epoch after epoch, without end. [`Run::batches`](crate::Run::batches) ends them.
    pub fn cycle(&self) -> impl Iterator<Item = Result<O>> {
        let has_batches = self.rounds().own_after(0) > 0;
        super::Cycle::new(std::iter::from_fn(move || has_batches.then(|| self.iter())).flatten())
    }

    fn shuffled(&self) -> DistributedSampler {
        let mut sampler = self.sampler.clone();
        sampler.shuffle = self.shuffle.get();
        sampler
    }

    /// The samples of each micro-batch.
    fn members(&self, epoch: u64, offset: usize) -> Result<Entries, String> {
        let entries = self.rounds_of(&self.shuffled()).entries(epoch, offset)?;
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
        self.rounds_of(&self.sampler)
    }

    fn rounds_of<'a>(&self, sampler: &'a DistributedSampler) -> Rounds<'a> {
        Rounds::new(&self.config, sampler, self.dealer.as_ref(), self.packing.is_some())
    }

    fn steps_after(&self, offset: usize) -> usize {
        self.rounds().steps_after(offset)
    }

    fn step_size(&self) -> StepSize {
        let entries = self.rounds().step_entries();
        StepSize { ranks: self.group.world_size(), entries, mean_samples: self.mean_samples(entries) }
    }

    /// Under a token budget, the mean samples in so many micro-batches.
    fn mean_samples(&self, micro_batches: usize) -> Option<usize> {
        self.packing.as_ref().map(|_| (micro_batches * self.dataset.len() / self.sampler.len.max(1)).max(1))
    }

    fn position(&self) -> Position {
        self.place.borrow().current()
    }

    fn save_at(&self, at: Position) -> Vec<u8> {
        let saved = Saved {
            at,
            samples: self.dataset.len(),
            shuffle: self.shuffle.get(),
            packing: self.packing.as_ref().map(|packing| packing.digest.clone()),
            sources: self.sources.clone(),
            step: Some(self.step_size()),
            weights: Some(self.weights_digest.clone()),
        };
        saved.into_bytes()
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
        let Saved { at, samples, shuffle, packing, sources, mut step, weights } = Saved::from_bytes(saved)?;
        check_unchanged(&sources, &self.sources)?;
        if samples != self.dataset.len() {
            return Err(format!(
                "its dataset had {samples} samples, and this one has {}",
                self.dataset.len()
            ));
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
        if self.config.remainder != Remainder::Exact {
            self.step_size().warn_if_resized(step);
        }
        if weights.is_some_and(|weights| weights != self.weights_digest) {
            say::warn_for_job(
                "the loader's sampling weights differ from the checkpoint's, so the run goes on with other samples: \
                 to keep them, call `with_weights` as before",
            );
        }
        // The checkpoint's shuffle wins, because its position means nothing in another order.
        self.shuffle.set(shuffle);
        let is_used_up = at.offset > 0 && self.steps_after(at.offset) == 0;
        self.place.borrow_mut().go_to(if is_used_up { Position::start_of(at.epoch + 1) } else { at });
        Ok(())
    }

    fn rewind_if_untrained(&self) {
        self.place.borrow_mut().rewind_if_untrained();
    }

    fn save_after_break(&self) -> Option<(u64, Vec<u8>)> {
        self.place.borrow().after_break().map(|start| (start.epoch, self.save_at(start)))
    }

    /// An exact loader's epochs end at different steps on different ranks, so a run cannot count by them.
    fn data_position(&self) -> Option<DataPosition> {
        let Position { epoch, offset, .. } = self.position();
        let steps = Some((self.steps_after(offset), self.steps_after(0)));
        (self.config.remainder != Remainder::Exact).then_some(DataPosition {
            epoch,
            steps,
            global_batch: self.step_size().samples(),
            has_global_batch: self.dealer.is_some(),
        })
    }
}
