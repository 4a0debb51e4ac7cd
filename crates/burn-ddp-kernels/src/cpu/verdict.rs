//! The verdict on the CPU.

use burn::tensor::{DType, Tensor};

use super::Host;
use crate::arguments::{NORM_SQ, OWN_NORMS_SQ, Policy, WEIGHT};

pub(crate) fn run(sums: Tensor<1>, policy: Policy) -> Tensor<1> {
    let device = sums.device();
    let host = Host::new(sums);
    let sums = host.read::<f32>();
    let is_finite = sums[OWN_NORMS_SQ..].iter().all(|norm_sq| norm_sq.is_finite());
    let goes = sums[WEIGHT] > 0.0 && (is_finite || !policy.needs_finite);
    let norm = sums[NORM_SQ].sqrt() / sums[WEIGHT];
    let clip = policy.max_norm.map_or(1.0, |most| (most / (norm + 1e-6)).min(1.0));
    let decision = if goes { [1.0, clip / sums[WEIGHT]] } else { [0.0; 2] };
    Tensor::from_data([&decision, sums].concat().as_slice(), (&device, DType::F32))
}
