//! Gives all ranks equally many micro-batches of a stream, of which none knows how long its share is.
//!
//! A rank whose share has run out gets `None`. Unlike padding, dropping or having every rank read everything, that
//! repeats and loses no item, and reads each byte once.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_config::{json_config, require, setters};
use burn_ddp_optim::BatchPlan;
use serde::{Deserialize, Serialize};

use super::Stream;
use super::reader::Assignment;
use super::shuffler::{Cursor, Shuffler};
use crate::comm::Merge;
use crate::data::{Source, check_sizes, check_unchanged};
use crate::error::Result;
use crate::extra::{Checkpointed, DataPosition};
use crate::job::agree;
use crate::job::clock::{self, Activity};
use crate::job::{Job, Usage};
use crate::{DdpError, PerRank, Resumable};

/// How to cut a [`Stream`] into each rank's micro-batches.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct StreamLoaderConfig {
    batch_size: usize,
    #[serde(default = "one")]
    accumulation: usize,
    #[serde(default)]
    shuffle: Option<u64>,
    #[serde(default = "default_buffer")]
    buffer: usize,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    evaluation: bool,
}
json_config!(StreamLoaderConfig);

fn one() -> usize {
    1
}

fn default_buffer() -> usize {
    10_000
}

impl StreamLoaderConfig {
    /// With `batch_size` items in one rank's micro-batch.
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, accumulation: 1, shuffle: None, buffer: default_buffer(), evaluation: false }
    }

    /// For evaluation: every [`iter`](StreamLoader::iter) starts at the first item, and batches are on the device
    /// without autodiff.
    pub fn evaluation(batch_size: usize) -> Self {
        Self { evaluation: true, ..Self::new(batch_size) }
    }

    setters! {
        /// The micro-batches in a step. Default: 1.
        with_accumulation(accumulation: usize);
        /// Shuffles the parts anew in each epoch, and the items in the buffer. Default: no.
        with_shuffle(shuffle: u64);
        /// The items that a rank holds, beside two steps' worth that are read ahead. Default: 10,000.
        with_buffer(buffer: usize);
    }

    /// Checks that all ranks have the same settings and stream. Collective.
    pub fn init<S: Stream, O>(
        &self,
        group: &Group,
        stream: S,
        batcher: impl Batcher<S::Item, O> + 'static,
    ) -> Result<StreamLoader<S::Item, O>> {
        self.validate().map_err(DdpError::Config)?;
        let mut settings = serde_json::json!(self);
        settings["stream"] = describe(&stream).into();
        agree::on_settings(group, "StreamLoaderConfig", &settings)?;
        if stream.parts() == 0 {
            return Err(DdpError::Data(EMPTY.into()));
        }
        Ok(StreamLoader {
            config: self.clone(),
            sources: stream.sources(),
            untrained_since: Cell::new(Some(Usage::of(group).micro_batches())),
            shuffle: Cell::new(self.shuffle),
            stream: Arc::new(stream),
            batcher: Box::new(batcher),
            group: group.clone(),
            device: self.evaluation.then(|| group.device()),
            epoch: Cell::new(0),
            state: RefCell::new(State::Waiting(None)),
            ends_step: Cell::new(true),
            ends_epoch: Cell::new(false),
        })
    }

    fn validate(&self) -> Result<(), String> {
        check_sizes(self.batch_size, self.accumulation)?;
        require(self.buffer > 0, "buffer", self.buffer, "at least 1")
    }
}

const EMPTY: &str = "the stream has no items";
/// The most batches that are read ahead. The channel allocates all its slots at once, so it needs a limit.
const MOST_AHEAD: usize = 1 << 16;

fn describe(stream: &(impl Stream + ?Sized)) -> String {
    format!("{} parts {}", stream.parts(), stream.fingerprint()).trim_end().into()
}

enum State<I> {
    /// At an epoch's start, or at the place that a checkpoint gave.
    Waiting(Option<Cursor>),
    Reading {
        shuffler: Shuffler<I>,
        /// The micro-batches handed out since reading began.
        handed: usize,
        /// How many more micro-batches at least one rank is known to have.
        assured: usize,
    },
    Failed(String),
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
/// All ranks get equally many micro-batches. Those of a rank whose share has run out are `None`:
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
    /// Sets the device that the batcher gets. Default: the one that the group's replica trains on.
    #[must_use]
    pub fn with_device(mut self, device: Device) -> Self {
        self.device = Some(device);
        self
    }

    /// The global batch, for a schedule that counts in steps.
    pub fn plan(&self) -> BatchPlan {
        BatchPlan::without_epochs(self.config.batch_size * self.config.accumulation * self.group.world_size())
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
        self.batches(|| true)
    }

    fn rewind(&self) {
        self.epoch.set(0);
        self.state.replace(State::Waiting(None));
    }

