//! Gradients that are summed in fixed point, and divided only once the step has them all.
//!
//! Each gradient is rounded as it arrives. A parameter that is used twice gets two, and whether its bucket leaves
//! between them depends on the plan and the sharding. So they must not be added as floats.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Tensor, TensorReadError};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::fixed::Fixed;
use burn_ddp_kernels::pack::SquaredNorm;

use super::{Accumulator, Weighting};
use crate::comm::Payload;
use crate::params::{Layout, Plan};
use crate::step::terms::Terms;

pub(super) struct ExactSums {
    layout: Arc<Layout>,
    plan: Arc<Plan>,
    /// For each parameter, this rank's weighted gradients that have not left yet.
    local: Vec<Option<Fixed>>,
    /// For each bucket, all ranks' weighted gradients over this rank's segment.
    reduced: Vec<Option<Fixed>>,
    /// The running pass's gradients of the parameters that it uses several times. They are only for their norms.
    reused: BTreeMap<usize, AnyTensor>,
    running: Measures,
    ended: Vec<Measures>,
}

/// What is measured of one pass's gradients, by parameter.
#[derive(Default)]
struct Measures {
    weight: f64,
    norms: Vec<(usize, SquaredNorm)>,
    /// Each gradient's largest absolute value.
    largest: Vec<(usize, Tensor<1>)>,
}

impl Measures {
    fn norms(&self) -> impl Iterator<Item = SquaredNorm> {
        self.norms.iter().map(|(_, norm)| norm.clone())
    }

    /// The most that the pass can have added to any sum.
    fn size(&self) -> Result<f64, TensorReadError> {
        let (indices, largest): (Vec<usize>, Vec<_>) = self.largest.iter().cloned().unzip();
        let mut by_parameter = BTreeMap::<usize, f64>::new();
        for (index, value) in indices.into_iter().zip(Tensor::cat(largest, 0).try_into_data()?.iter::<f64>())
        {
            *by_parameter.entry(index).or_default() += value;
        }
        Ok(self.weight * by_parameter.into_values().fold(0.0, f64::max))
    }
}

impl ExactSums {
    pub(super) fn new(layout: Arc<Layout>, plan: Arc<Plan>) -> Self {
        Self {
            local: vec![None; layout.catalog.len()],
            reduced: vec![None; plan.buckets.len()],
            reused: BTreeMap::new(),
            running: Measures::default(),
            ended: Vec::new(),
            layout,
            plan,
        }
    }

    fn or_zeros(&self, sums: Option<Fixed>, len: usize) -> Fixed {
        sums.unwrap_or_else(|| Fixed::zeros(len, &self.layout.catalog.device))
    }
}

impl Accumulator for ExactSums {
    fn add(&mut self, index: usize, gradient: AnyTensor, weight: f64) {
        let earlier = self.local[index].take();
        let (sums, largest) =
            self.or_zeros(earlier, gradient.elements()).add_values(gradient.clone(), weight);
        self.local[index] = Some(sums);
        self.running.weight = weight;
        self.running.largest.push((index, largest));
        if self.plan.uses[index] == 1 {
            self.running.norms.push((index, SquaredNorm::of(gradient)));
            return;
        }
        let sum = self.reused.remove(&index).into_iter().fold(gradient, AnyTensor::plus);
        self.reused.insert(index, sum);
    }

    fn unpacked(&self) -> Vec<usize> {
        let has_sums = |bucket: &usize| {
            self.plan.buckets[*bucket].params.iter().any(|index| self.local[*index].is_some())
        };
        (0..self.plan.buckets.len()).filter(has_sums).collect()
    }

    /// The sums already have the gradients.
    fn hold(&mut self, _: usize, _: Weighting) {}

    fn take(&mut self, bucket: usize, _: Weighting, _: DType) -> Payload {
        let params = &self.plan.buckets[bucket].params;
        let (sources, pieces) = self.layout.whole_pieces(params, |index| self.local[index].take());
        Payload::Integers(Fixed::join(&sources, &pieces, &self.layout.catalog.device).into_tensor())
    }

    fn end_pass(&mut self) {
        let mut pass = std::mem::take(&mut self.running);
        let reused = std::mem::take(&mut self.reused);
        pass.norms.extend(reused.into_iter().map(|(index, sum)| (index, SquaredNorm::of(sum))));
        pass.norms.sort_by_key(|(index, _)| *index);
        if !pass.largest.is_empty() {
            self.ended.push(pass);
        }
    }

    fn receive(&mut self, bucket: usize, reduced: Payload, kept: Range<usize>, _: f64) {
        let Payload::Integers(flat) = reduced else { unreachable!("exact sums travel as integers") };
        let earlier = self.reduced[bucket].take();
        self.reduced[bucket] = Some(self.or_zeros(earlier, kept.len()).add_sums(flat, kept));
    }

    fn take_reduced(&mut self, bucket: usize, _: DType) -> Option<Payload> {
        self.reduced[bucket].take().map(|sums| Payload::Integers(sums.into_tensor()))
    }

    fn norms(&self) -> Vec<SquaredNorm> {
        self.ended.iter().flat_map(Measures::norms).collect()
    }

    fn measures_in_parts(&self) -> bool {
        false
    }

    fn terms(&self) -> Result<Option<Terms>, TensorReadError> {
        let mut terms = Terms::default();
        for pass in &self.ended {
            let norm_sq = SquaredNorm::total(pass.norms())?;
            terms.norms_sq.push(norm_sq);
            // A largest value may overlook a NaN, which a norm does not.
            terms.sizes.push(if norm_sq.is_finite() { pass.size()? } else { f64::INFINITY });
        }
        Ok(Some(terms))
    }

    fn into_buckets(self: Box<Self>, weight: f64) -> Vec<Tensor<1>> {
        let device = &self.layout.catalog.device;
        let buckets = self.reduced.into_iter().zip(&self.plan.buckets);
        buckets.filter_map(|(sums, bucket)| Some(sums?.into_mean(weight, bucket.dtype, device))).collect()
    }
}
