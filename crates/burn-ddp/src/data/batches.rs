//! One pass over a loader.

use std::sync::Arc;

use super::place::Pass;
use super::position::Position;
use super::prefetch::Prefetch;
use super::{Remainder, ShardedLoader};
use crate::error::{DdpError, Result};
use crate::job::Job;
use crate::job::clock::{self, Activity};

const MOVED: &str = "the loader was moved during this pass, by `set_epoch` or by the `init` of a run or of \
    checkpoints: call `iter` after those";

/// One epoch of a [`ShardedLoader`]. The loader does not move until a batch is taken.
pub struct Batches<'a, I, O> {
    loader: &'a ShardedLoader<I, O>,
    from: Position,
    /// The loader's count of moves when `from` was read.
    moves: u64,
    /// The most batches that the program has asked for.
    most: usize,
    /// The batches that are read ahead. Reading starts when the first batch is taken.
    items: Option<Prefetch<Result<Vec<I>>>>,
    next: usize,
    count: usize,
    /// The batches that the epoch has left, if it is not cut short.
    whole: usize,
    /// Set when the first batch is taken. A training loader that is read inside an evaluation has none, and so does
    /// not move.
    pass: Option<Arc<Pass>>,
}

impl<'a, I: Send + Sync + Clone + 'static, O> Batches<'a, I, O> {
    pub(super) fn new(loader: &'a ShardedLoader<I, O>) -> Self {
        let from = loader.place.borrow().next_start();
        let whole = loader.batches_after(from.offset);
        let limit =
            from.end.map_or(usize::MAX, |end| end.saturating_sub(from.offset).div_ceil(loader.stride()));
        let moves = loader.place.borrow().moves;
        Self {
            loader,
            from,
            moves,
            most: usize::MAX,
            items: None,
            next: 0,
            count: whole.min(limit),
            whole,
            pass: None,
        }
    }

    /// Ends the epoch after `batches` more. A checkpoint knows of that end, so a resumed run has the same batches.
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

    fn begin(&mut self) {
        let loader = self.loader;
        let is_for_training = loader.config.remainder != Remainder::Exact;
        self.items = Some(loader.prefetch(self.from, self.count));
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
        let is_last = self.next == self.count;
        loader.ends_step.set(is_last || self.next.is_multiple_of(loader.config.accumulation));
        loader.ends_epoch.set(is_last);
        let offset_after = |batches: usize| self.from.offset + batches * loader.stride();
        let end = (self.count < self.whole).then(|| offset_after(self.count));
        let position = match is_last {
            true => Position::start_of(self.from.epoch + 1),
            false => Position { offset: offset_after(self.next), end, ..self.from },
        };
        loader.place.borrow_mut().advance(pass, position, self.next == self.whole);
    }

    fn take_next(&mut self) -> Option<Result<O>> {
        if self.moves != self.loader.place.borrow().moves {
            if self.items.is_some() {
                let had_more = std::mem::replace(&mut self.next, self.count) < self.count;
                return had_more.then(|| Err(DdpError::Data(MOVED.into())));
            }
            *self = Self::new(self.loader).take(self.most);
        }
        if self.items.is_none() && (self.count > 0 || self.whole == 0) {
            self.begin();
        }
        let items = self.items.as_ref().filter(|_| self.next < self.count)?.take(self.next);
        self.next += 1;
        self.advance_loader();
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
        (self.count - self.next, Some(self.count - self.next))
    }
}

impl<I: Send + Sync + Clone + 'static, O> ExactSizeIterator for Batches<'_, I, O> {}
