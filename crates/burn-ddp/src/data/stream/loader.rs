//! Gives all ranks equally many steps of a stream, of which none knows how long its share is.
//!
//! A micro-batch whose share has run out is `None`. Unlike padding, dropping or having every rank read everything, that
//! repeats and loses no item, and only ranks that share a part or a shard read the same bytes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::Merge;
use burn_ddp_optim::{BatchPlan, LrScaling};
use serde::{Deserialize, Serialize};

use super::buffer::{Cursor, ShardId, ShuffleBuffer};
use super::saved::{MidEpoch, Saved};
use super::shards::{ShardMap, Shards};
use super::{Map, Stream};
use crate::data::common::{LoaderCore, LookAhead, StepSize};
use crate::data::workers::{Fetched, Workers};
use crate::data::{Cycle, StreamLoaderConfig};
use crate::error::{DdpError, Result};
use crate::extra::{Checkpointed, ComingSteps, DataPosition, PerRank, ReadRank, Resumable};
use crate::job::clock::{self, Activity};
use crate::seed::{self, Purpose};

/// The most items that a shard reads ahead. The channel allocates all its slots at once, so it needs a limit.
const MOST_AHEAD: usize = 1 << 16;
/// Under a global batch one rank may have all the shards, and each has a thread and an open file.
const MOST_SHARDS: usize = 256;
const EMPTY: &str = "the stream has no items";

enum ReadState<I, O> {
    /// At an epoch's start, or at the position that a checkpoint gave.
    Waiting(Option<MidEpoch>),
    Reading(Box<Reading<I, O>>),
    Failed(String),
}

struct Reading<I, O> {
    shards: Shards<(u64, I)>,
    /// Under a global batch, the ranks' shares that the shards were assigned by.
    shares: Option<Vec<usize>>,
    /// Their queue has the micro-batches that have been read, and not yet handed out.
    workers: Workers<I, O>,
    /// The numbers of this rank's micro-batches that are left of the round.
    round: Range<usize>,
    /// How many more rounds at least one rank is known to have items for.
    assured: usize,
}

#[derive(Serialize, Deserialize)]
struct Most(usize);

impl Merge for Most {
    fn merge(self, later: Self) -> Self {
        Self(self.0.max(later.0))
    }
}

/// This rank's micro-batches of a stream. In each epoch every item goes to exactly one rank.
///
/// All ranks get equally many steps. A micro-batch whose share has run out is `None`. [`Stream`] has an example.
#[derive(derive_more::Debug)]
#[debug("StreamLoader({:?}, epoch {})", self.config, self.epoch.get())]
pub struct StreamLoader<I, O> {
    config: StreamLoaderConfig,
    pub(in crate::data) core: LoaderCore<I, O>,
    /// Each item comes with a hash of its place in the stream, which seeds its augmentation.
    stream: Arc<dyn Stream<Item = (u64, I)>>,
    /// How many micro-batches this rank had trained on when the loader was built. `None` after a resume.
    untrained_since: Cell<Option<u64>>,
    /// Replaces the config's shuffle, because a checkpoint can change it.
    shuffle: Cell<Option<u64>>,
    epoch: Cell<u64>,
    /// The steps so far, in all epochs. Under a batch that grows, a step counts as several of the first size.
    base_steps: Cell<u64>,
    state: RefCell<ReadState<I, O>>,
}

