//! What ranks tell each other around a round. All of it is known on the host.

use serde::{Deserialize, Serialize};

/// What a rank wants of the step.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Intent {
    pub(crate) lr: Option<f64>,
    /// It is out of data, and takes part only if another rank has some.
    pub(crate) joining: bool,
    pub(crate) stop: bool,
    pub(crate) signalled: bool,
}

/// Sent as backward starts, and first needed when the first bucket is packed.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Header {
    /// The weight of the gradients that this rank brings to the round.
    pub(super) weight: f64,
    /// `None` if it has more micro-batches to come.
    pub(super) intent: Option<Intent>,
}

/// Sent once backward has ended, while buckets are still in flight.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Trailer {
    /// Buckets that got a gradient after they had left.
    pub(super) late: Vec<usize>,
    /// In the step's last round.
    pub(super) summary: Option<Summary>,
}

/// One rank's micro-batches of a step.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    /// How many came with a sample count, and how many without.
    pub(super) counted: usize,
    pub(super) uncounted: usize,
    /// The sum of one over their weights.
    pub(super) inverse_weights: f64,
    /// The sum of their gradients' squared norms, if anything needs it.
    pub(super) norms_sq: f64,
    /// Trainable parameters that had no gradient.
    pub(super) absent: Vec<usize>,
    /// Parameters with more gradients in one pass than the plan expects, and that number.
    pub(super) overused: Vec<(usize, u32)>,
    /// The order in which gradients were complete, until the plan has learned one.
    pub(super) order: Vec<usize>,
}
