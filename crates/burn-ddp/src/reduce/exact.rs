//! Gradients that are summed in fixed point, and divided only once the step has them all.
//!
//! Each gradient is rounded as it arrives. A parameter that is used twice gets two, and whether its bucket leaves
//! between them depends on the plan and the sharding. So they must not be added as floats.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Tensor, TensorReadError};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::fixed::{self, Fixed, Squares};
use burn_ddp_kernels::pack::SquaredNorm;
use serde::{Deserialize, Serialize};

use super::{InFlight, Reduction, StepEnd, Weighting};
use crate::comm::Comm;
use crate::error::{DdpError, Result};
use crate::job::Served;
use crate::params::Plan;

pub(super) struct ExactSums {
    comm: Comm,
    plan: Arc<Plan>,
    /// For each parameter, this rank's weighted gradients that have not left yet.
    local: Vec<Option<Fixed>>,
    /// For each bucket, all ranks' weighted gradients over this rank's segment.
    reduced: Vec<Option<Fixed>>,
    /// The running pass's gradients of the parameters that it uses several times. They are only for their norms.
    reused: BTreeMap<usize, AnyTensor>,
    running: Measures,
    ended: Vec<Measures>,
    /// The most that all micro-batches together can have added to any element.
    size: f64,
}

/// The few numbers of each micro-batch that a step adds up. Ranks exchange the terms themselves, and each adds them in
/// order of size. So no sum depends on who had which.
#[derive(Default, Serialize, Deserialize)]
struct Terms {
    /// Each loss times its weight.
    losses: Vec<f64>,
    inverse_samples: Vec<f64>,
    norms_sq: Vec<f64>,
    sizes: Vec<f64>,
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
    pub(super) fn new(comm: &Comm, plan: &Arc<Plan>) -> Self {
        Self {
            comm: comm.clone(),
            plan: plan.clone(),
            local: vec![None; comm.catalog().len()],
            reduced: vec![None; plan.buckets.len()],
            reused: BTreeMap::new(),
            running: Measures::default(),
            ended: Vec::new(),
            size: 0.0,
        }
    }

    fn or_zeros(&self, sums: Option<Fixed>, len: usize) -> Fixed {
        sums.unwrap_or_else(|| Fixed::zeros(len, &self.comm.catalog().device))
    }

    /// This rank's. It waits for the device.
    fn terms(&self, step: &StepEnd) -> Result<Terms, TensorReadError> {
        let mut terms = Terms::default();
        for (loss, weight) in step.losses {
            terms.inverse_samples.push(1.0 / weight);
            if step.wants_loss {
                let loss: f32 = loss.clone().cast(DType::F32).try_into_scalar()?;
                terms.losses.push(f64::from(loss) * weight);
            }
        }
        for pass in &self.ended {
            let norm_sq = SquaredNorm::total(pass.norms())?;
            terms.norms_sq.push(norm_sq);
            // A largest value may overlook a NaN, which a norm does not.
            terms.sizes.push(if norm_sq.is_finite() { pass.size()? } else { f64::INFINITY });
        }
        Ok(terms)
    }
}

impl Reduction for ExactSums {
    fn begin(&mut self, comm: &Comm, plan: &Arc<Plan>) {
        *self = Self::new(comm, plan);
    }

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

    fn waiting_buckets(&self) -> Vec<usize> {
        let has_sums = |bucket: &usize| {
            self.plan.buckets[*bucket].params.iter().any(|index| self.local[*index].is_some())
        };
        (0..self.plan.buckets.len()).filter(has_sums).collect()
    }

    fn launch(&mut self, served: Served, bucket: usize, _: Weighting) -> InFlight {
        let bucket = &self.plan.buckets[bucket];
        let (sources, pieces) =
            self.comm.layout().whole_pieces(&bucket.params, |index| self.local[index].take());
        let flat = Fixed::join(&sources, &pieces, &self.comm.catalog().device).into_tensor();
        drop(sources);
        self.comm.sum_bucket(served, bucket, flat).map(Tensor::into_dispatch)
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

    fn receive(&mut self, bucket: usize, sum: DispatchTensor, kept: Range<usize>, _: f64) {
        let earlier = self.reduced[bucket].take();
        self.reduced[bucket] =
            Some(self.or_zeros(earlier, kept.len()).add_sums(Tensor::from_dispatch(sum), kept));
    }

    fn launch_across_copies(&mut self, bucket: usize) -> Option<InFlight> {
        let segment = self.reduced[bucket].take()?.into_tensor();
        Some(self.comm.sum_across_copies(segment).map(Tensor::into_dispatch))
    }

    fn norms(&self) -> Vec<SquaredNorm> {
        self.ended.iter().flat_map(Measures::norms).collect()
    }

    fn measures_in_parts(&self) -> bool {
        false
    }

    fn finish(&mut self, step: StepEnd) -> Result<Vec<Tensor<1>>> {
        let own = self.terms(&step).map_err(|error| self.comm.abort(DdpError::device(error)))?;
        let all = self.comm.job().exchange("terms of exact sums")?.all_gather(&own)?;
        let sum = |kind: fn(&Terms) -> &Vec<f64>| {
            let mut sorted: Vec<f64> = all.iter().flat_map(kind).copied().collect();
            sorted.sort_by(f64::total_cmp);
            sorted.iter().sum()
        };
        step.totals.loss = sum(|terms| &terms.losses);
        step.totals.inverse_samples = sum(|terms| &terms.inverse_samples);
        step.totals.norms_sq = sum(|terms| &terms.norms_sq);
        self.size = sum(|terms| &terms.sizes);

        let device = &self.comm.catalog().device;
        let buckets = self.reduced.drain(..).zip(&self.plan.buckets);
        Ok(buckets
            .filter_map(|(sums, bucket)| Some(sums?.into_mean(step.weight, bucket.dtype, device)))
            .collect())
    }

    /// It does not depend on where the ranks' shares are cut.
    fn norm_sq(&self, comm: &Comm, buckets: &[Tensor<1>]) -> Result<f64> {
        let mut own = Squares::default();
        for (flat, range) in comm.norm_shares(buckets) {
            own.add(AnyTensor::section(&flat, range).into());
        }
        Ok(Squares(comm.job().merge("gradient norm", &own.0)?).total())
    }

    fn check(&self, step: u64) -> Result<()> {
        if self.size >= fixed::RANGE { Err(DdpError::OutOfRange { size: self.size, step }) } else { Ok(()) }
    }
}
