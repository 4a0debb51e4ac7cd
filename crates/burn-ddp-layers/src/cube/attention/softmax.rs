//! The causal softmax of a block's scores, in place, with a team for each row.

use burn_ddp_kernels::cube::team::{self, Team};
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

/// Rows of scores are padded to whole vectors of this many elements.
pub(super) const PADDING: usize = 8;

/// Which keys each row of a block sees.
#[derive(CubeType, CubeLaunch)]
struct Mask {
    /// The rows of all matrices together.
    rows: usize,
    /// The positions in each matrix, and the rows for each position.
    queries: usize,
    members: usize,
    /// The number of keys. The last position sees them all.
    keys: usize,
    /// The vectors in a row, with its padding.
    vectors: usize,
}

/// Vector `at` of a row, with `instead` for all but the row's first `seen` elements.
#[cube]
fn masked<N: Size>(values: Vector<f32, N>, at: usize, seen: usize, instead: f32) -> Vector<f32, N> {
    let mut kept = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..N::value() {
        kept.insert(index, select(at * N::value() + index < seen, values.extract(index), instead));
    }
    kept
}

/// Turns scores into weights. If it `differentiates`, it also turns the weights' gradient, in `slopes`, into that
/// of the unscaled scores.
#[cube(launch)]
fn causal_softmax<F: Float, N: Size>(
    scores: &mut [Vector<F, N>],
    slopes: &mut [Vector<F, N>],
    mask: &Mask,
    scale: f32,
    #[comptime] differentiates: bool,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let row = team::position();
    if row >= mask.rows {
        terminate!();
    }
    let units = comptime![team.units];
    let start = row * mask.vectors;
    let seen = mask.keys - mask.queries + row / mask.members % mask.queries + 1;
    let seen_vectors = seen.div_ceil(N::value());
    let zero = Vector::<f32, N>::new(0.0f32);
    let scale = Vector::<f32, N>::new(scale);

    let first = f32::cast_from(scores[start].extract(0usize));
    let mut largest = Vector::<f32, N>::new(first);
    for at in range_stepped(team::unit(), seen_vectors, units) {
        largest = max(largest, masked::<N>(Vector::cast_from(scores[start + at]), at, seen, first));
    }
    let largest = Vector::<f32, N>::new(team::largest::<N>(largest, team));

    let mut sum = zero;
    let mut dot = zero;
    for at in range_stepped(team::unit(), seen_vectors, units) {
        let weights = ((Vector::cast_from(scores[start + at]) - largest) * scale).exp();
        sum += masked::<N>(weights, at, seen, 0.0f32);
        if differentiates {
            dot += masked::<N>(weights * Vector::cast_from(slopes[start + at]), at, seen, 0.0f32);
        }
    }
    let inverse = Vector::<f32, N>::new(1.0f32 / team::sum::<N>(sum, team));
    let mut mean = zero;
    if differentiates {
        mean = Vector::new(team::sum::<N>(dot, team)) * inverse;
    }

    for at in range_stepped(team::unit(), mask.vectors, units) {
        let mut weights = zero;
        let mut slope = zero;
        if at < seen_vectors {
            let all = ((Vector::cast_from(scores[start + at]) - largest) * scale).exp() * inverse;
            weights = masked::<N>(all, at, seen, 0.0f32);
            if differentiates {
                slope = masked::<N>(
                    (Vector::cast_from(slopes[start + at]) - mean) * all * scale,
                    at,
                    seen,
                    0.0f32,
                );
            }
        }
        scores[start + at] = Vector::cast_from(weights);
        if differentiates {
            slopes[start + at] = Vector::cast_from(slope);
        }
    }
}

/// Both are whole buffers of `[matrices, rows, padded keys]`, with `members` rows for each position.
pub(super) fn apply(
    scores: &CubeTensor,
    slopes: Option<&CubeTensor>,
    keys: usize,
    members: usize,
    scale: f32,
) {
    let [matrices, rows, pitch] = scores.meta.shape().dims();
    let vector = burn_ddp_kernels::cube::buffer::vector_size([scores]);
    let team = Team::for_row(&scores.client, keys);
    let (count, dim) = team.grid(&scores.client, matrices * rows);
    causal_softmax::launch(
        &scores.client,
        count,
        dim,
        vector,
        flat_arg(scores),
        flat_arg(slopes.unwrap_or(scores)),
        MaskLaunch::new(matrices * rows, rows / members, members, keys, pitch / vector),
        scale,
        slopes.is_some(),
        team,
        element(scores.dtype),
    );
}
