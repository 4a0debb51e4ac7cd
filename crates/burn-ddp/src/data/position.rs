//! A dataset loader's position: how it follows the batches that are handed out, and how a checkpoint keeps it.

use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::common::{Source, StepSize};
use super::order::Shuffle;
use crate::job::Job;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) epoch: u64,
    /// How many samples of this epoch all ranks together have had. Under a token budget it counts batches.
    pub(super) offset: usize,
    /// The offset at which this epoch ends early, if the program has asked for only its first batches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) end: Option<usize>,
    /// The steps so far, in all epochs. Under a batch that grows, a step counts as several of the first size.
    #[serde(skip)]
    pub(super) base_steps: u64,
}

impl Position {
    pub(super) fn at_start_of(self, epoch: u64) -> Self {
        Self { epoch, offset: 0, end: None, ..self }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) at: Position,
    pub(super) samples: usize,
    pub(super) shuffle: Option<Shuffle>,
    /// The digest of the batches under a token budget.
    pub(super) packing: Option<String>,
    #[serde(default)]
    pub(super) sources: Vec<Source>,
    #[serde(default)]
    pub(super) step: Option<StepSize>,
    /// The digest of the sampling weights, which is empty without any. Earlier releases did not save it.
    #[serde(default)]
    pub(super) weights: Option<String>,
    /// Only under a batch that grows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) base_steps: Option<u64>,
}

/// Checkpoints up to format 4 can have the first form.
#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    Plain { position: Position, samples: usize, shuffle: Option<u64> },
    Extended(Saved),
}

impl Saved {
    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        Ok(match serde_json::from_slice(bytes).map_err(|_| "it is not a loader's position")? {
            Stored::Plain { position, samples, shuffle } => Self {
                at: position,
                samples,
                shuffle: shuffle.map(Shuffle::Listed),
                packing: None,
                sources: Vec::new(),
                step: None,
                weights: None,
                base_steps: None,
            },
            Stored::Extended(saved) => saved,
        })
    }
}

/// Moves the position as batches are handed out, and moves it back if they were only looked at.
pub(super) struct PositionTracker {
    job: Job,
    position: Position,
    /// The iteration that last handed out a batch.
    last: Option<Weak<Iteration>>,
    /// Where the last iteration began. `is_whole` says whether it has reached the end of its epoch.
    last_begun: Iteration,
    is_whole: bool,
    /// Where the program or a checkpoint last put the loader, and the group's micro-batches at that time.
    origin: (Position, u64),
    /// How often the program or a checkpoint has set the position.
    pub(super) moves: u64,
}

/// How one `iter()` began. Its iterator owns it.
#[derive(Clone, Copy, Default)]
pub(super) struct Iteration {
    from: Position,
    /// The loader's position until then.
    before: Position,
    /// How many micro-batches this rank had trained on when the iteration began.
    micro_batches: u64,
}

impl PositionTracker {
    pub(super) fn new(job: Job) -> Self {
        let position = Position::default();
        let origin = (position, job.usage().micro_batches);
        Self {
            job,
            position,
            last: None,
            last_begun: Iteration::default(),
            is_whole: false,
            origin,
            moves: 0,
        }
    }

    /// The position that a checkpoint saves.
    pub(super) fn current(&self) -> Position {
        let is_over = self.last.as_ref().is_some_and(|last| last.strong_count() == 0);
        if is_over && self.was_only_looked_at() { self.last_begun.before } else { self.position }
    }

    /// Where a new iteration starts. One that was trained on has used up its epoch, even if it stopped early.
    pub(super) fn next_start(&self) -> Position {
        match self.last {
            None => self.position,
            Some(_) if self.was_only_looked_at() => self.last_begun.from,
            Some(_) => self.position.at_start_of(self.last_begun.from.epoch + 1),
        }
    }

    /// Whether the last iteration stopped early, and nothing has been trained on since it began.
    fn was_only_looked_at(&self) -> bool {
        !self.is_whole && self.job.usage().is_idle_since(self.last_begun.micro_batches)
    }

    /// The start of an iteration that has yet to be trained on, if the loop has left the epoch before it unfinished.
    pub(super) fn after_break(&self) -> Option<Position> {
        let Iteration { from, before, micro_batches } = self.last_begun;
        (self.last.is_some() && from.epoch != before.epoch && self.job.usage().is_idle_since(micro_batches))
            .then_some(from)
    }

    pub(super) fn begin_iteration(&self, from: Position) -> Arc<Iteration> {
        Arc::new(Iteration { from, before: self.current(), micro_batches: self.job.usage().micro_batches })
    }

    pub(super) fn advance(&mut self, iteration: &Arc<Iteration>, position: Position, is_whole: bool) {
        self.position = position;
        self.last = Some(Arc::downgrade(iteration));
        self.last_begun = **iteration;
        self.is_whole = is_whole;
    }

    pub(super) fn go_to(&mut self, position: Position) {
        self.position = position;
        self.last = None;
        self.moves += 1;
        self.origin = (position, self.job.usage().micro_batches);
    }

    /// Undoes all iterations, if none was trained on.
    pub(super) fn rewind_if_untrained(&mut self) {
        let (position, micro_batches) = self.origin;
        if self.job.usage().is_idle_since(micro_batches) {
            self.go_to(position);
        }
    }
}
