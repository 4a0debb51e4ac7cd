//! Tells the user when a resumed run has another global batch, whether its settings or its ranks have changed.

use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};

/// The cure for a global batch that has changed.
pub(crate) const KEEP_BATCH: &str =
    "to keep it, use `with_global_batch`, or `--global-batch` in the examples";

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct StepSize {
    pub(crate) ranks: usize,
    /// Samples over all ranks, or micro-batches under a token budget.
    pub(crate) entries: usize,
    /// Under a token budget, the mean samples in a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) mean_samples: Option<usize>,
}

impl StepSize {
    pub(crate) fn samples(self) -> usize {
        self.mean_samples.unwrap_or(self.entries)
    }

    /// `saved` is `None` for a checkpoint of format 4 or before.
    pub(crate) fn warn_if_resized(self, saved: Option<Self>) {
        let Some(saved) = saved.filter(|saved| saved.samples() != self.samples()) else { return };
        let (before, now) = (saved.samples(), self.samples());
        let cause = if saved.ranks == self.ranks {
            "the loader's settings have changed".into()
        } else {
            format!("the run had {} ranks and now has {}", saved.ranks, self.ranks)
        };
        say::warn_for_job(format!(
            "the global batch was {before} and is now {now}, which is {:.2} times as large, and a scaled learning rate \
             follows it ({cause}): {KEEP_BATCH}",
            now as f64 / before as f64
        ));
    }
}
