//! Moves a loader's position as its batches are handed out, and moves it back if they were only looked at.

use std::sync::{Arc, Weak};

use super::position::Position;
use crate::job::Usage;

pub(super) struct Place {
    usage: Usage,
    position: Position,
    /// The pass that last handed out a batch.
    last: Option<Weak<Pass>>,
    /// Where the last pass began. `is_whole` says whether it has reached the end of its epoch.
    last_pass: Pass,
    is_whole: bool,
    /// Where the program or a checkpoint last put the loader, and the group's micro-batches at that time.
    origin: (Position, u64),
    /// How often it has been put somewhere.
    pub(super) moves: u64,
}

/// How a pass began. Its iterator owns it.
#[derive(Clone, Copy, Default)]
pub(super) struct Pass {
    from: Position,
    /// The loader's position until then.
    before: Position,
    /// How many micro-batches this rank had trained on when the pass began.
    micro_batches: u64,
}

impl Place {
    pub(super) fn new(usage: Usage) -> Self {
        let position = Position::default();
        let origin = (position, usage.micro_batches());
        Self { usage, position, last: None, last_pass: Pass::default(), is_whole: false, origin, moves: 0 }
    }

    /// The position that a checkpoint saves.
    pub(super) fn current(&self) -> Position {
        let is_over = self.last.as_ref().is_some_and(|last| last.strong_count() == 0);
        if is_over && self.is_look() { self.last_pass.before } else { self.position }
    }

    /// Where a new pass starts. One that was trained on has used up its epoch, even if it stopped early.
    pub(super) fn next_start(&self) -> Position {
        match self.last {
            None => self.position,
            Some(_) if self.is_look() => self.last_pass.from,
            Some(_) => Position::start_of(self.last_pass.from.epoch + 1),
        }
    }

    /// Whether the last pass stopped early, and nothing has been trained on since it began.
    fn is_look(&self) -> bool {
        !self.is_whole && self.usage.is_idle_since(self.last_pass.micro_batches)
    }

    /// The start of a pass that has yet to be trained on, if the loop has left the epoch before it unfinished.
    pub(super) fn after_break(&self) -> Option<Position> {
        let Pass { from, before, micro_batches } = self.last_pass;
        (self.last.is_some() && from.epoch != before.epoch && self.usage.is_idle_since(micro_batches))
            .then_some(from)
    }

    pub(super) fn begin_pass(&self, from: Position) -> Arc<Pass> {
        Arc::new(Pass { from, before: self.current(), micro_batches: self.usage.micro_batches() })
    }

    pub(super) fn advance(&mut self, pass: &Arc<Pass>, position: Position, is_whole: bool) {
        self.position = position;
        self.last = Some(Arc::downgrade(pass));
        self.last_pass = **pass;
        self.is_whole = is_whole;
    }

    pub(super) fn go_to(&mut self, position: Position) {
        self.position = position;
        self.last = None;
        self.moves += 1;
        self.origin = (position, self.usage.micro_batches());
    }

    /// Undoes all passes, if none was trained on.
    pub(super) fn rewind_if_untrained(&mut self) {
        let (position, micro_batches) = self.origin;
        if self.usage.is_idle_since(micro_batches) {
            self.go_to(position);
        }
    }
}
