//! Gives all ranks equally many steps of a stream, of which none knows how long its share is.
//!
//! A micro-batch whose share has run out is `None`. Unlike padding, dropping or having every rank read everything, that
//! repeats and loses no item, and only ranks that share a part or a lane read the same bytes.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_optim::BatchPlan;
use serde::{Deserialize, Serialize};

use super::config::{EMPTY, describe};
use super::lanes::{Lanes, Wiring};
use super::reader::Assignment;
use super::saved::{Partway, Saved};
use super::shuffler::{Cursor, Shuffler};
use super::{Stream, StreamLoaderConfig};
use crate::comm::Merge;
use crate::data::{Dealer, LookAhead, Source, StepSize, check_unchanged};
use crate::error::Result;
use crate::extra::{Checkpointed, DataPosition, ReadRank};
use crate::job::clock::{self, Activity};
use crate::job::{Job, Usage};
use crate::{DdpError, PerRank, Resumable};

/// The most items that a lane reads ahead. The channel allocates all its slots at once, so it needs a limit.
const MOST_AHEAD: usize = 1 << 16;
/// Under a global batch one rank may have all the lanes, and each has a thread and an open file.
const MOST_LANES: usize = 256;

enum State<I> {
    /// At an epoch's start, or at the place that a checkpoint gave.
    Waiting(Option<Partway>),
    Reading(Reading<I>),
    Failed(String),
}

struct Reading<I> {
    lanes: Lanes<I>,
    /// Under a global batch, the ranks' shares that the lanes were assigned by.
    shares: Option<Vec<usize>>,
    /// This rank's micro-batches that are left of the round.
    round: VecDeque<Vec<I>>,
    /// The rounds since reading began.
    rounds: usize,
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
/// All ranks get equally many steps. A micro-batch whose share has run out is `None`:
///
/// ```
/// # use burn::{data::dataloader::batcher::Batcher, nn::LinearConfig, optim::SgdConfig, prelude::*};
/// # use burn_ddp::{MicroBatch, Stream, StreamLoaderConfig, TextLines};
/// # struct Column;
/// # impl Batcher<f32, Tensor<2>> for Column {
/// #     fn batch(&self, items: Vec<f32>, device: &Device) -> Tensor<2> {
/// #         Tensor::<1>::from_data(&items[..], device).unsqueeze_dim(1)
/// #     }
/// # }
/// # let group = burn_ddp::GroupConfig::new().init()?;
/// # let model = LinearConfig::new(1, 1).init(&group.device().autodiff());
/// # let mut replica = burn_ddp::DdpConfig::new().init(&group, model, SgdConfig::new().init())?;
/// let lengths = TextLines::new(["LICENSE-MIT", "LICENSE-APACHE"])?.map(|line| line.len() as f32);
/// let loader = StreamLoaderConfig::new(32).with_shuffle(0).init(&group, lengths, Column)?;
/// for batch in loader.iter() {
///     let loss = batch?.map_or(MicroBatch::empty(), |x: Tensor<2>| {
///         (replica.model().forward(x.clone()).square().mean(), x.dims()[0]).into()
///     });
///     replica.step(1e-5, loss)?;
/// }
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
pub struct StreamLoader<I, O> {
    config: StreamLoaderConfig,
    /// Under a global batch.
    dealer: Option<Dealer>,
    stream: Arc<dyn Stream<Item = I>>,
    sources: Vec<Source>,
    /// How many micro-batches this rank had trained on when the loader was built. `None` after a resume.
    untrained_since: Cell<Option<u64>>,
    /// It takes the place of the config's, because a checkpoint can change it.
    shuffle: Cell<Option<u64>>,
    batcher: Box<dyn Batcher<I, O>>,
    group: Group,
    device: Option<Device>,
    epoch: Cell<u64>,
    state: RefCell<State<I>>,
    ends_step: Cell<bool>,
    ends_epoch: Cell<bool>,
}

impl<I, O> std::fmt::Debug for StreamLoader<I, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "StreamLoader({:?}, epoch {})", self.config, self.epoch.get())
    }
}

