//! A step's gradients on this rank, from their arrival to their average.
//!
//! A bucket always holds a weighted *mean*, never a sum, so half precision cannot overflow and no
//! pass over the result is needed to divide it.
//!
//! Gradients wait until their bucket is full, so that one kernel launch packs them all.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::{Pack, Piece, SquaredNorm};

use crate::params::{Layout, Plan};

/// A weighted sum of gradients, divided by `over`. If `over` is 0 it holds no gradients, and is only memory to
/// reuse.
struct Mean {
    flat: Tensor<1>,
    over: f64,
}

/// How gradients are added to a mean. They are multiplied by `weight`, and the new sum is divided by `over`.
#[derive(Clone, Copy)]
pub(super) struct Weighting {
    pub(super) weight: f64,
    pub(super) over: f64,
}

pub(super) struct Accumulator {
    layout: Arc<Layout>,
    plan: Arc<Plan>,
    /// Gradients that are not packed yet.
    waiting: Vec<Option<AnyTensor>>,
    /// This rank's micro-batches, over all segments.
    local: Vec<Option<Mean>>,
    /// All ranks' micro-batches, over this rank's segment.
    reduced: Vec<Option<Mean>>,
    /// The squared norms of all the gradients that have been packed so far.
    norms: Vec<SquaredNorm>,
}

impl Accumulator {
    /// `spare` has an earlier step's buckets, or nothing.
    pub(super) fn new(layout: Arc<Layout>, plan: Arc<Plan>, spare: Vec<Tensor<1>>) -> Self {
        let mut spare = spare.into_iter().map(|flat| Mean { flat, over: 0.0 });
        Self {
            waiting: vec![None; layout.catalog.len()],
            local: plan.buckets.iter().map(|_| spare.next()).collect(),
            reduced: plan.buckets.iter().map(|_| None).collect(),
            norms: Vec::new(),
            layout,
            plan,
        }
    }

    pub(super) fn add(&mut self, index: usize, gradient: AnyTensor) {
        let slot = &mut self.waiting[index];
        *slot = Some(match slot.take() {
            Some(earlier) => earlier.plus(gradient),
            None => gradient,
        });
    }

    /// The buckets that have gradients waiting.
    pub(super) fn unpacked(&self) -> Vec<usize> {
        (0..self.plan.buckets.len()).filter(|bucket| self.has_waiting(*bucket)).collect()
    }

    fn has_waiting(&self, bucket: usize) -> bool {
        self.plan.buckets[bucket].params.iter().any(|index| self.waiting[*index].is_some())
    }

    /// Adds the bucket's waiting gradients to its local mean.
    pub(super) fn hold(&mut self, bucket: usize, weighting: Weighting) {
        if self.has_waiting(bucket) {
            let flat = self.pack(bucket, weighting, self.plan.buckets[bucket].dtype);
            self.local[bucket] = Some(Mean { flat, over: weighting.over });
        }
    }

    /// Packs the bucket's local mean and its waiting gradients into one tensor of the dtype `wire`, and forgets
    /// them.
    pub(super) fn take(&mut self, bucket: usize, weighting: Weighting, wire: DType) -> Tensor<1> {
        let packed_as = self.local[bucket].as_ref().map_or(wire, |mean| mean.flat.dtype());
        AnyTensor::from(self.pack(bucket, weighting, packed_as)).cast(wire).flat()
    }

    fn pack(&mut self, bucket: usize, weighting: Weighting, dtype: DType) -> Tensor<1> {
        let pack =
            self.layout.pack_whole(&self.plan.buckets[bucket].params, |index| self.waiting[index].take());
        let (flat, norm) = mix(self.local[bucket].take(), pack, weighting, dtype, &self.layout);
        self.norms.push(norm);
        flat
    }

    /// Adds the range `kept` of a reduced bucket to the step's average. The bucket has already been divided by
    /// `over`.
    pub(super) fn receive(&mut self, bucket: usize, mut flat: Tensor<1>, kept: Range<usize>, over: f64) {
        let earlier = self.reduced[bucket].take();
        let dtype = self.plan.buckets[bucket].dtype;
        if earlier.is_some() || flat.dims() != [kept.len()] || flat.dtype() != dtype {
            let pieces = vec![Piece { from: Some((0, kept.start)), len: kept.len() }];
            let pack = Pack { sources: vec![flat.into()], pieces, keep: 0.0, scale: 1.0 };
            flat = mix(earlier, pack, Weighting { weight: over, over }, dtype, &self.layout).0;
        }
        self.reduced[bucket] = Some(Mean { flat, over });
    }

    /// Removes this rank's segment of the bucket's average so far.
    pub(super) fn take_reduced(&mut self, bucket: usize) -> Option<Tensor<1>> {
        self.reduced[bucket].take().map(|mean| mean.flat)
    }

    /// The squared norms of all the gradients that have arrived.
    pub(super) fn take_norms(&mut self) -> impl Iterator<Item = SquaredNorm> {
        let waiting = self.waiting.iter().flatten().cloned().map(SquaredNorm::of);
        std::mem::take(&mut self.norms).into_iter().chain(waiting)
    }

    /// This rank's segment of each bucket's average, or nothing if no rank had a loss.
    pub(super) fn into_buckets(self) -> Vec<Tensor<1>> {
        self.reduced.into_iter().flatten().map(|mean| mean.flat).collect()
    }
}

fn mix(
    mean: Option<Mean>,
    pack: Pack,
    weighting: Weighting,
    dtype: DType,
    layout: &Layout,
) -> (Tensor<1>, SquaredNorm) {
    let keep = mean.as_ref().map_or(0.0, |mean| mean.over / weighting.over);
    let pack = Pack { keep, scale: weighting.weight / weighting.over, ..pack };
    pack.run(mean.map(|mean| mean.flat), dtype, &layout.catalog.device)
}
