//! Under exact sums, the few numbers of each micro-batch that a step adds up.
//!
//! Ranks exchange the terms themselves, and each adds them in order of size. So no sum depends on who had which.

use serde::{Deserialize, Serialize};

use crate::comm::Merge;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms {
    /// Each loss times its weight.
    pub(super) losses: Vec<f64>,
    pub(super) inverse_samples: Vec<f64>,
    pub(super) norms_sq: Vec<f64>,
    /// The most that each micro-batch can have added to any element of the gradient's sum.
    pub(super) sizes: Vec<f64>,
}

/// The same bits for any order of `terms`.
pub(super) fn sum(terms: &[f64]) -> f64 {
    let mut sorted = terms.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.iter().sum()
}

impl Merge for Terms {
    fn merge(mut self, later: Self) -> Self {
        self.losses.extend(later.losses);
        self.inverse_samples.extend(later.inverse_samples);
        self.norms_sq.extend(later.norms_sq);
        self.sizes.extend(later.sizes);
        self
    }
}