impl StreamLoaderConfig {
    /// Checks that all ranks have the same settings and stream. Collective.
    ///
    /// The batcher gets the device that the group's replica trains on, or for evaluation the group's device without
    /// autodiff.
    pub fn init<S: Stream, O: Send + 'static>(
        &self,
        group: &Group,
        stream: S,
        batcher: impl Batcher<S::Item, O> + 'static,
    ) -> Result<StreamLoader<S::Item, O>> {
        self.agree(group, "stream", describe(&stream).into())?;
        if stream.parts() == 0 {
            return Err(DdpError::Data(EMPTY.into()));
        }
        let mut core = LoaderCore::new(self.settings(), group, batcher);
        core.sources = stream.sources();
        let trained = core.job.usage().micro_batches;
        Ok(StreamLoader {
            config: self.clone(),
            stream: Arc::new(Map(stream, |place, item| (seed::derive(0, Purpose::Sample, place), item))),
            untrained_since: Cell::new(Some(trained)),
            shuffle: Cell::new(self.shuffle),
            epoch: Cell::new(0),
            base_steps: Cell::new(0),
            state: RefCell::new(ReadState::Waiting(None)),
            core,
        })
    }
}

fn describe(stream: &(impl Stream + ?Sized)) -> String {
    format!("{} parts {}", stream.parts(), stream.fingerprint()).trim_end().into()
}

impl<I: Send + 'static, O: Send + 'static> StreamLoader<I, O> {
    /// The global batch, for a schedule that counts in steps.
    pub fn plan(&self) -> BatchPlan {
        BatchPlan::without_epochs(self.step_size().entries)
    }

    /// The number of epochs whose last batch has been handed out.
    pub fn epoch(&self) -> u64 {
        self.epoch.get()
    }

    /// The batches that are left of this epoch. Collective: about once a buffer, ranks ask who has more.
    pub fn iter(&self) -> impl Iterator<Item = Result<Option<O>>> {
        if self.config.evaluation {
            self.rewind();
        }
        // A resume may still move the loader before the first batch is taken.
        let mut epoch = None;
        self.batches(move || *epoch.get_or_insert(self.epoch()) == self.epoch())
    }

    /// The batches of epoch after epoch, without end. [`Run::batches`](crate::Run::batches) ends them.
    pub fn cycle(&self) -> impl Iterator<Item = Result<Option<O>>> {
        Cycle { batches: self.batches(|| true), has_batches: false }
    }

    fn rewind(&self) {
        self.epoch.set(0);
        self.base_steps.set(0);
        self.state.replace(ReadState::Waiting(None));
    }

    /// Gives batches while `has_more` says so. It ends after an error.
    fn batches(&self, mut has_more: impl FnMut() -> bool) -> impl Iterator<Item = Result<Option<O>>> {
        let mut has_failed = false;
        let mut look_ahead = LookAhead::default();
        std::iter::from_fn(move || {
            let next =
                || clock::during(&self.core.job.group, Activity::Data, || self.next_batch(&mut look_ahead));
            (!has_failed && has_more()).then(next).inspect(|batch| has_failed = batch.is_err())
        })
    }

    fn next_batch(&self, look_ahead: &mut LookAhead) -> Result<Option<O>> {
        let core = &self.core;
        let fetched =
            self.fetch().inspect_err(|error| _ = self.state.replace(ReadState::Failed(error.to_string())))?;
        if core.is_training_data() {
            core.job.usage().note_sharded_data();
        }
        // A loop may pass over `None`, so that is no look ahead.
        if matches!(&fetched, Fetched::Samples(items) if items.is_empty()) {
            return Ok(None);
        }
        if core.is_training_data() {
            look_ahead.note_batch(core);
        }
        let device = core.device();
        // Only a step's end tries the batcher, so that a stream never moves the device's generator.
        if core.job.usage().is_training() || core.job.usage().is_evaluating {
            core.batching
                .try_after_step(&core.job, &device, || self.first_items(core.settings.get().batch_size));
        }
        Ok(Some(core.batching.finish(fetched, &device)))
    }

    /// So many items, read anew because items need not be `Clone`. The shards' own readers report any error.
    fn first_items(&self, count: usize) -> Vec<I> {
        let id = ShardId { shard: 0, shards: 1, seed: None, epoch: 0 };
        let mut buffer = ShuffleBuffer::start(self.stream.clone(), id, Cursor::default(), 1, 1).ok();
        let items = std::iter::from_fn(|| buffer.as_mut()?.take(0).ok()?).take(count);
        self.augmenting(items.collect())()
    }

