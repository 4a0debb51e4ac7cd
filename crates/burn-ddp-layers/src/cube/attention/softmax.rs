//! The masked softmax of a block's scores, with a team for each row.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, vector_size};
use burn_ddp_kernels::cube::team::{self, Team};
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::Extras;
use super::block::Block;
use crate::arguments::{Weighting, score_scale};
use crate::cube::dropout;
use crate::mask::Spans;

/// Below every score. WGSL has no infinity.
const LOWEST: f32 = -3.0e38;

/// Where a block lies, and how far its queries see.
#[derive(CubeType, CubeLaunch)]
struct Layout {
    /// The rows of all matrices together.
    rows: usize,
    /// The matrices of each sample, and the rows for each position.
    key_heads: usize,
    members: usize,
    /// The block's first query and its number of them, and the number in all blocks.
    first_query: usize,
    queries: usize,
    all_queries: usize,
    /// The block's first key and its number of them.
    first_key: usize,
    keys: usize,
    /// The vectors in a row, with its padding.
    vectors: usize,
    /// As in `Spans`.
    first_position: usize,
    before: usize,
    after: usize,
}

/// What a launch does besides the softmax.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Parts {
    /// Turns the weights' gradient, in `slopes`, into that of the unscaled scores.
    differentiates: bool,
    /// Takes each query's first key and the end of its keys from `table`.
    has_table: bool,
    drops: bool,
    /// Writes to the buffers of another type, and not in place.
    converts: bool,
}

/// Vector `at` of a row, with `instead` for the elements that are not in `from..until`.
#[cube]
fn masked<N: Size>(
    values: Vector<f32, N>,
    at: usize,
    from: usize,
    until: usize,
    instead: f32,
) -> Vector<f32, N> {
    let mut kept = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..N::value() {
        let column = at * N::value() + index;
        kept.insert(index, select(column >= from && column < until, values.extract(index), instead));
    }
    kept
}

/// The column that `key` has in the block, or the nearest end of the block.
#[cube]
fn column_of(key: usize, layout: &Layout) -> usize {
    min(max(key, layout.first_key) - layout.first_key, layout.keys)
}

/// Turns scores into weights, after dropout.
#[cube(launch)]
fn masked_softmax<F: Float, N: Size>(
    scores: &mut [Vector<f32, N>],
    slopes: &mut [Vector<f32, N>],
    converted_weights: &mut [Vector<F, N>],
    converted_slopes: &mut [Vector<F, N>],
    table: &[i32],
    seed: &[f32],
    layout: &Layout,
    scale: f32,
    threshold: u32,
    kept_scale: f32,
    #[comptime] parts: Parts,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let row = team::position();
    if row >= layout.rows {
        terminate!();
    }
    let units = comptime![team.units];
    let start = row * layout.vectors;
    let matrix = row / layout.members / layout.queries;
    let query = layout.first_query + row / layout.members % layout.queries;
    let position = layout.first_position + query;
    let mut from = column_of(max(position, layout.before) - layout.before, layout);
    let mut until = column_of(position + layout.after + 1, layout);
    if comptime![parts.has_table] {
        let entry = 2 * (matrix / layout.key_heads * layout.all_queries + query);
        from = column_of(table[entry] as usize, layout);
        until = column_of(table[entry + 1] as usize, layout);
    }
    let mut key = 0u32;
    if comptime![parts.drops] {
        key =
            dropout::key(seed, (matrix * layout.members + row % layout.members) * layout.all_queries + query);
    }
    let first_vector = from / N::value();
    let end_vector = until.div_ceil(N::value());
    let zero = Vector::<f32, N>::new(0.0f32);
    let scale = Vector::<f32, N>::new(scale);

    let mut largest = Vector::<f32, N>::new(LOWEST);
    for at in range_stepped(first_vector + team::unit(), end_vector, units) {
        largest = max(largest, masked::<N>(scores[start + at], at, from, until, LOWEST));
    }
    let largest = Vector::<f32, N>::new(team::largest::<N>(largest, team));

    let mut sum = zero;
    let mut dot = zero;
    for at in range_stepped(first_vector + team::unit(), end_vector, units) {
        let weights = ((scores[start + at] - largest) * scale).exp();
        sum += masked::<N>(weights, at, from, until, 0.0f32);
        if comptime![parts.differentiates] {
            let mut terms = weights * slopes[start + at];
            if comptime![parts.drops] {
                terms *=
                    dropout::factors::<N>(key, layout.first_key + at * N::value(), threshold, kept_scale);
            }
            dot += masked::<N>(terms, at, from, until, 0.0f32);
        }
    }
    let inverse = Vector::<f32, N>::new(1.0f32 / team::sum::<N>(sum, team));
    let mut mean = zero;
    if comptime![parts.differentiates] {
        mean = Vector::new(team::sum::<N>(dot, team)) * inverse;
    }

    for at in range_stepped(team::unit(), layout.vectors, units) {
        let mut weights = zero;
        let mut slope = zero;
        if at >= first_vector && at < end_vector {
            let all = ((scores[start + at] - largest) * scale).exp() * inverse;
            let mut factors = Vector::<f32, N>::new(1.0f32);
            if comptime![parts.drops] {
                factors =
                    dropout::factors::<N>(key, layout.first_key + at * N::value(), threshold, kept_scale);
            }
            weights = masked::<N>(all * factors, at, from, until, 0.0f32);
            if comptime![parts.differentiates] {
                let centered = slopes[start + at] * factors - mean;
                // A lone key has the weight 1 at any score. Under dropout, rounding would give it a slope.
                let end = select(until > from + 1, until, from);
                slope = masked::<N>(centered * all * scale, at, from, end, 0.0f32);
            }
        }
        if comptime![parts.converts] {
            converted_weights[start + at] = Vector::cast_from(weights);
            if comptime![parts.differentiates] {
                converted_slopes[start + at] = Vector::cast_from(slope);
            }
        } else {
            scores[start + at] = weights;
            if comptime![parts.differentiates] {
                slopes[start + at] = slope;
            }
        }
    }
}

