//! A step that has begun: what its passes have gathered so far on this rank.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn_ddp_kernels::pack::SquaredNorm;

use super::accumulator::Accumulator;
use super::facts::{Facts, Intent, Tally};
use crate::params::{Layout, Plan};

pub(super) struct OpenStep {
    pub(super) layout: Arc<Layout>,
    pub(super) plan: Arc<Plan>,
    pub(super) gradients: Accumulator,
    pub(super) tally: Tally,
    /// The weight of this rank's passes since the last round.
    pub(super) held: f64,
    /// What their gradients are kept divided by.
    pub(super) held_over: f64,
    /// The weight, over all ranks, of the rounds so far.
    pub(super) sent: f64,
    pub(super) overlapped: usize,
}

impl OpenStep {
    pub(super) fn new(layout: &Arc<Layout>, plan: &Arc<Plan>, spare: Vec<Tensor<1>>) -> Self {
        Self {
            layout: layout.clone(),
            plan: plan.clone(),
            gradients: Accumulator::new(layout.clone(), plan.clone(), spare),
            tally: Tally::default(),
            held: 0.0,
            held_over: 0.0,
            sent: 0.0,
            overlapped: 0,
        }
    }

    pub(super) fn has_samples(&self) -> bool {
        self.held + self.sent > 0.0
    }

    /// What this rank knows of the step. Measuring its gradients waits for the device.
    pub(super) fn facts(&mut self, rank: usize, intent: &Intent, measures: bool) -> Result<Facts, String> {
        let norms_sq = match measures {
            true => SquaredNorm::total(self.gradients.take_norms().map(|norm| (norm, 1.0))),
            false => Ok(0.0),
        };
        let norms_sq = norms_sq.map_err(|error| format!("the device failed: {error}"))?;
        Ok(Facts::of_rank(rank, intent, &self.tally, norms_sq, &self.layout.catalog, &self.plan))
    }
}
