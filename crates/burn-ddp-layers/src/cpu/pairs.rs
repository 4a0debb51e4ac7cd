//! Products in bf16. One instruction multiplies two pairs of bf16 values, and adds both products to an f32.
//!
//! A *pair* is two neighbouring terms of a sum, in the place of one f32. So packing, tables and tiles treat pairs as
//! they treat f32, over half the depth, and only the innermost instruction differs.

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use half::bf16;

use super::buffer::{Slot, Target, Unwritten};
use super::host::{Host, HostMatrix};
use super::matrix::Mat;
use super::simd::{Isa, Vector, vectorized};
use super::threads;

/// Takes `tensor` as `[.., terms, inner]`, and gives `[.., terms / 2, inner]` pairs. An odd last term is paired with 0.
pub(super) fn across(isa: Isa, tensor: AnyTensor, terms: usize, inner: usize) -> Vec<f32> {
    let tensor = Host::<bf16>::of(tensor);
    let pairs = terms.div_ceil(2);
    let mut result = Unwritten::new(tensor.len() / terms * pairs);
    let share = threads::items_per_task(inner);
    threads::for_each(result.chunks_mut(share * inner).enumerate(), |(task, result)| {
        vectorized!(isa, interleave(&tensor, [terms, inner], task * share, result));
    });
    // SAFETY: each task has written all of its chunk.
    unsafe { result.assume_written() }
}

/// Writes rows of pairs, from row `first` on. The compiler vectorises it.
#[inline(always)]
#[allow(clippy::extra_unused_type_parameters)]
fn interleave<V: Vector>(values: &[bf16], [terms, inner]: [usize; 2], first: usize, result: &mut [Slot]) {
    let pairs = terms.div_ceil(2);
    let (mut block, mut term) = (first / pairs, first % pairs * 2);
    let bits = |value: &bf16| u32::from(value.to_bits());
    for row in result.chunks_mut(inner) {
        let (low, rest) = values[(block * terms + term) * inner..].split_at(inner);
        if term + 1 < terms {
            for ((pair, low), high) in row.iter_mut().zip(low).zip(rest) {
                pair.set(f32::from_bits(bits(low) | bits(high) << 16));
            }
        } else {
            row.iter_mut().zip(low).for_each(|(pair, low)| pair.set(f32::from_bits(bits(low))));
        }
        (block, term) = if term + 2 < terms { (block, term + 2) } else { (block + 1, 0) };
    }
}

/// A matrix whose columns have been paired.
pub(super) struct Paired {
    stored: HostMatrix,
    copy: Option<Vec<f32>>,
    shape: [usize; 2],
}

impl Paired {
    /// `matrix` is not empty. If it is in bf16 and stored by rows of an even length, it is read in place.
    pub(super) fn new(isa: Isa, matrix: Tensor<2>) -> Self {
        let [rows, terms] = matrix.dims();
        let stored = HostMatrix::as_stored(AnyTensor::from(matrix).cast(DType::BF16).typed());
        let is_in_pairs = terms.is_multiple_of(2)
            && !stored.is_transposed
            && bytemuck::try_cast_slice::<bf16, f32>(stored.view().values).is_ok();
        let inner = if stored.is_transposed { rows } else { 1 };
        let copy = (!is_in_pairs).then(|| across(isa, stored.storage(), terms, inner));
        Self { stored, copy, shape: [rows, terms.div_ceil(2)] }
    }

    pub(super) fn view(&self) -> Mat<'_> {
        let [rows, pairs] = self.shape;
        let values = self
            .copy
            .as_deref()
            .unwrap_or_else(|| bytemuck::cast_slice::<bf16, _>(self.stored.view().values));
        if self.stored.is_transposed {
            Mat::new(values, [pairs, rows], rows).transposed()
        } else {
            Mat::new(values, [rows, pairs], pairs)
        }
    }
}
