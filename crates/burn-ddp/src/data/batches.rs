//! The iterator over one epoch of a dataset.

use std::ops::Range;
use std::sync::Arc;

use super::ShardedLoader;
use super::common::LookAhead;
use super::loader::Read;
use super::position::{Iteration, Position};
use super::workers::{Fetched, Workers};
use crate::error::{DdpError, Result};
use crate::job::clock::{self, Activity};

const MOVED: &str = "the loader was moved during this epoch, by `set_epoch` or by the `init` of a run or of \
    checkpoints: call `iter` after those";

/// One epoch of a [`ShardedLoader`]. The loader does not move until a batch is taken.
///
/// Its length is this rank's. If ranks are [balanced](crate::ShardedLoaderConfig::with_balance), it holds only as long
/// as their shares do.
pub struct Batches<'a, I, O> {
    loader: &'a ShardedLoader<I, O>,
    from: Position,
    /// The loader's count of moves when `from` was read.
    moves: u64,
    /// The most steps, or without a global batch rounds, that the program has asked for.
    most: usize,
    /// How many of those have been handed out.
    taken: usize,
    /// Under a batch that grows, the batches that are left if ranks share them evenly.
    left: Option<usize>,
    /// As in [`Position`], before the next batch.
    base_steps: u64,
    /// Reading starts when the first batch is taken.
    reading: Option<Reading<I, O>>,
    /// The first round of the next batch's step, and how many batches that step has given.
    next: usize,
    within: usize,
    count: usize,
    /// The rounds that the epoch has left, if it is not cut short.
    whole: usize,
    /// Set when the first batch is taken. A training loader that is read inside an evaluation has none, and so does
    /// not move.
    iteration: Option<Arc<Iteration>>,
    look_ahead: LookAhead,
    in_hand: Option<Arc<()>>,
}

/// The batches that are read ahead: those with this rank's `own` numbers, in order.
struct Reading<I, O> {
    read: Read<I>,
    own: Range<usize>,
    /// The rounds in a step.
    multiple: usize,
    /// The round that it began with, and the batches that have gone to the workers since. Those are counted as if all
    /// steps were like that round's.
    first: usize,
    submitted: usize,
    workers: Workers<I, O>,
}

impl<'a, I: Send + Sync + Clone + 'static, O: Send + 'static> Batches<'a, I, O> {
    pub(super) fn new(loader: &'a ShardedLoader<I, O>) -> Self {
        let from = loader.tracker.borrow().next_start();
        let rounds = loader.rounds();
        let whole = rounds.own_after(from.offset);
        let limit =
            from.end.map_or(usize::MAX, |end| end.saturating_sub(from.offset).div_ceil(rounds.stride()));
        let moves = loader.tracker.borrow().moves;
        let batches = Self {
            loader,
            from,
            moves,
            most: usize::MAX,
            taken: 0,
            left: None,
            base_steps: from.base_steps,
            reading: None,
            next: 0,
            within: 0,
            count: whole.min(limit),
            whole,
            iteration: None,
            look_ahead: LookAhead::default(),
            in_hand: None,
        };
        batches.take(usize::MAX)
    }

    /// Ends the epoch after `batches` more, or under a global batch after so many steps. A checkpoint knows of that
    /// end, so a resumed run has the same batches.
    ///
    /// To stop within an epoch and resume there, leave the loop with `break`.
    #[must_use]
    pub fn take(mut self, batches: usize) -> Self {
        self.most = self.most.min(self.taken.saturating_add(batches));
        let core = &self.loader.core;
        let Some((schedule, assigner)) = core.growth.as_ref().zip(core.assigner.as_ref()) else {
            self.count = self.count.min(self.most);
            return self;
        };
        let (mut end, mut left) = (self.next, 0);
        for multiple in schedule.multiples(self.base_steps).take(self.most - self.taken) {
            let multiple = multiple.min(self.count.saturating_sub(end));
            if multiple == 0 {
                break;
            }
            end += multiple;
            left += assigner.even_share(multiple);
        }
        self.count = end;
        self.left = Some(left.saturating_sub(self.within));
        self
    }

    /// How many batches are left. It reads none, and does not move the loader.
    pub fn count(self) -> usize {
        self.len()
    }

    /// The rounds in the step of the next batch.
    fn multiple(&self) -> usize {
        self.loader.core.multiple_at(self.base_steps).min(self.count.saturating_sub(self.next)).max(1)
    }

    /// The numbers of this rank's batches in that step.
    fn own(&self) -> Range<usize> {
        match &self.reading {
            Some(reading) if self.within > 0 => reading.own.clone(),
            _ => self.loader.core.assigner.as_ref().map_or(0..1, |assigner| assigner.own(self.multiple())),
        }
    }

    /// Starts at the next batch.
    fn start_reading(&self, read: Read<I>, own: Range<usize>) -> Reading<I, O> {
        let core = &self.loader.core;
        let workers = Workers::new(core.settings.get().workers, &core.batching, core.workers_device());
        Reading { read, multiple: self.multiple(), first: self.next, submitted: self.within, own, workers }
    }