impl<I: Send + 'static, O> StreamLoader<I, O> {
    pub(super) fn new(
        config: StreamLoaderConfig,
        group: &Group,
        dealer: Option<Dealer>,
        stream: Arc<dyn Stream<Item = I>>,
        batcher: Box<dyn Batcher<I, O>>,
    ) -> Self {
        Self {
            dealer,
            sources: stream.sources(),
            untrained_since: Cell::new(Some(Usage::of(group).micro_batches())),
            shuffle: Cell::new(config.shuffle),
            stream,
            batcher,
            group: group.clone(),
            device: config.evaluation.then(|| group.device()),
            config,
            epoch: Cell::new(0),
            state: RefCell::new(State::Waiting(None)),
            ends_step: Cell::new(true),
            ends_epoch: Cell::new(false),
        }
    }

    /// Sets the device that the batcher gets. Default: the one that the group's replica trains on.
    #[must_use]
    pub fn with_device(mut self, device: Device) -> Self {
        self.device = Some(device);
        self
    }

    /// The global batch, for a schedule that counts in steps.
    pub fn plan(&self) -> BatchPlan {
        BatchPlan::without_epochs(self.step_size().entries)
    }

    /// The number of epochs whose last batch has been handed out.
    pub fn epoch(&self) -> u64 {
        self.epoch.get()
    }

    /// Whether the batch just handed out is the last of its step.
    pub fn ends_step(&self) -> bool {
        self.ends_step.get()
    }

    /// Whether the batch just handed out is the last of its epoch.
    pub fn ends_epoch(&self) -> bool {
        self.ends_epoch.get()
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

    /// The same for epoch after epoch, without end. [`Run::batches`](crate::Run::batches) ends them.
    pub fn cycle(&self) -> impl Iterator<Item = Result<Option<O>>> {
        crate::data::Cycle::new(self.batches(|| true))
    }

    fn rewind(&self) {
        self.epoch.set(0);
        self.state.replace(State::Waiting(None));
    }

    /// Gives batches while `goes_on` says so. It ends after an error.
    fn batches(&self, mut goes_on: impl FnMut() -> bool) -> impl Iterator<Item = Result<Option<O>>> {
        let mut has_failed = false;
        let mut look_ahead = LookAhead::default();
        std::iter::from_fn(move || {
            let next = || clock::during(&self.group, Activity::Data, || self.next_batch(&mut look_ahead));
            (!has_failed && goes_on()).then(next).inspect(|batch| has_failed = batch.is_err())
        })
    }

    fn next_batch(&self, look_ahead: &mut LookAhead) -> Result<Option<O>> {
        let items = self
            .next_items()
            .inspect_err(|error| _ = self.state.replace(State::Failed(error.to_string())))?;
        let usage = Usage::of(&self.group);
        if !self.config.evaluation && !usage.is_evaluating() {
            usage.note_sharded_data();
            // A loop may pass over `None`.
            if !items.is_empty() {
                look_ahead.note_batch(&usage, self.dealer.is_some(), self.ends_step());
            }
        }
        let device = self.device.clone().unwrap_or_else(|| Job::of(&self.group).training_device());
        Ok((!items.is_empty()).then(|| self.batcher.batch(items, &device)))
    }

    fn next_items(&self) -> Result<Vec<I>> {
        let mut reading = match self.state.replace(State::Waiting(None)) {
            State::Reading(reading) => reading,
            State::Failed(reason) => return Err(DdpError::Data(reason)),
            State::Waiting(partway) => self.start(partway)?,
        };
        if reading.round.is_empty() {
            self.begin_round(&mut reading)?;
        } else {
            self.hand_out(reading.lanes.own.end - reading.round.len(), &reading);
        }
        let items = reading.round.pop_front().expect("every rank has a micro-batch in a round");
        let ends_round = reading.round.is_empty();
        let ends_epoch = ends_round && reading.assured == 0;
        self.ends_epoch.set(ends_epoch);
        self.ends_step
            .set(ends_epoch || (ends_round && reading.rounds.is_multiple_of(self.config.accumulation)));
        match ends_epoch {
            true => self.epoch.set(self.epoch() + 1),
            false => *self.state.borrow_mut() = State::Reading(reading),
        }
        Ok(items)
    }

    /// Collective.
    fn begin_round(&self, reading: &mut Reading<I>) -> Result<()> {
        self.hand_over_lanes(reading)?;
        // This starts the rank's clock, which must cover the wait for the round's items.
        self.hand_out(reading.lanes.own.start, reading);
        reading.round = reading.lanes.take_round().map_err(DdpError::Data)?;
        reading.rounds += 1;
        reading.assured = match reading.assured {
            2.. => reading.assured - 1,
            _ => self.most_rounds(&reading.lanes)?,
        };
        Ok(())
    }

    /// Under a global batch, tells the step that micro-batch `number` comes next.
    fn hand_out(&self, number: usize, reading: &Reading<I>) {
        if let Some(dealer) = self.dealer.as_ref().filter(|_| !Usage::of(&self.group).is_evaluating()) {
            dealer.hand_out(number, reading.lanes.own.clone());
        }
    }

    /// Collective.
    fn start(&self, partway: Option<Partway>) -> Result<Reading<I>> {
        let new_lanes = match &self.dealer {
            Some(dealer) => dealer.micro_batches.min(self.stream.parts()).min(MOST_LANES),
            None => self.group.world_size(),
        };
        let mut lanes = Lanes::new(self.wiring(partway.as_ref().map_or(new_lanes, |partway| partway.lanes)));
        let cursors = match partway {
            // The shares may have changed since the places were restored.
            Some(partway) if self.config.balance => self.all_cursors(&partway.cursors)?,
            Some(partway) => partway.cursors,
            None => BTreeMap::new(),
        };
        self.assign(&mut lanes, cursors)?;
        let shares = self.dealer.as_ref().map(Dealer::shares);
        match self.most_rounds(&lanes)? {
            0 => Err(DdpError::Data(EMPTY.into())),
            assured => Ok(Reading { lanes, shares, round: VecDeque::new(), rounds: 0, assured }),
        }
    }

    /// If the ranks' shares have changed, moves lanes to the ranks that now need them. Collective.
    fn hand_over_lanes(&self, reading: &mut Reading<I>) -> Result<()> {
        let shares = self.dealer.as_ref().map(Dealer::shares);
        if shares != reading.shares {
            reading.shares = shares;
            let cursors = self.all_cursors(&reading.lanes.cursors())?;
            self.assign(&mut reading.lanes, cursors)?;
        }
        Ok(())
    }

    /// Collective.
    fn all_cursors(&self, own: &BTreeMap<usize, Cursor>) -> Result<BTreeMap<usize, Cursor>> {
        Ok(Job::of(&self.group).exchange("places in a stream", own)?.into_iter().flatten().collect())
    }

    /// Gives this rank the lanes of its micro-batches. One that has no cursor starts at its beginning.
    fn assign(&self, lanes: &mut Lanes<I>, mut cursors: BTreeMap<usize, Cursor>) -> Result<()> {
        let StreamLoaderConfig { batch_size, buffer, .. } = self.config;
        let count = lanes.wiring.lanes;
        let capacity = match self.dealer {
            Some(_) => (buffer / count).max(batch_size),
            None => (buffer.saturating_mul(self.group.world_size()) / count).clamp(1, buffer),
        };
        let ahead = (2 * self.step_size().entries).div_ceil(count).min(MOST_AHEAD);
        let start = |lane| {
            let share = Assignment { lane, lanes: count, seed: self.shuffle.get(), epoch: self.epoch() };
            let cursor = cursors.remove(&lane).unwrap_or_default();
            Shuffler::start(self.stream.clone(), share, cursor, capacity, ahead)
        };
        lanes.assign(self.own(), start).map_err(DdpError::Data)
    }

    fn wiring(&self, lanes: usize) -> Wiring {
        let ranks = self.group.world_size();
        match &self.dealer {
            Some(dealer) => Wiring { lanes, micro_batches: dealer.micro_batches, items: dealer.global_batch },
            None => Wiring { lanes, micro_batches: ranks, items: ranks * self.config.batch_size },
        }
    }

    /// The numbers of this rank's micro-batches in the next round.
    fn own(&self) -> Range<usize> {
        let rank = self.group.rank();
        self.dealer.as_ref().map_or(rank..rank + 1, Dealer::own)
    }

    fn step_size(&self) -> StepSize {
        let entries = self.wiring(1).items * self.config.accumulation;
        StepSize { ranks: self.group.world_size(), entries, mean_samples: None }
    }

    /// The most rounds that any rank is sure to have items for. Collective.
    fn most_rounds(&self, lanes: &Lanes<I>) -> Result<usize> {
        Ok(Job::of(&self.group).merge("next batches of a stream", &Most(lanes.known_rounds()))?.0)
    }

    fn restore_from(&self, writers: usize, read: ReadRank) -> Result<(), String> {
        let Saved { stream, shuffle, epoch, within, sources, step } =
            Saved::of_rank(self.group.rank() % writers, read)?;
        check_unchanged(&sources, &self.sources)?;
        let own = describe(&*self.stream);
        if stream != own {
            return Err(format!("its stream had {stream}, and this one has {own}"));
        }
        let own_lanes = |partway: Partway| {
            let wanted = self.wiring(partway.lanes).lanes_for(&self.own());
            partway.of_lanes(wanted, writers, read)
        };
        self.state.replace(State::Waiting(within.map(own_lanes).transpose()?));
        self.shuffle.set(shuffle);
        self.untrained_since.set(None);
        self.epoch.set(epoch);
        if !self.config.evaluation {
            self.step_size().warn_if_resized(step);
        }
        Ok(())
    }
}

