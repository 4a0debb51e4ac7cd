//! PowerSGD (Vogels et al., 2019): copies exchange two thin factors of each matrix's gradient, and not the gradient.
//!
//! For a gradient `G`, with the error `E` that earlier steps left and the last step's right factor `Q`:
//!
//! 1. `M = G + E`.
//! 2. `P` is the sum of all copies' `M · Q`, made orthonormal.
//! 3. The new `Q` is the sum of all copies' `Mᵀ · P`.
//! 4. The step gets `P · Qᵀ`. What that leaves out of this rank's `M` is its new `E`.
//!
//! Every step is linear in `M`, so only the sum of the copies' errors matters. A checkpoint's errors can therefore be
//! dealt out to any number of copies.
//!
//! It runs on the host. A GPU's products may round differently on each rank, and the result must not.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_ddp_allreduce::Pending;
use burn_ddp_kernels::pack::SquaredNorm;
use burn_ddp_kernels::{AnyTensor, low_rank, reading};
use burn_ddp_launch::internal::say;

use super::mean::Means;
use super::{InFlight, Reduction, StepEnd, Weighting};
use crate::comm::Comm;
use crate::error::{DdpError, Result};
use crate::job::Served;
use crate::params::{Compression, ErrorFeedback, Feedback, Layout, Plan};

/// A matrix is compressed only if its factors are smaller by more than this, as in PyTorch's hook.
const LEAST_SAVING: usize = 2;

/// This rank's elements of one parameter's gradient.
struct Part {
    index: usize,
    bucket: usize,
    /// Where they lie in the bucket.
    place: Range<usize>,
    /// The gradient plus the error.
    sum: Vec<f32>,
    /// The elements of `sum` that are compressed: all the whole rows, or none. The rest travels as it is.
    rows: Range<usize>,
    columns: usize,
}

impl Part {
    fn matrix(&self) -> &[f32] {
        &self.sum[self.rows.clone()]
    }

    fn is_compressed(&self) -> bool {
        !self.rows.is_empty()
    }
}

pub(super) struct PowerSgd {
    /// How many vectors each factor has.
    rank: usize,
    /// The gradients of this rank's copy.
    means: Means,
    feedback: ErrorFeedback,
    /// What the feedback becomes for the parameters of the last step, if that updates the weights.
    next_feedback: ErrorFeedback,
}

impl Reduction for PowerSgd {
    fn begin(&mut self, comm: &Comm, plan: &Arc<Plan>) {
        self.next_feedback.clear();
        self.means.begin(comm, plan);
    }

    fn add(&mut self, index: usize, gradient: AnyTensor, weight: f64) {
        self.means.add(index, gradient, weight);
    }

    fn hold(&mut self, bucket: usize, weighting: Weighting) {
        self.means.hold(bucket, weighting);
    }

    /// A bucket is summed only within its copy.
    fn launch(&mut self, served: Served, bucket: usize, weighting: Weighting) -> InFlight {
        if self.means.comm.layout().is_divided() {
            return self.means.launch(served, bucket, weighting);
        }
        Pending::ready(Ok(self.means.take(bucket, weighting).into_dispatch()))
    }

    fn waiting_buckets(&self) -> Vec<usize> {
        self.means.waiting_buckets()
    }

    fn receive(&mut self, bucket: usize, sum: DispatchTensor, kept: Range<usize>, divisor: f64) {
        self.means.receive(bucket, sum, kept, divisor);
    }

    fn launch_across_copies(&mut self, _: usize) -> Option<InFlight> {
        None
    }

    fn norms(&self) -> Vec<SquaredNorm> {
        self.means.norms()
    }

    fn finish(&mut self, step: StepEnd) -> Result<Vec<Tensor<1>>> {
        let present = step.present;
        let buckets = self.means.finish(step)?;
        if buckets.is_empty() {
            return Ok(buckets);
        }
        self.means.comm.clone().group().traced("PowerSGD", || self.sum_compressed(buckets, present))
    }

    fn commit(&mut self, buckets: &[Tensor<1>]) {
        self.feedback.append(&mut self.next_feedback);
        self.means.commit(buckets);
    }

    fn save(&self) -> Option<Compression> {
        let (copy, copies) = self.means.comm.copy();
        Some(Compression { copy, copies, feedback: self.feedback.clone() })
    }

    fn restore(&mut self, saved: Option<Compression>) {
        if saved.is_none() {
            say::warn_for_job("the checkpoint has no error memory for PowerSGD, so that starts at zero");
        }
        self.feedback = saved.map(|saved| saved.feedback).unwrap_or_default();
    }
}

impl PowerSgd {
    pub(super) fn new(rank: usize, comm: &Comm, plan: &Arc<Plan>) -> Self {
        let [feedback, next_feedback] = Default::default();
        Self { rank, means: Means::new(comm, plan), feedback, next_feedback }
    }