    fn begin(&mut self) {
        let ShardedLoader { core, tracker, number, .. } = self.loader;
        self.reading = Some(self.start_reading(self.loader.reader(self.from), self.own()));
        if core.is_training_data() {
            core.job.usage().note_sharded_data();
            core.job.note_epoch(*number, self.from.epoch);
        } else if !core.settings.get().is_for_evaluation {
            return;
        }
        self.iteration = Some(tracker.borrow().begin_iteration(self.from));
        if self.whole == 0 {
            self.advance_loader();
        }
    }

    fn advance_loader(&self) {
        let Some(iteration) = &self.iteration else { return };
        let is_last = self.next == self.count;
        self.loader.core.note_ends((self.within == 0).then_some(self.next), is_last);
        let offset_after = |count: usize| self.from.offset + count * self.loader.rounds().stride();
        let end = (self.count < self.whole).then(|| offset_after(self.count));
        let position =
            Position { offset: offset_after(self.next), end, base_steps: self.base_steps, ..self.from };
        let position = if is_last { position.at_start_of(self.from.epoch + 1) } else { position };
        self.loader.tracker.borrow_mut().advance(iteration, position, self.next == self.whole);
    }

    /// Moves on to the next batch, which is one of this rank's `own`.
    fn fetch(&mut self, mut reading: Reading<I, O>, own: Range<usize>) -> Result<Fetched<I, O>> {
        let core = &self.loader.core;
        let is_for_training = self.iteration.is_some() && !core.settings.get().is_for_evaluation;
        if is_for_training {
            self.in_hand = core.announce(own.start + self.within, &own, reading.multiple);
            core.growth.iter().for_each(|schedule| schedule.note_step(self.base_steps, reading.multiple));
        }
        let Reading { multiple, first, .. } = reading;
        let in_round = core.assigner.as_ref().map_or(1, |assigner| assigner.micro_batches.get());
        while reading.submitted < (self.count - first) / multiple * own.len() && reading.workers.have_room() {
            let read = reading.read.clone();
            // A spare micro-batch is a copy of a real one.
            let number = (own.start + reading.submitted % own.len()) % (multiple * in_round);
            let round = first + reading.submitted / own.len() * multiple + number / in_round;
            reading.workers.submit(move || read(round, number % in_round));
            reading.submitted += 1;
        }
        let fetched = reading.workers.take();
        self.reading = Some(reading);
        self.left = self.left.map(|left| left.saturating_sub(1));
        self.within = (self.within + 1) % own.len();
        if self.within == 0 {
            self.next += multiple;
            self.taken += 1;
            self.base_steps += core.multiple_at(self.base_steps) as u64;
        }
        self.advance_loader();
        if is_for_training {
            self.look_ahead.note_batch(core);
        }
        fetched
    }

    fn finish(&self, fetched: Fetched<I, O>, is_first: bool) -> O {
        let core = &self.loader.core;
        let device = core.device();
        let is_training = core.job.usage().is_training();
        if is_first && !is_training {
            return core.batching.finish_and_try(fetched, &device);
        }
        if is_training && let Fetched::Samples(samples) = &fetched {
            core.batching.try_after_step(&core.job, &device, || samples.clone());
        }
        core.batching.finish(fetched, &device)
    }

    fn take_next(&mut self) -> Option<Result<O>> {
        if self.moves != self.loader.tracker.borrow().moves {
            if self.reading.is_some() {
                let had_more = std::mem::replace(&mut self.next, self.count) < self.count;
                return had_more.then(|| Err(DdpError::Data(MOVED.into())));
            }
            *self = Self::new(self.loader).take(self.most);
        }
        if self.reading.is_none() && (self.count > 0 || self.whole == 0) {
            self.begin();
        }
        if self.next >= self.count {
            return None;
        }
        let own = self.own();
        let mut reading = self.reading.take()?;
        if (&reading.own, reading.multiple) != (&own, self.multiple())
            || !reading.workers.batch_on(&self.loader.core.workers_device())
        {
            reading = self.start_reading(reading.read, own.clone());
        }
        let is_first = self.next == 0 && self.within == 0;
        Some(self.fetch(reading, own).map(|fetched| self.finish(fetched, is_first)))
    }
}

impl<I: Send + Sync + Clone + 'static, O: Send + 'static> Iterator for Batches<'_, I, O> {
    type Item = Result<O>;

    fn next(&mut self) -> Option<Result<O>> {
        clock::during(&self.loader.core.job.group, Activity::Data, || self.take_next())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = match self.left {
            Some(left) if self.next < self.count => left.max(1),
            _ => ((self.count - self.next) * self.own().len()).saturating_sub(self.within),
        };
        (left, Some(left))
    }
}

impl<I: Send + Sync + Clone + 'static, O: Send + 'static> ExactSizeIterator for Batches<'_, I, O> {}