    pub(in crate::data) fn trial_samples(&self, count: usize) -> Result<Vec<I>> {
        let once = || Some(self.first_items(count)).filter(|items| !items.is_empty());
        let items = Vec::from_iter(std::iter::from_fn(once).flatten().take(count));
        if items.is_empty() { Err(DdpError::Data(EMPTY.into())) } else { Ok(items) }
    }

    /// The work that turns a micro-batch's items into what the batcher gets.
    fn augmenting(&self, items: Vec<(u64, I)>) -> impl FnOnce() -> Vec<I> + use<I, O> {
        let augment = self.core.augmenter(self.shuffle.get(), self.epoch());
        move || items.into_iter().map(|(identity, item)| augment(identity, item)).collect()
    }

    /// Collective at the start of a round.
    fn fetch(&self) -> Result<Fetched<I, O>> {
        let mut reading = match self.state.replace(ReadState::Waiting(None)) {
            ReadState::Reading(reading) => reading,
            ReadState::Failed(reason) => return Err(DdpError::Data(reason)),
            ReadState::Waiting(position) => Box::new(self.start(position)?),
        };
        let begins_round = reading.round.is_empty();
        if begins_round {
            self.follow_changes(&mut reading)?;
            reading.round = reading.shards.own.clone();
        }
        let number = reading.round.next().expect("every rank has a micro-batch in a round");
        // This starts the rank's clock, which must cover the wait for the round's items.
        if self.core.is_training_data() {
            self.core.announce(number, &reading.shards.own, self.multiple());
        }
        self.read_ahead(&mut reading);
        if begins_round {
            let known = reading.shards.hand_out_round().map_err(DdpError::Data)?;
            reading.assured =
                if reading.assured > 1 { reading.assured - 1 } else { self.most_rounds(known)? };
        }
        let fetched = reading.workers.take()?;
        let ends_round = reading.round.is_empty();
        let ends_epoch = ends_round && reading.assured == 0;
        self.core.note_ends(ends_round.then_some(reading.shards.rounds), ends_epoch);
        if ends_round && self.core.is_training_data() {
            self.base_steps.set(self.base_steps.get() + self.multiple() as u64);
        }
        if ends_epoch {
            self.epoch.set(self.epoch() + 1);
        } else {
            self.state.replace(ReadState::Reading(reading));
        }
        Ok(fetched)
    }

    fn read_ahead(&self, Reading { shards, workers, .. }: &mut Reading<I, O>) {
        while workers.have_room()
            && let Some(round) = shards.read_round()
        {
            for augment in round.into_iter().map(|items| self.augmenting(items)) {
                workers.submit(|| Ok(augment()));
            }
        }
    }

    /// Collective.
    fn start(&self, position: Option<MidEpoch>) -> Result<Reading<I, O>> {
        let new_shards = match &self.core.assigner {
            Some(assigner) => {
                let largest = self.core.growth.as_ref().map_or(1, LrScaling::largest_multiple);
                (largest * assigner.micro_batches.get()).min(self.stream.parts()).min(MOST_SHARDS)
            }
            None => self.core.job.group.world_size(),
        };
        let mut shards =
            Shards::new(self.shard_map(position.as_ref().map_or(new_shards, |position| position.shards)));
        let cursors = match position {
            // The shares may have changed since the cursors were restored.
            Some(position) if self.core.settings.get().balance => self.all_cursors(&position.cursors)?,
            Some(position) => position.cursors,
            None => BTreeMap::new(),
        };
        let workers = self.assign(&mut shards, cursors)?;
        match self.most_rounds(shards.known_rounds())? {
            0 => Err(DdpError::Data(EMPTY.into())),
            assured => Ok(Reading { shards, shares: self.shares(), workers, round: 0..0, assured }),
        }
    }