    /// Gives batches while `goes_on` says so. It ends after an error.
    fn batches(&self, mut goes_on: impl FnMut() -> bool) -> impl Iterator<Item = Result<Option<O>>> {
        let mut has_failed = false;
        std::iter::from_fn(move || {
            let next = || clock::during(&self.group, Activity::Data, || self.next_batch());
            (!has_failed && goes_on()).then(next).inspect(|batch| has_failed = batch.is_err())
        })
    }

    fn next_batch(&self) -> Result<Option<O>> {
        let items = self
            .next_items()
            .inspect_err(|error| _ = self.state.replace(State::Failed(error.to_string())))?;
        let device = self.device.clone().unwrap_or_else(|| Job::of(&self.group).training_device());
        Ok((!items.is_empty()).then(|| self.batcher.batch(items, &device)))
    }

    fn next_items(&self) -> Result<Vec<I>> {
        let (mut shuffler, handed, assured) = match self.state.replace(State::Waiting(None)) {
            State::Reading { shuffler, handed, assured } => (shuffler, handed, assured),
            State::Failed(reason) => return Err(DdpError::Data(reason)),
            State::Waiting(cursor) => {
                let shuffler = self.start(cursor.unwrap_or_default())?;
                match self.most_batches(&shuffler)? {
                    0 => return Err(DdpError::Data(EMPTY.into())),
                    assured => (shuffler, 0, assured),
                }
            }
        };
        let items = shuffler.take(self.config.batch_size).map_err(DdpError::Data)?;
        let handed = handed + 1;
        let assured = if assured > 1 { assured - 1 } else { self.most_batches(&shuffler)? };
        self.ends_epoch.set(assured == 0);
        self.ends_step.set(assured == 0 || handed.is_multiple_of(self.config.accumulation));
        match assured {
            0 => self.epoch.set(self.epoch() + 1),
            _ => *self.state.borrow_mut() = State::Reading { shuffler, handed, assured },
        }
        Ok(items)
    }

    fn start(&self, cursor: Cursor) -> Result<Shuffler<I>> {
        let StreamLoaderConfig { batch_size, accumulation, buffer, .. } = self.config;
        let rank = self.group.rank();
        let world_size = self.group.world_size();
        let share = Assignment { rank, world_size, seed: self.shuffle.get(), epoch: self.epoch() };
        let ahead = (2 * batch_size * accumulation).min(MOST_AHEAD);
        Shuffler::start(self.stream.clone(), share, cursor, buffer, ahead).map_err(DdpError::Data)
    }

    /// The most micro-batches that any rank is sure to have left. Collective.
    fn most_batches(&self, shuffler: &Shuffler<I>) -> Result<usize> {
        let own = Most(shuffler.known().div_ceil(self.config.batch_size));
        Ok(Job::of(&self.group).merge("next batches of a stream", &own)?.0)
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    stream: String,
    shuffle: Option<u64>,
    epoch: u64,
    /// Set within an epoch: the world size, and this rank's place in the stream.
    partway: Option<(usize, Cursor)>,
    #[serde(default)]
    sources: Vec<Source>,
}

impl<I: Send + 'static, O> Resumable for StreamLoader<I, O> {
    fn save(&self) -> Result<Vec<u8>, String> {
        let cursor = match &*self.state.borrow() {
            State::Waiting(cursor) => cursor.clone(),
            State::Reading { shuffler, .. } => Some(shuffler.cursor()),
            State::Failed(reason) => return Err(reason.clone()),
        };
        let partway = cursor.map(|cursor| (self.group.world_size(), cursor));
        let saved = Saved {
            stream: describe(&*self.stream),
            shuffle: self.shuffle.get(),
            epoch: self.epoch(),
            partway,
            sources: self.sources.clone(),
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
        let Saved { stream, shuffle, epoch, partway, sources } =
            serde_json::from_slice(saved).map_err(|_| "it is not a stream's position")?;
        check_unchanged(&sources, &self.sources)?;
        let own = describe(&*self.stream);
        if stream != own {
            return Err(format!("its stream had {stream}, and this one has {own}"));
        }
        if let Some((ranks, _)) = partway.as_ref().filter(|(ranks, _)| *ranks != self.group.world_size()) {
            return Err(format!(
                "it is partway through an epoch of a stream, in which each rank has its own place: \
                 resume on {ranks} ranks"
            ));
        }
        self.shuffle.set(shuffle);
        self.untrained_since.set(None);
        self.epoch.set(epoch);
        self.state.replace(State::Waiting(partway.map(|(_, cursor)| cursor)));
        Ok(())
    }

    fn data_position(&self) -> Option<DataPosition> {
        (!self.config.evaluation).then(|| DataPosition { epoch: self.epoch(), steps: None })
    }

    fn rewind_if_untrained(&self) {
        if self.untrained_since.get().is_some_and(|since| Usage::of(&self.group).is_idle_since(since)) {
            self.rewind();
        }
    }
}
