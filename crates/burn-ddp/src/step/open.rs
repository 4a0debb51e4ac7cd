//! A step that has begun: what its passes have gathered so far on this rank.

use std::sync::Arc;

use burn::tensor::{DType, Tensor, TensorReadError};
use burn_ddp_kernels::costs::{self, Cost};
use burn_ddp_kernels::pack::SquaredNorm;

use super::accumulator::{self, Accumulator};
use super::facts::{Facts, Intent, Tally};
use super::monitor::Load;
use super::terms::Terms;
use crate::config::DdpConfig;
use crate::job::{Dealing, Ticket};
use crate::params::{Layout, Plan};

pub(super) struct OpenStep {
    pub(super) layout: Arc<Layout>,
    pub(super) plan: Arc<Plan>,
    pub(super) gradients: Box<dyn Accumulator>,
    pub(super) tally: Tally,
    /// The weight of this rank's passes since the last round.
    pub(super) held: f64,
    /// What the gradients of those passes are stored divided by.
    pub(super) held_over: f64,
    /// The weight, over all ranks, of the rounds so far.
    pub(super) sent: f64,
    pub(super) overlapped: usize,
    /// This rank's losses, outside the graph, with their weights.
    pub(super) losses: Vec<(Tensor<1>, f64)>,
    /// That of this rank's newest micro-batch, if the step has a global batch.
    pub(super) ticket: Option<Ticket>,
}

impl OpenStep {
    pub(super) fn new(
        config: &DdpConfig,
        layout: &Arc<Layout>,
        plan: &Arc<Plan>,
        spare: Vec<Tensor<1>>,
    ) -> Self {
        Self {
            layout: layout.clone(),
            plan: plan.clone(),
            gradients: accumulator::new(config, layout.clone(), plan.clone(), spare),
            tally: Tally::default(),
            held: 0.0,
            held_over: 0.0,
            sent: 0.0,
            overlapped: 0,
            losses: Vec::new(),
            ticket: None,
        }
    }

    pub(super) fn has_samples(&self) -> bool {
        self.held + self.sent > 0.0
    }

    pub(super) fn load(&self) -> Load {
        let dealing = self.ticket.as_ref().map_or(Dealing::PerRank, |ticket| ticket.dealing);
        Load { micro_batches: self.tally.micro_batches(), dealing }
    }

    /// The weighted sum of this rank's losses over `divisor`, in f32.
    pub(super) fn loss(&self, divisor: f64) -> Option<Tensor<1>> {
        let weighted =
            self.losses.iter().map(|(loss, weight)| loss.clone().cast(DType::F32) * (weight / divisor));
        weighted.reduce(Tensor::add).map(|sum| sum.to_device(&self.layout.catalog.device))
    }

    /// The sum of the squared norms of this rank's gradients. It waits for the device.
    pub(super) fn norm_sq(&self) -> Result<f64, TensorReadError> {
        SquaredNorm::total(self.gradients.norms())
    }

    /// What this rank knows of the step without asking the device.
    pub(super) fn facts(&self, rank: usize, intent: &Intent) -> Facts {
        let mut facts = Facts::of_rank(rank, intent, &self.tally, &self.layout.catalog, &self.plan);
        facts.is_overused |= self.gradients.measures_in_parts();
        facts.has_global_batch = self.ticket.is_some();
        facts
    }

    /// [`Self::facts`], with the gradients' norms if `measures` is true, and with the loss if the intent wants it.
    /// Each of these waits for the device.
    pub(super) fn measured_facts(
        &self,
        rank: usize,
        intent: &Intent,
        measures: bool,
    ) -> Result<Facts, TensorReadError> {
        let mut facts = self.facts(rank, intent);
        if measures {
            facts.note_norms(rank, self.norm_sq()?);
        }
        let losses = if intent.wants_loss { &self.losses[..] } else { &[] };
        let weight = losses.iter().map(|(_, weight)| weight).sum();
        if let Some(terms) = self.gradients.terms()? {
            let inverse_samples = self.losses.iter().map(|(_, weight)| 1.0 / weight).collect();
            facts.terms = Some(Terms { losses: weighted_losses(losses)?, inverse_samples, ..terms });
            facts.loss = (0.0, weight);
        } else if let Some(loss) = intent.wants_loss.then(|| self.loss(1.0)).flatten() {
            facts.loss = (read(loss)?, weight);
        }
        Ok(facts)
    }
}

fn weighted_losses(losses: &[(Tensor<1>, f64)]) -> Result<Vec<f64>, TensorReadError> {
    losses.iter().map(|(loss, weight)| Ok(read(loss.clone().cast(DType::F32))? * weight)).collect()
}

fn read(loss: Tensor<1>) -> Result<f64, TensorReadError> {
    costs::count(Cost::Read);
    Ok(loss.try_into_scalar::<f32>()?.into())
}
