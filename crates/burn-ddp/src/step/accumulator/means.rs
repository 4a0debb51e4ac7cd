//! Gradients that are averaged in floating point.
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

use super::{Accumulator, Weighting};
use crate::comm::Payload;
use crate::params::{Layout, Plan};

/// A weighted sum of gradients, divided by `over`. If `over` is 0 it holds no gradients, and is only memory to
/// reuse.
struct Mean {
    flat: Tensor<1>,
    over: f64,
}

pub(super) struct Means {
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

impl Means {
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

    fn has_waiting(&self, bucket: usize) -> bool {
        self.plan.buckets[bucket].params.iter().any(|index| self.waiting[*index].is_some())
    }

    fn pack(&mut self, bucket: usize, weighting: Weighting, dtype: DType) -> Tensor<1> {
        let pack =
            self.layout.pack_whole(&self.plan.buckets[bucket].params, |index| self.waiting[index].take());
        let (flat, norm) = mix(self.local[bucket].take(), pack, weighting, dtype, &self.layout);
        self.norms.push(norm);
        flat
    }
}

impl Accumulator for Means {
    fn add(&mut self, index: usize, gradient: AnyTensor, _: f64) {
        let slot = &mut self.waiting[index];
        *slot = Some(match slot.take() {
            Some(earlier) => earlier.plus(gradient),
            None => gradient,
        });
    }

    fn unpacked(&self) -> Vec<usize> {
        (0..self.plan.buckets.len()).filter(|bucket| self.has_waiting(*bucket)).collect()
    }

    fn hold(&mut self, bucket: usize, weighting: Weighting) {
        if self.has_waiting(bucket) {
            let flat = self.pack(bucket, weighting, self.plan.buckets[bucket].dtype);
            self.local[bucket] = Some(Mean { flat, over: weighting.over });
        }
    }

    fn take(&mut self, bucket: usize, weighting: Weighting, wire: DType) -> Payload {
        let packed_as = self.local[bucket].as_ref().map_or(wire, |mean| mean.flat.dtype());
        payload(self.pack(bucket, weighting, packed_as), wire)
    }

    fn receive(&mut self, bucket: usize, reduced: Payload, kept: Range<usize>, over: f64) {
        let Payload::Floats(mut flat) = reduced else { unreachable!("means travel as floats") };
        let earlier = self.reduced[bucket].take();
        let dtype = self.plan.buckets[bucket].dtype;
        if earlier.is_some() || flat.dims() != [kept.len()] || flat.dtype() != dtype {
            let pieces = vec![Piece { from: Some((0, kept.start)), len: kept.len() }];
            let pack = Pack { sources: vec![flat.into()], pieces, keep: 0.0, scale: 1.0 };
            flat = mix(earlier, pack, Weighting { weight: over, over }, dtype, &self.layout).0;
        }
        self.reduced[bucket] = Some(Mean { flat, over });
    }

    fn take_reduced(&mut self, bucket: usize, wire: DType) -> Option<Payload> {
        self.reduced[bucket].take().map(|mean| payload(mean.flat, wire))
    }

    fn norms(&self) -> Vec<SquaredNorm> {
        let waiting = self.waiting.iter().flatten().cloned().map(SquaredNorm::of);
        self.norms.iter().cloned().chain(waiting).collect()
    }

    fn measures_in_parts(&self) -> bool {
        !self.unpacked().is_empty()
    }

    fn into_buckets(self: Box<Self>, _: f64) -> Vec<Tensor<1>> {
        self.reduced.into_iter().flatten().map(|mean| mean.flat).collect()
    }
}

fn payload(flat: Tensor<1>, wire: DType) -> Payload {
    Payload::Floats(AnyTensor::from(flat).cast(wire).flat())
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