    /// Sums the copies' `buckets` through their factors, for the parameters that are `present`. Collective.
    fn sum_compressed(&mut self, buckets: Vec<Tensor<1>>, present: &[bool]) -> Result<Vec<Tensor<1>>> {
        let Means { comm, plan, .. } = &self.means;
        let rank = self.rank;
        let read = |flat: Tensor<1>| flat.cast(DType::F32).try_into_data().map_err(|error| comm.abort(error));
        let mut buckets = buckets.into_iter().map(read).collect::<Result<Vec<_>, _>>()?;
        let mut parts = cut(comm.layout(), plan, rank);
        parts.retain(|part| present[part.index]);
        for part in &mut parts {
            let gradient = &floats(&mut buckets[part.bucket])[part.place.clone()];
            part.sum =
                match self.feedback.get(&part.index).filter(|known| known.error.len() == gradient.len()) {
                    Some(known) => {
                        gradient.iter().zip(&known.error).map(|(value, error)| value + error).collect()
                    }
                    None => gradient.into(),
                };
        }

        // The elements that are not compressed travel with the left factors.
        let project = |part: &Part| {
            let mut message = [&part.sum[..part.rows.start], &part.sum[part.rows.end..]].concat();
            if part.is_compressed() {
                let right = right_factor(self.feedback.get(&part.index), rank, part.columns);
                message.extend(low_rank::times_right(part.matrix(), part.columns, &right));
            }
            message
        };
        let mut lefts = self.sum_over_copies(&Vec::from_iter(parts.iter().map(project)))?;
        let mut own_rights = Vec::new();
        for (part, left) in parts.iter().zip(&mut lefts) {
            let result = &mut floats(&mut buckets[part.bucket])[part.place.clone()];
            let plain: Vec<_> = left.drain(..part.sum.len() - part.rows.len()).collect();
            result[..part.rows.start].copy_from_slice(&plain[..part.rows.start]);
            result[part.rows.end..].copy_from_slice(&plain[part.rows.start..]);
            own_rights.push(if part.is_compressed() {
                low_rank::orthonormalize(left, part.rows.len() / part.columns);
                low_rank::times_left(part.matrix(), part.columns, left)
            } else {
                Vec::new()
            });
        }
        let rights = self.sum_over_copies(&own_rights)?;

        for (((part, left), own_right), right) in parts.into_iter().zip(lefts).zip(own_rights).zip(rights) {
            let Part { index, bucket, place, sum: mut error, rows, columns } = part;
            if !rows.is_empty() {
                let result = &mut floats(&mut buckets[bucket])[place];
                low_rank::set_product(&mut result[rows.clone()], columns, &left, &right);
                low_rank::subtract_product(&mut error[rows.clone()], columns, &left, &own_right);
            }
            error[..rows.start].fill(0.0);
            error[rows.end..].fill(0.0);
            if comm.catalog()[index].shape.len() > 1 {
                self.next_feedback.insert(index, Feedback { error, right });
            }
        }
        let device = &comm.catalog().device;
        let restore = |(data, dtype)| AnyTensor::from_data(data, device).cast(dtype).flat();
        Ok(buckets.into_iter().zip(plan.buckets.iter().map(|bucket| bucket.dtype)).map(restore).collect())
    }

    /// Sums all the `messages` in one collective.
    fn sum_over_copies(&self, messages: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
        let joined = messages.concat();
        let len = joined.len();
        let own = Tensor::<1>::from_data(TensorData::new(joined, [len]), &Device::flex());
        let mut sum =
            reading::now(self.means.comm.sum_across_copies(own).wait()?).map_err(DdpError::Device)?;
        // NCCL's errors come after its results.
        self.means.comm.check()?;
        let mut rest = &*floats(&mut sum);
        Ok(messages
            .iter()
            .map(|message| rest.split_off(..message.len()).expect("it is as long").into())
            .collect())
    }
}

fn floats(data: &mut TensorData) -> &mut [f32] {
    if data.num_elements() == 0 { &mut [] } else { data.as_mut_slice().expect("it is f32") }
}

/// Each parameter's part of the buckets, without its `sum`.
fn cut(layout: &Layout, plan: &Plan, rank: usize) -> Vec<Part> {
    let mut parts = Vec::new();
    for (bucket, members) in plan.buckets.iter().enumerate() {
        let mut start = 0;
        for index in members.params.iter().copied() {
            let own = layout.own_range(index);
            let columns = layout.catalog[index].shape[1..].iter().product();
            if !own.is_empty() {
                let rows = compressed_rows(own.clone(), columns, rank);
                let place = start..start + own.len();
                parts.push(Part { index, bucket, place, sum: Vec::new(), rows, columns });
            }
            start += layout.own_room(index);
        }
    }
    parts
}

/// The whole rows among a matrix's `own` elements, counted from the first of those. Empty if they are not worth it.
fn compressed_rows(own: Range<usize>, columns: usize, rank: usize) -> Range<usize> {
    let first = own.start.div_ceil(columns);
    let rows = (own.end / columns).saturating_sub(first);
    if (rows + columns).saturating_mul(rank).saturating_mul(LEAST_SAVING) >= rows * columns {
        return 0..0;
    }
    let start = first * columns - own.start;
    start..start + rows * columns
}

/// The last step's right factor, made orthonormal. A vector that is missing or zero starts anew, since a zero would
/// stay one for good.
fn right_factor(known: Option<&Feedback>, rank: usize, columns: usize) -> Vec<f32> {
    let mut right = known.map_or(Vec::new(), |known| known.right.clone());
    right.resize(rank * columns, 0.0);
    for (number, vector) in right.chunks_exact_mut(columns).enumerate() {
        if vector.iter().all(|value| *value == 0.0) {
            vector.iter_mut().zip(number * columns..).for_each(|(value, at)| *value = starting_value(at));
        }
    }
    low_rank::orthonormalize(&mut right, columns);
    right
}

/// Output number `at` of SplitMix64, between -1 and 1. `tests/power-sgd/record.py` gives PyTorch the same.
fn starting_value(at: usize) -> f32 {
    let mut bits = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((bits ^ (bits >> 31)) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_rows_are_compressed_and_only_if_that_halves_them() {
        assert_eq!(compressed_rows(0..400, 20, 4), 0..400);
        assert_eq!(compressed_rows(0..400, 20, 5), 0..0);
        assert_eq!(compressed_rows(30..430, 20, 1), 10..390);
        assert_eq!(compressed_rows(5..15, 20, 1), 0..0);
        assert_eq!(compressed_rows(0..1000, 1, 1), 0..0);
    }
}
