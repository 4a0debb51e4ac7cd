//! A step's averaged gradient, over the elements that this rank owns.

use std::sync::Arc;

use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::update::Scale;

use super::Rates;
use crate::params::{Bucket, OwnedTensors, Plan};

pub(crate) struct Gradients {
    /// The buckets to update in.
    pub(crate) plan: Arc<Plan>,
    pub(crate) values: OwnedTensors,
    /// Which parameters had a gradient on any rank.
    pub(crate) present: Vec<bool>,
    /// The factor that turns `values` into the clipped mean gradient. It has not been applied yet.
    pub(crate) scale: Scale,
    /// The learning rates of the ranks that gave any. A rank that is joining gives none.
    pub(crate) rates: Option<Rates>,
}

impl Gradients {
    /// Removes the bucket's clipped gradients, without those that no rank had.
    pub(crate) fn take_parts(&mut self, bucket: &Bucket) -> Vec<(usize, AnyTensor)> {
        self.clip(bucket);
        self.take_clipped(bucket)
    }

    /// Applies the scale to one bucket. Call it once for each of the plan's buckets.
    pub(super) fn clip(&mut self, bucket: &Bucket) {
        let Scale::Known(scale) = self.scale else {
            unreachable!("only fused optimizers' steps are deferred")
        };
        if scale != 1.0 {
            let clipped = self.values.take_flat(bucket).mul_scalar(scale);
            self.values.put_flat(bucket, clipped);
        }
    }

    pub(super) fn take_clipped(&mut self, params: &Bucket) -> Vec<(usize, AnyTensor)> {
        let mut parts = self.values.take_parts(params);
        parts.retain(|(index, _)| self.present[*index]);
        parts
    }
}
