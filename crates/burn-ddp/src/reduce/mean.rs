//! Gradients that are averaged in floating point.
//!
//! A bucket holds a weighted *mean*, so half precision cannot overflow and no pass over the result is needed to
//! divide it.
//!
//! Gradients wait until their bucket is full, so that one kernel launch packs them all.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::{Pack, Piece, SquaredNorm};

use super::{InFlight, Reduction, StepEnd, Weighting};
use crate::comm::Comm;
use crate::error::Result;
use crate::job::Served;
use crate::params::Plan;

/// A weighted sum of gradients, divided by `divisor`. If that is 0 it holds no gradients, and is only memory to reuse.
#[derive(Clone)]
struct Mean {
    flat: Tensor<1>,
    divisor: f64,
}

pub(super) struct Means {
    pub(super) comm: Comm,
    pub(super) plan: Arc<Plan>,
    /// For each parameter, the gradient that is not packed yet.
    waiting: Vec<Option<AnyTensor>>,
    /// For each bucket, this rank's micro-batches over all segments.
    local: Vec<Option<Mean>>,
    /// For each bucket, all ranks' micro-batches over this rank's segment.
    reduced: Vec<Option<Mean>>,
    /// The squared norms of all the gradients that have been packed so far.
    norms: Vec<SquaredNorm>,
    /// The last step's buckets, as memory for the next step's. It may be empty.
    spare: Vec<Tensor<1>>,
}

impl Means {
    pub(super) fn new(comm: &Comm, plan: &Arc<Plan>) -> Self {
        Self {
            comm: comm.clone(),
            plan: plan.clone(),
            waiting: vec![None; comm.catalog().len()],
            local: vec![None; plan.buckets.len()],
            reduced: vec![None; plan.buckets.len()],
            norms: Vec::new(),
            spare: Vec::new(),
        }
    }

    /// Removes all that this rank has of the bucket, in the dtype that it travels in.
    pub(super) fn take(&mut self, bucket: usize, weighting: Weighting) -> Tensor<1> {
        let wire = self.wire(bucket);
        let packed_as = self.local[bucket].as_ref().map_or(wire, |mean| mean.flat.dtype());
        AnyTensor::from(self.pack(bucket, weighting, packed_as)).cast(wire).flat()
    }

    fn wire(&self, bucket: usize) -> DType {
        let dtype = self.plan.buckets[bucket].dtype;
        if self.comm.config().bf16_wire && dtype == DType::F32 { DType::BF16 } else { dtype }
    }

    fn has_waiting(&self, bucket: usize) -> bool {
        self.plan.buckets[bucket].params.iter().any(|index| self.waiting[*index].is_some())
    }

    fn pack(&mut self, bucket: usize, weighting: Weighting, dtype: DType) -> Tensor<1> {
        let params = &self.plan.buckets[bucket].params;
        let pack = self.comm.layout().pack_whole(params, |index| self.waiting[index].take());
        let earlier = self.local[bucket].take();
        let (flat, norm) = self.mix(earlier, pack, weighting, dtype);
        self.norms.push(norm);
        flat
    }

    /// Adds what `pack` makes to the `earlier` mean.
    fn mix(
        &self,
        earlier: Option<Mean>,
        pack: Pack,
        by: Weighting,
        dtype: DType,
    ) -> (Tensor<1>, SquaredNorm) {
        let keep = earlier.as_ref().map_or(0.0, |mean| mean.divisor / by.divisor);
        let pack = Pack { keep, scale: by.weight / by.divisor, ..pack };
        pack.run(earlier.map(|mean| mean.flat), dtype, &self.comm.catalog().device)
    }
}

impl Reduction for Means {
    fn begin(&mut self, comm: &Comm, plan: &Arc<Plan>) {
        let last = std::mem::replace(self, Self::new(comm, plan));
        if last.plan.buckets == plan.buckets {
            for (local, flat) in self.local.iter_mut().zip(last.spare) {
                *local = Some(Mean { flat, divisor: 0.0 });
            }
        }
    }

    fn add(&mut self, index: usize, gradient: AnyTensor, _: f64) {
        let slot = &mut self.waiting[index];
        *slot = Some(match slot.take() {
            Some(earlier) => earlier.plus(gradient),
            None => gradient,
        });
    }

    fn hold(&mut self, bucket: usize, weighting: Weighting) {
        if self.has_waiting(bucket) {
            let flat = self.pack(bucket, weighting, self.plan.buckets[bucket].dtype);
            self.local[bucket] = Some(Mean { flat, divisor: weighting.divisor });
        }
    }

    fn launch(&mut self, served: Served, bucket: usize, weighting: Weighting) -> InFlight {
        let flat = self.take(bucket, weighting);
        self.comm.sum_bucket(served, &self.plan.buckets[bucket], flat).map(Tensor::into_dispatch)
    }

    fn waiting_buckets(&self) -> Vec<usize> {
        (0..self.plan.buckets.len()).filter(|bucket| self.has_waiting(*bucket)).collect()
    }

    fn receive(&mut self, bucket: usize, sum: DispatchTensor, kept: Range<usize>, divisor: f64) {
        let mut flat = Tensor::<1>::from_dispatch(sum);
        let earlier = self.reduced[bucket].take();
        let dtype = self.plan.buckets[bucket].dtype;
        if earlier.is_some() || flat.dims() != [kept.len()] || flat.dtype() != dtype {
            let pieces = vec![Piece { from: Some((0, kept.start)), len: kept.len() }];
            let pack = Pack { sources: vec![flat.into()], pieces, keep: 0.0, scale: 1.0 };
            flat = self.mix(earlier, pack, Weighting { weight: divisor, divisor }, dtype).0;
        }
        self.reduced[bucket] = Some(Mean { flat, divisor });
    }

    fn launch_across_copies(&mut self, bucket: usize) -> Option<InFlight> {
        let segment = AnyTensor::from(self.reduced[bucket].take()?.flat).cast(self.wire(bucket));
        Some(self.comm.sum_across_copies(segment.flat()).map(Tensor::into_dispatch))
    }

    fn norms(&self) -> Vec<SquaredNorm> {
        let waiting = self.waiting.iter().flatten().cloned().map(SquaredNorm::of);
        self.norms.iter().cloned().chain(waiting).collect()
    }

    fn finish(&mut self, _: StepEnd) -> Result<Vec<Tensor<1>>> {
        Ok(self.reduced.drain(..).flatten().map(|mean| mean.flat).collect())
    }

    /// Kernels write in place only to a buffer that nothing else refers to by then.
    fn commit(&mut self, buckets: &[Tensor<1>]) {
        if !self.comm.layout().is_divided() && !self.comm.config().bf16_wire {
            self.spare = buckets.to_vec();
        }
    }
}
