//! One pass over a loader.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Device;

use super::loader::Read;
use super::place::Pass;
use super::position::Position;
use super::prefetch::Prefetch;
use super::{Dealer, LookAhead, Remainder, ShardedLoader};
use crate::error::{DdpError, Result};
use crate::job::Job;
use crate::job::clock::{self, Activity};

const MOVED: &str = "the loader was moved during this pass, by `set_epoch` or by the `init` of a run or of \
    checkpoints: call `iter` after those";
const PANICKED: &str = "the dataset, the augmentation or the batcher panicked";

/// One epoch of a [`ShardedLoader`]. The loader does not move until a batch is taken.
///
/// Its length is this rank's. If ranks are [balanced](crate::ShardedLoaderConfig::with_balance), it holds only as long
/// as their shares do.
pub struct Batches<'a, I, O> {
    loader: &'a ShardedLoader<I, O>,
    from: Position,
    /// The loader's count of moves when `from` was read.
    moves: u64,
    /// The most rounds that the program has asked for.
    most: usize,
    /// Reading starts when the first batch is taken.
    reading: Option<Reading<I, O>>,
    /// The round of the next batch, and how many batches that round has given.
    next: usize,
    within: usize,
    count: usize,
    /// The rounds that the epoch has left, if it is not cut short.
    whole: usize,
    /// Set when the first batch is taken. A training loader that is read inside an evaluation has none, and so does
    /// not move.
    pass: Option<Arc<Pass>>,
    look_ahead: LookAhead,
}

/// The batches that are read ahead: those with this rank's `own` numbers, in order.
struct Reading<I, O> {
    read: Read<I>,
    own: Range<usize>,
    /// The device that the workers batch on, if they do.
    device: Option<Device>,
    batches: Prefetch<Result<Fetched<I, O>>>,
}

enum Fetched<I, O> {
    Samples(Vec<I>),
    Batch(O),
}

/// Burn's `==` looks only at the hardware.
fn with_context(device: &Device) -> impl PartialEq {
    (device, device.gradient_checkpointing_strategy())
}

impl<'a, I: Send + Sync + Clone + 'static, O: Send + 'static> Batches<'a, I, O> {
    pub(super) fn new(loader: &'a ShardedLoader<I, O>) -> Self {
        let from = loader.place.borrow().next_start();
        let rounds = loader.rounds();
        let whole = rounds.own_after(from.offset);
        let limit =
            from.end.map_or(usize::MAX, |end| end.saturating_sub(from.offset).div_ceil(rounds.stride()));
        let moves = loader.place.borrow().moves;
        Self {
            loader,
            from,
            moves,
            most: usize::MAX,
            reading: None,
            next: 0,
            within: 0,
            count: whole.min(limit),
            whole,
            pass: None,
            look_ahead: LookAhead::default(),
        }
    }

    /// Ends the epoch after `batches` more, or under a global batch after so many steps. A checkpoint knows of that
    /// end, so a resumed run has the same batches.
    ///
    /// To stop within an epoch and resume there, leave the loop with `break`.
    #[must_use]
    pub fn take(mut self, batches: usize) -> Self {
        self.most = self.most.min(self.next.saturating_add(batches));
        self.count = self.count.min(self.most);
        self
    }

    /// How many batches are left. It reads none, and does not move the loader.
    pub fn count(self) -> usize {
        self.len()
    }

    /// The numbers of this rank's batches in the round of the next batch.
    fn own(&self) -> Range<usize> {
        match &self.reading {
            Some(reading) if self.within > 0 => reading.own.clone(),
            _ => self.loader.dealer.as_ref().map_or(0..1, Dealer::own),
        }
    }

    fn device(&self) -> Device {
        self.loader.device.clone().unwrap_or_else(|| Job::of(&self.loader.group).training_device())
    }

    /// The device that the workers may batch on, if any.
    fn workers_device(&self) -> Option<Device> {
        let ShardedLoader { config, batching, .. } = self.loader;
        Some(self.device())
            .filter(|device| config.batches_on_workers() && batching.may_run_on_workers(device))
    }

    /// Starts at the next batch.
    fn read_ahead(&self, read: Read<I>, own: Range<usize>) -> Reading<I, O> {
        let device = self.workers_device();
        let first = self.next * own.len() + self.within;
        let job = {
            let (read, own, device) = (read.clone(), own.clone(), device.clone());
            let batcher = self.loader.batching.batcher.clone();
            move |batch: usize| {
                let samples = read(batch / own.len(), own.start + batch % own.len())?;
                Ok(match &device {
                    Some(device) => Fetched::Batch(batcher.batch(samples, device)),
                    None => Fetched::Samples(samples),
                })
            }
        };
        let batches = Prefetch::start(first..self.count * own.len(), self.loader.config.workers, job);
        Reading { read, own, device, batches }
    }