/// A [`Weighting`], inside an operation.
pub(super) struct Softmax {
    pub(super) spans: Spans,
    /// The threshold and the scale of the dropout.
    dropout: (u32, f32),
    table: Option<CubeTensor>,
    seed: Option<CubeTensor>,
}

impl Softmax {
    /// Each query's first key and the end of its keys, unless those follow from its position.
    pub(super) fn upload(spans: &Spans, device: &Device) -> Option<AnyTensor> {
        (!spans.is_whole()).then(|| {
            let bounds: Vec<_> = spans.each().flat_map(|seen| [seen.start as i32, seen.end as i32]).collect();
            let len = bounds.len();
            let table = Tensor::<1, Int>::from_data(TensorData::new(bounds, [len]), (device, DType::I32));
            AnyTensor::new(table.into_dispatch())
        })
    }

    /// A function that makes the softmax from the buffers of that table and of the seed.
    pub(super) fn prepare(
        Weighting { spans, dropping }: &Weighting,
    ) -> impl FnOnce(Extras<CubeTensor>) -> Self + Send + use<> {
        let dropout = dropping.as_ref().map_or((0, 1.0), |dropping| (dropping.threshold, dropping.scale));
        let spans = spans.clone();
        move |[table, seed]| Self { spans, dropout, table, seed }
    }

    pub(super) fn drops(&self) -> bool {
        self.seed.is_some()
    }

    /// The weights, and the gradient of the scores if there is one of the weights, in the dtype of `queries`.
    /// All are whole buffers of `[matrices, rows, padded keys]`.
    pub(super) fn apply(
        &self,
        block: &Block,
        queries: &CubeTensor,
        scores: CubeTensor,
        slopes: Option<CubeTensor>,
    ) -> (CubeTensor, Option<CubeTensor>) {
        let converts = queries.dtype != scores.dtype;
        let result = |source: &CubeTensor| {
            if converts {
                allocate_shaped(source, source.meta.shape(), queries.dtype)
            } else {
                source.clone()
            }
        };
        let weights = result(&scores);
        let of_scores = slopes.as_ref().map(result);
        let scores = &scores;
        let [matrices, rows, pitch] = scores.meta.shape().dims();
        let vector = vector_size([scores]);
        let team = Team::for_row(&scores.client, block.keys.len());
        let (count, dim) = team.grid(&scores.client, matrices * rows);
        let layout = LayoutLaunch::new(
            matrices * rows,
            matrices / self.spans.rows.len(),
            block.members,
            block.queries.start,
            block.queries.len(),
            self.spans.queries,
            block.keys.start,
            block.keys.len(),
            pitch / vector,
            self.spans.first_position,
            self.spans.before,
            self.spans.after,
        );
        masked_softmax::launch(
            &scores.client,
            count,
            dim,
            vector,
            flat_arg(scores),
            flat_arg(slopes.as_ref().unwrap_or(scores)),
            flat_arg(&weights),
            flat_arg(of_scores.as_ref().unwrap_or(&weights)),
            flat_arg(self.table.as_ref().unwrap_or(scores)),
            flat_arg(self.seed.as_ref().unwrap_or(scores)),
            layout,
            score_scale(queries.meta.shape()[2]) as f32,
            self.dropout.0,
            self.dropout.1,
            Parts {
                differentiates: slopes.is_some(),
                has_table: self.table.is_some(),
                drops: self.drops(),
                converts,
            },
            team,
            element(weights.dtype),
        );
        (weights, of_scores)
    }
}
