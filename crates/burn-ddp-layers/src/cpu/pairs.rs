//! Products in bf16. One instruction multiplies two pairs of bf16 values, and adds both products to an f32.
//!
//! A *pair* is two neighbouring terms of a sum, in the place of one f32. So packing, tables and tiles treat pairs as
//! they treat f32, over half the depth, and only the innermost instruction differs.

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use half::bf16;

use super::buffer::{Scratch, Unwritten};
use super::float::Float;
use super::host::{Host, HostMatrix};
use super::matrix::{Mat, MatMut, copy};
use super::simd::{Isa, Vector, vectorized};
use super::threads;

/// Rows that are read two at a time, as one row of pairs. They are numbered as `[.., terms, run]`, and the rows of pairs
/// as `[.., terms / 2, run]`. An odd last term is paired with 0.
#[derive(Clone, Copy)]
pub(super) struct RowPairs<'a, T = bf16> {
    pub(super) rows: Mat<'a, T>,
    pub(super) terms: usize,
    pub(super) run: usize,
}

impl<'a, T: Float> RowPairs<'a, T> {
    /// The row that has the first halves of a row of pairs, and its term.
    #[inline(always)]
    fn locate(&self, row: usize) -> (usize, usize) {
        let pairs = self.terms.div_ceil(2);
        let term = row / self.run % pairs * 2;
        ((row / self.run / pairs * self.terms + term) * self.run + row % self.run, term)
    }

    /// A block that has all that these rows of pairs are made of.
    pub(super) fn source_of(&self, rows: Range<usize>, cols: Range<usize>) -> Mat<'a, T> {
        let end = self.locate(rows.end - 1).0 + self.run + 1;
        self.rows.block(self.locate(rows.start).0..end.min(self.rows.rows), cols)
    }

    /// These rows of pairs, written to `scratch`.
    pub(super) fn block<'s>(
        &self,
        isa: Isa,
        rows: Range<usize>,
        cols: Range<usize>,
        scratch: &'s mut Scratch,
    ) -> Mat<'s> {
        let shape = [rows.len(), cols.len()];
        let values = scratch.room(shape[0] * shape[1]);
        let part = Self { rows: self.rows.block(0..self.rows.rows, cols), ..*self };
        vectorized!(isa, interleave(part, rows.start, MatMut::new(values, shape, shape[1])));
        Mat::new(values, shape, shape[1])
    }
}

/// Writes the rows of pairs from `first` on.
#[inline(always)]
fn interleave<V: Vector>(from: RowPairs<impl Float>, first: usize, mut result: MatMut) {
    let RowPairs { rows, terms, run } = from;
    let (mut row, mut term) = from.locate(first);
    let mut place = first % run;
    for index in 0..result.shape()[0] {
        let (low, result) = (rows.row(row), result.row(index));
        let high = (term + 1 < terms).then(|| rows.row(row + run));
        for at in V::starts(low.len()) {
            let high = if let Some(high) = high { V::read(&high[at..]) } else { V::zero() };
            V::read(&low[at..]).pair(high).write(&mut result[at..]);
        }
        // Counting on is quicker than `locate`, for the short rows of a kernel's taps.
        (row, place) = (row + 1, place + 1);
        if place == run {
            row += if high.is_some() { run } else { 0 };
            (place, term) = (0, if term + 2 < terms { term + 2 } else { 0 });
        }
    }
}

/// Takes `tensor` as `[.., terms, inner]`, and gives `[.., terms / 2, inner]` pairs.
fn across(isa: Isa, tensor: AnyTensor, terms: usize, inner: usize) -> Vec<f32> {
    let tensor = Host::<bf16>::of(tensor);
    let from = RowPairs { rows: Mat::new(&tensor, [tensor.len() / inner, inner], inner), terms, run: 1 };
    let mut result = Unwritten::new(tensor.len() / terms * terms.div_ceil(2));
    let share = threads::items_per_task(inner);
    threads::for_each(result.chunks_mut(share * inner).enumerate(), |(task, result)| {
        let shape = [result.len() / inner, inner];
        vectorized!(isa, interleave(from, task * share, MatMut::new(result, shape, inner)));
    });
    // SAFETY: each task has written all of its chunk.
    unsafe { result.assume_written() }
}

/// Rounds a matrix to bf16 and pairs its columns, in `scratch`. It must be stored by rows or by columns.
pub(super) fn of_columns<'s>(isa: Isa, matrix: Mat, scratch: &'s mut Scratch) -> Mat<'s> {
    let [rows, terms] = [matrix.rows, matrix.cols];
    let pairs = terms.div_ceil(2);
    if matrix.col_stride != 1 {
        let columns = RowPairs { rows: matrix.transposed(), terms, run: 1 };
        return columns.block(isa, 0..pairs, 0..rows, scratch).transposed();
    }
    let values = scratch.room(rows * pairs);
    // An odd last term is paired with 0.
    values.iter_mut().skip(pairs - 1).step_by(pairs).for_each(|last| *last = 0.0);
    let halves = MatMut::new(bytemuck::cast_slice_mut::<_, bf16>(values), [rows, terms], 2 * pairs);
    vectorized!(isa, copy(matrix, halves));
    Mat::new(values, [rows, pairs], pairs)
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