impl<I: Send + 'static, O> Resumable for StreamLoader<I, O> {
    fn save(&self) -> Result<Vec<u8>, String> {
        let within = match &*self.state.borrow() {
            State::Waiting(partway) => partway.clone(),
            State::Reading(Reading { lanes, .. }) => {
                Some(Partway { lanes: lanes.wiring.lanes, cursors: lanes.cursors() })
            }
            State::Failed(reason) => return Err(reason.clone()),
        };
        let saved = Saved {
            stream: describe(&*self.stream),
            shuffle: self.shuffle.get(),
            epoch: self.epoch(),
            within,
            sources: self.sources.clone(),
            step: Some(self.step_size()),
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

impl<I: Send + 'static, O> Checkpointed for StreamLoader<I, O> {
    fn restore_in_place(&self, saved: &[u8]) -> Result<(), String> {
        let own = self.group.rank();
        let lacking = "it is partway through an epoch, and this rank now needs places that other ranks have saved: \
                       give the loader itself to a run or a checkpointer, which has them all";
        let read = |rank| if rank == own { Ok(saved.to_vec()) } else { Err(lacking.into()) };
        self.restore_from(self.group.world_size(), &read)
    }

    fn restore_from_ranks(&self, writers: usize, read: ReadRank) -> Option<Result<(), String>> {
        Some(self.restore_from(writers, read))
    }

    fn data_position(&self) -> Option<DataPosition> {
        (!self.config.evaluation).then(|| DataPosition {
            epoch: self.epoch(),
            steps: None,
            global_batch: self.step_size().samples(),
            has_global_batch: self.dealer.is_some(),
        })
    }

    fn rewind_if_untrained(&self) {
        if self.untrained_since.get().is_some_and(|since| Usage::of(&self.group).is_idle_since(since)) {
            self.rewind();
        }
    }
}
