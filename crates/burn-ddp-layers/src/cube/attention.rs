//! Causal attention, a block of queries at a time: Burn's matrix products, with a kernel between them.
//! Only that block's scores ever exist, and backward computes them again.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::launch::{Work, element, launch};
use super::linear::matmul;
use super::reduce::{row_largest, total};
use crate::attention::score_scale;

/// The scores in a block, if that leaves it at least the fewest queries, and at most the most.
const BLOCK_SCORES: usize = 1 << 26;
const BLOCK_QUERIES: (usize, usize) = (64, 256);

/// A row is a query against `keys` keys. Rows repeat the block's `queries`, of which the last sees all.
#[cube(launch)]
fn causal_softmax<F: Float>(
    scores: &[F],
    weights: &mut [F],
    queries: usize,
    keys: usize,
    scale: f32,
    #[comptime] units: usize,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= weights.len() / keys {
        terminate!();
    }
    let start = CUBE_POS * keys;
    let seen = keys - queries + CUBE_POS % queries + 1;
    let largest = row_largest::<F>(scores, start, seen, units);
    let mut sum = 0.0f32;
    for at in range_stepped(UNIT_POS as usize, seen, units) {
        sum += ((f32::cast_from(scores[start + at]) - largest) * scale).exp();
    }
    let sum = total(sum, units);
    for at in range_stepped(UNIT_POS as usize, keys, units) {
        let mut weight = 0.0f32;
        if at < seen {
            weight = ((f32::cast_from(scores[start + at]) - largest) * scale).exp() / sum;
        }
        weights[start + at] = F::cast_from(weight);
    }
}

/// Turns the weights' gradient into that of the unscaled scores.
#[cube(launch)]
fn through_softmax<F: Float>(
    gradient: &[F],
    weights: &[F],
    slopes: &mut [F],
    keys: usize,
    scale: f32,
    #[comptime] units: usize,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= slopes.len() / keys {
        terminate!();
    }
    let start = CUBE_POS * keys;
    let mut sum = 0.0f32;
    for at in range_stepped(start + UNIT_POS as usize, start + keys, units) {
        sum += f32::cast_from(gradient[at]) * f32::cast_from(weights[at]);
    }
    let mean = total(sum, units);
    for at in range_stepped(start + UNIT_POS as usize, start + keys, units) {
        slopes[at] =
            F::cast_from((f32::cast_from(gradient[at]) - mean) * f32::cast_from(weights[at]) * scale);
    }
}

/// Some queries, and the keys that the last of them sees.
#[derive(Clone, Copy)]
struct Block {
    start: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    key_heads: usize,
}

impl Block {
    /// The last comes first, as it sees every key.
    fn all(
        [batch, heads, queries, _]: [usize; 4],
        [_, key_heads, keys, _]: [usize; 4],
    ) -> impl Iterator<Item = Self> {
        let size = (BLOCK_SCORES / (batch * heads * keys)).clamp(BLOCK_QUERIES.0, BLOCK_QUERIES.1);
        (0..queries).step_by(size).rev().map(move |start| {
            let end = queries.min(start + size);
            Self { start, queries: end - start, keys: end + keys - queries, heads, key_heads }
        })
    }

    /// Its rows of a tensor like the query, with the heads that share a key's one below the other.
    fn rows(self, tensor: &Tensor<4>) -> Tensor<4> {
        let ([batch, .., width], rows) = (tensor.dims(), self.heads / self.key_heads * self.queries);
        tensor.clone().narrow(2, self.start, self.queries).reshape([batch, self.key_heads, rows, width])
    }

    /// The reverse of `rows`.
    fn by_head(self, rows: Tensor<4>) -> Tensor<4> {
        let [batch, .., width] = rows.dims();
        rows.reshape([batch, self.heads, self.queries, width])
    }

    fn seen(self, tensor: &Tensor<4>) -> Tensor<4> {
        tensor.clone().narrow(2, 0, self.keys)
    }

