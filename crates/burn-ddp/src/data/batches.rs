//! One pass over a loader.

use std::ops::Range;
use std::sync::Arc;

use super::loader::Read;
use super::place::Pass;
use super::position::Position;
use super::prefetch::Prefetch;
use super::{Dealer, Remainder, ShardedLoader};
use crate::error::{DdpError, Result};
use crate::job::Job;
use crate::job::clock::{self, Activity};

const MOVED: &str = "the loader was moved during this pass, by `set_epoch` or by the `init` of a run or of \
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
    /// The most rounds that the program has asked for.
    most: usize,
    /// Reading starts when the first batch is taken.
    reading: Option<Reading<I>>,
    /// The round of the next batch, and how many batches that round has given.
    next: usize,
    within: usize,
    count: usize,
    /// The rounds that the epoch has left, if it is not cut short.
    whole: usize,
    /// Set when the first batch is taken. A training loader that is read inside an evaluation has none, and so does
    /// not move.
    pass: Option<Arc<Pass>>,
}

/// The batches that are read ahead: those with this rank's `own` numbers, from the round `first` on.
struct Reading<I> {
    read: Read<I>,
    own: Range<usize>,
    first: usize,
    items: Prefetch<Result<Vec<I>>>,
}

impl<'a, I: Send + Sync + Clone + 'static, O> Batches<'a, I, O> {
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

    fn read_ahead(&self, read: Read<I>, own: Range<usize>) -> Reading<I> {
        let first = self.next;
        let batches = (self.count - first) * own.len();
        let job = {
            let read = read.clone();
            let own = own.clone();
            move |batch: usize| read(first + batch / own.len(), own.start + batch % own.len())
        };
        Reading { items: Prefetch::start(batches, self.loader.config.workers, job), read, own, first }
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

    /// The next batch's samples. `None` means that reading them panicked.
    fn take_items(&mut self, mut reading: Reading<I>, own: Range<usize>) -> Option<Result<Vec<I>>> {
        if reading.own != own {
            reading = self.read_ahead(reading.read, own.clone());
        }
        let dealer = self.loader.dealer.as_ref().filter(|_| self.pass.is_some());
        if let Some(dealer) = dealer {
            dealer.hand_out(own.start + self.within, own.clone());
        }
        let items = reading.items.take((self.next - reading.first) * own.len() + self.within);
        self.reading = Some(reading);
        self.within = (self.within + 1) % own.len();
        self.next += usize::from(self.within == 0);
        self.advance_loader();
        items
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
        let items = self.take_items(reading, own);
        let items =
            items.unwrap_or_else(|| Err(DdpError::Data("the dataset or the augmentation panicked".into())));
        let device =
            self.loader.device.clone().unwrap_or_else(|| Job::of(&self.loader.group).training_device());
        Some(items.map(|items| self.loader.batcher.batch(items, &device)))
    }
}

impl<I: Send + Sync + Clone + 'static, O> Iterator for Batches<'_, I, O> {
    type Item = Result<O>;

    fn next(&mut self) -> Option<Result<O>> {
        clock::during(&self.loader.group, Activity::Data, || self.take_next())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = ((self.count - self.next) * self.own().len()).saturating_sub(self.within);
        (left, Some(left))
    }
}

impl<I: Send + Sync + Clone + 'static, O> ExactSizeIterator for Batches<'_, I, O> {}
