//! A step's gradients on this rank, from their arrival to their average.

mod exact;
mod means;

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Tensor, TensorReadError};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::SquaredNorm;

use self::exact::ExactSums;
use self::means::Means;
use super::terms::Terms;
use crate::comm::Payload;
use crate::config::DdpConfig;
use crate::params::{Layout, Plan};

/// How gradients are added to a mean. They are multiplied by `weight`, and the new sum is divided by `over`.
#[derive(Clone, Copy)]
pub(super) struct Weighting {
    pub(super) weight: f64,
    pub(super) over: f64,
}

/// `spare` has an earlier step's buckets, or nothing.
pub(super) fn new(
    config: &DdpConfig,
    layout: Arc<Layout>,
    plan: Arc<Plan>,
    spare: Vec<Tensor<1>>,
) -> Box<dyn Accumulator> {
    match config.exact_sums {
        true => Box::new(ExactSums::new(layout, plan)),
        false => Box::new(Means::new(layout, plan, spare)),
    }
}

pub(super) trait Accumulator: Send {
    /// Takes a gradient of a pass that has this `weight`.
    fn add(&mut self, index: usize, gradient: AnyTensor, weight: f64);

    /// The buckets that have gradients waiting.
    fn unpacked(&self) -> Vec<usize>;

    /// Keeps the bucket's waiting gradients on this rank, for a later pass.
    fn hold(&mut self, bucket: usize, weighting: Weighting);

    /// Packs all that this rank has of the bucket, and forgets it. Floats get the dtype `wire`.
    fn take(&mut self, bucket: usize, weighting: Weighting, wire: DType) -> Payload;

    /// Follows a pass's last gradient.
    fn end_pass(&mut self) {}

    /// Adds the range `kept` of a reduced bucket to the step's. Floats have already been divided by `over`.
    fn receive(&mut self, bucket: usize, reduced: Payload, kept: Range<usize>, over: f64);

    /// Removes this rank's segment of what the bucket has received so far.
    fn take_reduced(&mut self, bucket: usize, wire: DType) -> Option<Payload>;

    /// The squared norms of all the gradients that have arrived.
    fn norms(&self) -> Vec<SquaredNorm>;

    /// Whether a gradient that has come after its bucket left is measured apart from its earlier part.
    fn measures_in_parts(&self) -> bool;

    /// Each pass's measures, if the step's sums must not depend on their order. It waits for the device.
    fn terms(&self) -> Result<Option<Terms>, TensorReadError> {
        Ok(None)
    }

    /// This rank's segment of each bucket's average, or nothing if no rank had a loss. `weight` is the whole step's.
    fn into_buckets(self: Box<Self>, weight: f64) -> Vec<Tensor<1>>;
}