    fn begin(&mut self) {
        let loader = self.loader;
        let is_for_training = loader.config.remainder != Remainder::Exact;
        self.reading = Some(self.read_ahead(loader.reader(self.from), self.own()));
        if is_for_training && loader.usage.is_evaluating() {
            return;
        }
        self.pass = Some(loader.place.borrow().begin_pass(self.from));
        if is_for_training {
            loader.usage.note_sharded_data();
            loader.usage.note_epoch(loader.number, self.from.epoch);
        }
        if self.whole == 0 {
            self.advance_loader();
        }
    }

    fn advance_loader(&self) {
        let (loader, Some(pass)) = (self.loader, &self.pass) else { return };
        let rounds = loader.rounds();
        let is_last = self.next == self.count;
        loader.ends_step.set(is_last || (self.within == 0 && self.next.is_multiple_of(rounds.in_a_step())));
        loader.ends_epoch.set(is_last);
        let offset_after = |count: usize| self.from.offset + count * rounds.stride();
        let end = (self.count < self.whole).then(|| offset_after(self.count));
        let position = match is_last {
            true => Position::start_of(self.from.epoch + 1),
            false => Position { offset: offset_after(self.next), end, ..self.from },
        };
        loader.place.borrow_mut().advance(pass, position, self.next == self.whole);
    }

    /// Moves on to the next batch. `None` means that a worker panicked.
    fn fetch(&mut self, mut reading: Reading<I, O>, own: Range<usize>) -> Option<Result<Fetched<I, O>>> {
        let loader = self.loader;
        let device = self.workers_device();
        if reading.own != own
            || reading.device.as_ref().map(with_context) != device.as_ref().map(with_context)
        {
            reading = self.read_ahead(reading.read, own.clone());
        }
        let is_for_training = self.pass.is_some() && loader.config.remainder != Remainder::Exact;
        if let (Some(dealer), true) = (&loader.dealer, is_for_training) {
            dealer.hand_out(own.start + self.within, own.clone());
        }
        let fetched = reading.batches.take(self.next * own.len() + self.within);
        self.reading = Some(reading);
        self.within = (self.within + 1) % own.len();
        self.next += usize::from(self.within == 0);
        self.advance_loader();
        if is_for_training {
            self.look_ahead.note_batch(&loader.usage, loader.dealer.is_some(), loader.ends_step());
        }
        fetched
    }

    /// Runs the batcher, unless a worker has.
    fn finish(&self, fetched: Fetched<I, O>, is_first: bool) -> O {
        let ShardedLoader { config, batching, usage, .. } = self.loader;
        let device = self.device();
        let is_training = usage.is_training();
        if let (Fetched::Samples(samples), true) = (&fetched, is_training && config.batches_on_workers()) {
            batching.try_after_step(usage, samples, &device);
        }
        let batch = || match fetched {
            Fetched::Samples(samples) => batching.batcher.batch(samples, &device),
            Fetched::Batch(batch) => batch,
        };
        if is_first && !is_training { batching.try_now(&device, batch) } else { batch() }
    }

    fn take_next(&mut self) -> Option<Result<O>> {
        if self.moves != self.loader.place.borrow().moves {
            if self.reading.is_some() {
                let had_more = std::mem::replace(&mut self.next, self.count) < self.count;
                return had_more.then(|| Err(DdpError::Data(MOVED.into())));
            }
            *self = Self::new(self.loader).take(self.most);
        }
        if self.reading.is_none() && (self.count > 0 || self.whole == 0) {
            self.begin();
        }
        let own = self.own();
        let reading = self.reading.take_if(|_| self.next < self.count)?;
        let is_first = self.next == 0 && self.within == 0;
        let fetched = self.fetch(reading, own).unwrap_or_else(|| Err(DdpError::Data(PANICKED.into())));
        Some(fetched.map(|fetched| self.finish(fetched, is_first)))
    }
}

impl<I: Send + Sync + Clone + 'static, O: Send + 'static> Iterator for Batches<'_, I, O> {
    type Item = Result<O>;

    fn next(&mut self) -> Option<Result<O>> {
        clock::during(&self.loader.group, Activity::Data, || self.take_next())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = ((self.count - self.next) * self.own().len()).saturating_sub(self.within);
        (left, Some(left))
    }
}

impl<I: Send + Sync + Clone + 'static, O: Send + 'static> ExactSizeIterator for Batches<'_, I, O> {}