    /// If the ranks' shares or the batch have changed, moves shards to the ranks that now need them. Batches that were made
    /// for other shares or another device are read again. Collective.
    fn follow_changes(&self, reading: &mut Reading<I, O>) -> Result<()> {
        let shares = self.shares();
        let device = self.core.workers_device();
        let map = self.shard_map(reading.shards.map.shards);
        if shares != reading.shares || map.items != reading.shards.map.items {
            if std::mem::replace(&mut reading.shards.map, map).items != map.items {
                // Larger rounds use up the items sooner.
                reading.assured = 0;
            }
            reading.shares = shares;
            let cursors = self.all_cursors(&reading.shards.cursors())?;
            reading.workers = self.assign(&mut reading.shards, cursors)?;
        } else if reading.workers.device.is_some() && !reading.workers.batch_on(&device) {
            let cursors = reading.shards.cursors();
            reading.workers = self.assign(&mut reading.shards, cursors)?;
        }
        reading.workers.device = device;
        Ok(())
    }

    /// Collective.
    fn all_cursors(&self, own: &BTreeMap<usize, Cursor>) -> Result<BTreeMap<usize, Cursor>> {
        Ok(self.core.job.exchange("cursors of a stream")?.all_gather(own)?.into_iter().flatten().collect())
    }

    /// Gives this rank the shards of its micro-batches, and new workers for them. A shard that has no cursor starts at its
    /// beginning.
    fn assign(
        &self,
        shards: &mut Shards<(u64, I)>,
        mut cursors: BTreeMap<usize, Cursor>,
    ) -> Result<Workers<I, O>> {
        let core = &self.core;
        let buffer = self.config.buffer;
        let count = shards.map.shards;
        let capacity = match core.assigner {
            Some(_) => (buffer / count).max(core.settings.get().batch_size),
            None => (buffer.saturating_mul(core.job.group.world_size()) / count).clamp(1, buffer),
        };
        let ahead = (2 * self.multiple() * self.step_size().entries).div_ceil(count).min(MOST_AHEAD);
        let start = |shard| {
            let id = ShardId { shard, shards: count, seed: self.shuffle.get(), epoch: self.epoch() };
            let cursor = cursors.remove(&shard).unwrap_or_default();
            ShuffleBuffer::start(self.stream.clone(), id, cursor, capacity, ahead)
        };
        shards.assign(self.own(), start).map_err(DdpError::Data)?;
        // The shards have their own readers, so one worker would have nothing to do without an augmentation.
        let has_work = core.augmentation.is_some() || core.settings.get().workers > 1;
        let workers = if has_work { core.settings.get().workers } else { 0 };
        Ok(Workers::new(workers, &core.batching, core.workers_device()))
    }

    fn shard_map(&self, shards: usize) -> ShardMap {
        let ranks = self.core.job.group.world_size();
        match &self.core.assigner {
            Some(assigner) => {
                let multiple = self.multiple();
                ShardMap {
                    shards,
                    micro_batches: multiple * assigner.micro_batches.get(),
                    items: multiple * assigner.global_batch,
                }
            }
            None => {
                ShardMap { shards, micro_batches: ranks, items: ranks * self.core.settings.get().batch_size }
            }
        }
    }

    /// How many global batches the next round has.
    fn multiple(&self) -> usize {
        self.core.multiple_at(self.base_steps.get())
    }

    fn shares(&self) -> Option<Vec<usize>> {
        self.core.assigner.as_ref().map(|assigner| assigner.shares(self.multiple()))
    }

    /// The numbers of this rank's micro-batches in the next round.
    fn own(&self) -> Range<usize> {
        let rank = self.core.job.group.rank();
        self.core.assigner.as_ref().map_or(rank..rank + 1, |assigner| assigner.own(self.multiple()))
    }