    fn weights(self, query: Tensor<4>, key: Tensor<4>) -> Tensor<4> {
        let (scale, scores) = (score_scale(query.dims()[3]) as f32, matmul(query, key.swap_dims(2, 3)));
        let (shape, dtype, Self { queries, keys, .. }) = (scores.dims(), scores.dtype(), self);
        let [weights] = launch(
            "causal_softmax",
            by_rows(shape),
            [scores.into()],
            [(&shape, dtype)],
            move |grid, [scores], [weights]| {
                let (client, dtype) = (&grid.client, element(dtype));
                causal_softmax::launch(
                    client, grid.count, grid.dim, scores, weights, queries, keys, scale, grid.units, dtype,
                );
            },
        );
        weights.typed()
    }
}

fn by_rows([batch, heads, queries, keys]: [usize; 4]) -> Work {
    Work::Rows { rows: batch * heads * queries, width: keys }
}

fn slopes(gradient: Tensor<4>, weights: Tensor<4>, scale: f32) -> Tensor<4> {
    let (shape, dtype, inputs) = (weights.dims(), weights.dtype(), [gradient.into(), weights.into()]);
    let [slopes] = launch(
        "through_softmax",
        by_rows(shape),
        inputs,
        [(&shape, dtype)],
        move |grid, [gradient, weights], [slopes]| {
            let (client, dtype) = (&grid.client, element(dtype));
            through_softmax::launch(
                client, grid.count, grid.dim, gradient, weights, slopes, shape[3], scale, grid.units, dtype,
            );
        },
    );
    slopes.typed()
}

/// The tensor less its first position. That changes no softmax, and spares a large mean's rounding. In
/// half precision the subtraction would itself round.
fn centered(tensor: Tensor<4>) -> Tensor<4> {
    if tensor.dtype() == DType::F32 { tensor.clone() - tensor.narrow(2, 0, 1) } else { tensor }
}

/// Joins the blocks' results, which come last first.
fn join(mut blocks: Vec<Tensor<4>>) -> Tensor<4> {
    blocks.reverse();
    if blocks.len() == 1 { blocks.remove(0) } else { Tensor::cat(blocks, 2) }
}

pub(crate) fn forward(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
    let key = centered(key);
    let attend = |block: Block| {
        block.by_head(matmul(block.weights(block.rows(&query), block.seen(&key)), block.seen(&value)))
    };
    join(Block::all(query.dims(), key.dims()).map(attend).collect())
}

/// The gradients of the query, the key and the value.
pub(crate) fn backward(dy: Tensor<4>, query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> [Tensor<4>; 3] {
    let (key, value, scale) = (centered(key), centered(value), score_scale(query.dims()[3]) as f32);
    let (mut dq, mut dk, mut dv) = (Vec::new(), None, None);
    for block in Block::all(query.dims(), key.dims()) {
        let (q, dy, k) = (block.rows(&query), block.rows(&dy), block.seen(&key));
        let weights = block.weights(q.clone(), k.clone());
        let slopes = slopes(matmul(dy.clone(), block.seen(&value).swap_dims(2, 3)), weights.clone(), scale);
        dq.push(block.by_head(matmul(slopes.clone(), k)));
        dk = Some(add_to_first(dk, matmul(slopes.swap_dims(2, 3), q)));
        dv = Some(add_to_first(dv, matmul(weights.swap_dims(2, 3), dy)));
    }
    [Some(join(dq)), dk, dv].map(|gradient| gradient.expect("there is at least one block"))
}

/// Adds `part` to the first positions of `total`, in f32.
fn add_to_first(total: Option<Tensor<4>>, part: Tensor<4>) -> Tensor<4> {
    let part = part.cast(DType::F32);
    let Some(total) = total else { return part };
    let place = part.dims().map(|len| 0..len);
    let sum = total.clone().slice(place.clone()) + part;
    total.slice_assign(place, sum)
}
