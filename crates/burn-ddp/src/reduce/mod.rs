//! How gradients are reduced over the ranks. [`Reduction`] is the counterpart of PyTorch's communication hook.

mod exact;
mod mean;
mod power_sgd;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use burn_ddp_allreduce::Pending;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::SquaredNorm;
use burn_ddp_launch::internal::say;
use serde::{Deserialize, Serialize};

use crate::comm::Comm;
use crate::error::Result;
use crate::job::Served;
use crate::params::{Compression, Plan};

/// A replica shares its reduction with Burn's graph while backward runs.
pub(crate) type SharedReduction = Arc<Mutex<dyn Reduction>>;

/// A bucket on its way. Only the reduction that has launched it knows its kind of element.
pub(crate) type InFlight = Pending<DispatchTensor>;

pub(crate) fn new(comm: &Comm, plan: &Arc<Plan>) -> SharedReduction {
    match comm.config().power_sgd {
        Some(rank) => Arc::new(Mutex::new(power_sgd::PowerSgd::new(rank, comm, plan))),
        None if comm.config().exact_sums => Arc::new(Mutex::new(exact::ExactSums::new(comm, plan))),
        None => Arc::new(Mutex::new(mean::Means::new(comm, plan))),
    }
}

/// Takes a step's gradients from their arrival to their average. The methods are in the order of their calls.
pub(crate) trait Reduction: Send {
    /// Starts a step, and forgets one that was left unfinished.
    fn begin(&mut self, comm: &Comm, plan: &Arc<Plan>);

    /// Takes a gradient of a backward pass that has this `weight`.
    fn add(&mut self, index: usize, gradient: AnyTensor, weight: f64);

    /// Keeps the bucket's waiting gradients on this rank, for a later pass.
    fn hold(&mut self, _bucket: usize, _: Weighting) {}

    /// Packs all that this rank has of the bucket, and starts summing it over the ranks.
    fn launch(&mut self, served: Served, bucket: usize, weighting: Weighting) -> InFlight;

    /// Follows a pass's last gradient.
    fn end_pass(&mut self) {}

    /// The buckets that have gradients waiting.
    fn waiting_buckets(&self) -> Vec<usize>;

    /// Adds the range `kept` of a launched bucket's `sum` to the step's. `divisor` is that of its weighting.
    fn receive(&mut self, bucket: usize, sum: DispatchTensor, kept: Range<usize>, divisor: f64);

    /// Under hybrid sharding, starts summing what the bucket has received with the other copies' segments.
    fn launch_across_copies(&mut self, bucket: usize) -> Option<InFlight>;

    /// The squared norms of all the gradients that have arrived on this rank.
    fn norms(&self) -> Vec<SquaredNorm>;

    /// Whether a gradient that has come after its bucket left is measured apart from its earlier part.
    fn measures_in_parts(&self) -> bool {
        !self.waiting_buckets().is_empty()
    }

    /// This rank's segment of each bucket's average, or nothing if no rank had a loss. Collective.
    fn finish(&mut self, step: StepEnd) -> Result<Vec<Tensor<1>>>;

    /// The squared norm of the whole gradient, of which this rank has these segments. Collective.
    fn norm_sq(&self, comm: &Comm, buckets: &[Tensor<1>]) -> Result<f64> {
        let own = SquaredNorm::total(SquaredNorm::of_ranges(comm.norm_shares(buckets)));
        Ok(comm.job().merge("gradient norm", &own.map_err(|error| comm.abort(error))?)?)
    }

    /// Refuses a result that must not be applied in `step`.
    fn check(&self, _step: u64) -> Result<()> {
        Ok(())
    }

    /// The step counts, and updates the weights from these `buckets`.
    fn commit(&mut self, _buckets: &[Tensor<1>]) {}

    /// What a checkpoint keeps of it.
    fn save(&self) -> Option<Compression> {
        None
    }

    fn restore(&mut self, saved: Option<Compression>) {
        if saved.is_some() {
            say::warn_for_job("PowerSGD is off, so the checkpoint's error memory is dropped");
        }
    }
}

/// How gradients are added to a mean. They are multiplied by `weight`, and the new sum is divided by `divisor`.
#[derive(Clone, Copy)]
pub(crate) struct Weighting {
    pub(crate) weight: f64,
    pub(crate) divisor: f64,
}

/// What a reduction is told once a step's buckets have all arrived.
pub(crate) struct StepEnd<'a> {
    /// The weight of all ranks' micro-batches.
    pub(crate) weight: f64,
    /// Which parameters had a gradient on any rank.
    pub(crate) present: &'a [bool],
    /// This rank's losses, with their weights.
    pub(crate) losses: &'a [(Tensor<1>, f64)],
    pub(crate) wants_loss: bool,
    /// They were added up in rank order. A reduction may replace them.
    pub(crate) totals: &'a mut Totals,
}

/// Sums over a step's micro-batches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, derive_more::Add)]
pub(crate) struct Totals {
    /// Of the ranks that want the loss: its weighted sum, and the sum of the weights.
    pub(crate) loss: f64,
    pub(crate) loss_weight: f64,
    /// Of the micro-batches with sample counts: their number, and the inverses of their counts.
    pub(crate) micro_batches: usize,
    pub(crate) inverse_samples: f64,
    /// Their gradients' squared norms.
    pub(crate) norms_sq: f64,
}