    fn step_size(&self) -> StepSize {
        let entries = self.shard_map(1).items / self.multiple() * self.core.settings.get().accumulation;
        StepSize {
            ranks: self.core.job.group.world_size(),
            entries,
            mean_samples: None,
            fitted_size: self.core.fitted_size(),
        }
    }

    /// The most rounds that any rank is sure to have items for. Collective.
    fn most_rounds(&self, own: usize) -> Result<usize> {
        Ok(self.core.job.merge("next batches of a stream", &Most(own))?.0)
    }

    fn restore_from(&self, writers: usize, read: ReadRank) -> Result<(), String> {
        let Saved { stream, shuffle, epoch, within, sources, step, base_steps } =
            Saved::of_rank(self.core.job.group.rank() % writers, read)?;
        self.core.check_sources(&sources)?;
        let own = describe(&*self.stream);
        if stream != own {
            return Err(format!("its stream had {stream}, and this one has {own}"));
        }
        self.core.keep_fitted_size(step);
        self.core.check_growth(base_steps.is_some(), step, self.step_size())?;
        if self.core.growth.is_some() && base_steps.is_none() {
            return Err(
                "its batch did not grow, and a stream's can do so only from the start of a run".into()
            );
        }
        self.base_steps.set(base_steps.unwrap_or(0));
        let own_shards = |position: MidEpoch| {
            let wanted = self.shard_map(position.shards).shards_for(&self.own());
            position.of_shards(wanted, writers, read)
        };
        self.state.replace(ReadState::Waiting(within.map(own_shards).transpose()?));
        self.shuffle.set(shuffle);
        self.untrained_since.set(None);
        self.epoch.set(epoch);
        self.core.warn_if_resized(step, self.step_size());
        Ok(())
    }
}

impl<I: Send + 'static, O: Send + 'static> Resumable for StreamLoader<I, O> {
    fn save(&self) -> Result<Vec<u8>, String> {
        let within = match &*self.state.borrow() {
            ReadState::Waiting(position) => position.clone(),
            ReadState::Reading(reading) => {
                Some(MidEpoch { shards: reading.shards.map.shards, cursors: reading.shards.cursors() })
            }
            ReadState::Failed(reason) => return Err(reason.clone()),
        };
        let saved = Saved {
            stream: describe(&*self.stream),
            shuffle: self.shuffle.get(),
            epoch: self.epoch(),
            within,
            sources: self.core.sources.clone(),
            step: Some(self.step_size()),
            base_steps: self.core.growth.as_ref().map(|_| self.base_steps.get()),
        };
        serde_json::to_vec(&saved).map_err(|error| error.to_string())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        self.restore_in_place(saved)
    }

    fn per_rank(&self) -> PerRank {
        PerRank::Always
    }
}

impl<I: Send + 'static, O: Send + 'static> Checkpointed for StreamLoader<I, O> {
    fn restore_in_place(&self, saved: &[u8]) -> Result<(), String> {
        let own = self.core.job.group.rank();
        let lacking = "it is partway through an epoch, and this rank now needs positions that other ranks have saved: \
                       give the loader itself to a run or a checkpointer, which has them all";
        let read = |rank| if rank == own { Ok(saved.to_vec()) } else { Err(lacking.into()) };
        self.restore_from(self.core.job.group.world_size(), &read)
    }

    fn restore_from_ranks(&self, writers: usize, read: ReadRank) -> Option<Result<(), String>> {
        Some(self.restore_from(writers, read))
    }

    fn data_position(&self) -> Option<DataPosition> {
        self.core.data_position(self.epoch(), self.base_steps.get(), None, self.step_size())
    }

    fn coming_steps(&self) -> Option<ComingSteps> {
        Some(Box::new(self.core.growth.as_ref()?.multiples(self.base_steps.get())))
    }

    fn rewind_if_untrained(&self) {
        if self.untrained_since.get().is_some_and(|since| self.core.job.usage().is_idle_since(since)) {
            self.rewind();
        }
    }
}
