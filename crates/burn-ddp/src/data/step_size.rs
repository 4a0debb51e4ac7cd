//! Tells the user when another number of ranks has changed a resumed run's global batch.

use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};

/// The cure for a global batch that has changed with the ranks.
pub(crate) const KEEP_BATCH: &str =
    "to keep it, use `with_global_batch`, or `--global-batch` in the examples";

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct StepSize {
    pub(crate) ranks: usize,
    /// Samples over all ranks, or micro-batches under a token budget.
    pub(crate) entries: usize,
}

impl StepSize {
    /// For a loader that has a batch for each rank. `saved` is `None` for a checkpoint of format 4 or before.
    pub(crate) fn warn_if_resized(self, saved: Option<Self>) {
        if let Some(saved) = saved.filter(|saved| saved.ranks != self.ranks && saved.entries != self.entries)
        {
            say::warn_for_job(format!(
                "the run had {} ranks and now has {}, so its global batch is {:.2} times as large: {KEEP_BATCH}",
                saved.ranks,
                self.ranks,
                self.entries as f64 / saved.entries as f64
            ));
        }
    }
}
