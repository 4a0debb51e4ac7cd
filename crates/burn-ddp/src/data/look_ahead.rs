//! Notices a loop that takes a batch before it has trained on the one before, as `peekable()` does.
//!
//! `ends_step` is then about another batch than the one in the loop's hands. Under a global batch, so is the device's seed.

use crate::job::Usage;

/// For one pass over a training loader.
#[derive(Default)]
pub(crate) struct LookAhead {
    /// The batches that the pass has handed out.
    taken: u64,
    /// How many micro-batches this rank had trained on when it took the last one.
    trained: Option<u64>,
    is_ahead: bool,
    has_ended_step: bool,
}

impl LookAhead {
    /// Tells the next step how many micro-batches this rank must have trained on by then.
    ///
    /// Without a global batch, a loop may skip batches, join them, or collect a step's before it trains. So only
    /// the program's first step is checked there: one that has looked ahead from the start is then short.
    pub(crate) fn note_batch(&mut self, usage: &Usage, has_global_batch: bool, ends_step: bool) {
        let trained = usage.micro_batches();
        let is_untrained = self.trained.replace(trained) == Some(trained);
        self.taken += 1;
        self.is_ahead |= is_untrained && (has_global_batch || (self.taken == 2 && trained == 0));
        let ends_first_step = ends_step && !self.has_ended_step;
        self.has_ended_step |= ends_step;
        usage.expect_micro_batches(match self.is_ahead {
            true if has_global_batch => u64::MAX,
            true if ends_first_step => self.taken,
            _ => 0,
        });
    }
}
