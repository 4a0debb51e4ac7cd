//! A block's scores, and their way to weights and back.

use std::ops::Range;

use crate::cpu::buffer::{Scratch, spread_stride};
use crate::cpu::dropout::Hash;
use crate::cpu::matmul::Rounding;
use crate::cpu::matrix::{Mat, MatMut, ranges};
use crate::cpu::product::Onto;
use crate::cpu::simd::{Vector, math};
use crate::mask::{QueryGroup, Spans};

/// The most queries in a block.
const BLOCK: usize = 64;

/// Some queries of one group and one head.
pub(super) struct Block<'a> {
    spans: &'a Spans,
    group: &'a QueryGroup,
    pub(super) queries: Range<usize>,
    /// The keys that any of them sees.
    pub(super) keys: Range<usize>,
    /// The dropout, with the row that it has for the first of these queries.
    dropout: Option<(Hash, usize)>,
}

impl<'a> Block<'a> {
    /// The blocks of one head. Its `number` counts through all samples.
    pub(super) fn all(
        spans: &'a Spans,
        sample: usize,
        number: usize,
        hash: Option<Hash>,
    ) -> impl Iterator<Item = Self> {
        spans.rows[sample].iter().flat_map(move |group| {
            ranges(group.queries.len(), BLOCK).map(move |own| {
                let queries = group.queries.start + own.start..group.queries.start + own.end;
                let dropout = hash.map(|hash| (hash, number * spans.queries + queries.start));
                Self { spans, group, keys: spans.seen(group, queries.clone()), queries, dropout }
            })
        })
    }

    /// The columns of the block that a row of it sees.
    #[inline(always)]
    fn seen(&self, row: usize) -> Range<usize> {
        let query = self.queries.start + row;
        let seen = self.spans.seen(self.group, query..query + 1);
        seen.start - self.keys.start..seen.end - self.keys.start
    }
}

/// A value for each query and key of a block.
pub(super) struct Scores {
    values: Scratch,
    stride: usize,
    shape: [usize; 2],
}

impl Scores {
    pub(super) fn new(keys: usize) -> Self {
        let stride = spread_stride(keys);
        Self { values: Scratch::stale(BLOCK * stride), stride, shape: [0, 0] }
    }

    /// Sets the scores to `queries · keysᵀ`.
    pub(super) fn set(&mut self, multiplier: &mut Rounding, queries: Mat, keys: Mat) {
        self.shape = [queries.rows, keys.rows];
        let scores = MatMut::new(&mut self.values, self.shape, self.stride);
        multiplier.run(queries, keys.transposed(), Onto::Zero, scores);
    }

    pub(super) fn view(&self) -> Mat<'_> {
        Mat::new(&self.values, self.shape, self.stride)
    }

    #[inline(always)]
    fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.shape[1]]
    }
}

/// Turns scores into weights, after dropout.
#[inline(always)]
pub(super) fn weigh<V: Vector>(block: &Block, scores: &mut Scores, scale: f32) {
    for row in 0..block.queries.len() {
        let seen = block.seen(row);
        let first_key = block.keys.start + seen.start;
        let weights = hide_others(scores.row(row), seen);
        softmax::<V>(weights, scale);
        if let Some((hash, first_row)) = block.dropout {
            drop_some(hash, first_row + row, first_key, weights);
        }
    }
}

/// As [`weigh`]. It also turns the gradient of those weights, in `slopes`, into that of the unscaled scores.
#[inline(always)]
pub(super) fn differentiate<V: Vector>(block: &Block, scores: &mut Scores, slopes: &mut Scores, scale: f32) {
    for row in 0..block.queries.len() {
        let seen = block.seen(row);
        let first_key = block.keys.start + seen.start;
        let weights = hide_others(scores.row(row), seen.clone());
        let slopes = hide_others(slopes.row(row), seen);
        softmax::<V>(weights, scale);
        if let Some((hash, first_row)) = block.dropout {
            drop_some(hash, first_row + row, first_key, slopes);
        }
        let mut mean = V::zero();
        for at in V::starts(slopes.len()) {
            mean = V::read(&slopes[at..]).mul_add(V::read(&weights[at..]), mean);
        }
        let mean = V::splat(mean.sum());
        for at in V::starts(slopes.len()) {
            ((V::read(&slopes[at..]) - mean) * V::read(&weights[at..]) * V::splat(scale))
                .write(&mut slopes[at..]);
        }
        if let Some((hash, first_row)) = block.dropout {
            drop_some(hash, first_row + row, first_key, weights);
        }
    }
}

/// Clears all of `row` but the part that is `seen`, and returns that.
#[inline(always)]
fn hide_others(row: &mut [f32], seen: Range<usize>) -> &mut [f32] {
    row[..seen.start].fill(0.0);
    row[seen.end..].fill(0.0);
    &mut row[seen]
}

#[inline(always)]
fn softmax<V: Vector>(scores: &mut [f32], scale: f32) {
    math::exponentiate::<V>(scores, scale);
    math::scale::<V>(scores, math::sum::<V>(scores).recip() as f32);
}

#[inline(always)]
fn drop_some(hash: Hash, row: usize, first_column: usize, values: &mut [f32]) {
    let key = hash.key(row);
    for (column, value) in values.iter_mut().enumerate() {
        *value *= hash.factor(key, first_column.wrapping_add(column));
    }
}
