//! Causal attention, a block of queries at a time. Only that block's scores ever exist, and backward
//! computes them again.
//!
//! Tensors are read and written as `[batch, positions, heads, width]`, which is how projections leave them.

use std::ops::Range;

use burn::tensor::Tensor;

use super::buffer::{Scratch, Unwritten, fill, spread_stride};
use super::host::{self, Host};
use super::matmul::Multiplier;
use super::matrix::{Mat, MatMut, ranges};
use super::product::Onto;
use super::simd::{Isa, Vector, math, vectorized};
use super::threads;

/// The queries in a block.
const BLOCK: usize = 64;

/// A tensor of `[batch, heads, positions, width]`.
struct Heads {
    values: Host,
    shape: [usize; 4],
}

impl Heads {
    fn new(tensor: Tensor<4>) -> Self {
        Self { shape: tensor.dims(), values: Host::new(tensor.swap_dims(1, 2)) }
    }

    fn head(&self, sample: usize, head: usize) -> Mat<'_> {
        let [_, heads, positions, width] = self.shape;
        Mat::new(
            &self.values[(sample * positions * heads + head) * width..],
            [positions, width],
            heads * width,
        )
    }

    /// The head, with its first position subtracted from all positions. That changes no softmax, and avoids the
    /// rounding error of a large mean.
    fn centered<'a>(&self, sample: usize, head: usize, into: &'a mut [f32]) -> Mat<'a> {
        let head = self.head(sample, head);
        for (position, to) in into.chunks_mut(head.cols).enumerate() {
            for ((to, value), first) in to.iter_mut().zip(head.row(position)).zip(head.row(0)) {
                *to = value - first;
            }
        }
        Mat::new(into, [head.rows, head.cols], head.cols)
    }

    fn scratch(&self) -> Scratch {
        Scratch::stale(self.shape[2] * self.shape[3])
    }
}

/// A result of `[batch, heads, positions, width]`, to be written a few heads at a time.
struct Output {
    values: Unwritten,
    shape: [usize; 4],
}

impl Output {
    fn new(shape: [usize; 4]) -> Self {
        Self { values: Unwritten::new(shape.iter().product()), shape }
    }

    /// Each sample's heads in groups of `size`.
    fn groups(&mut self, size: usize) -> impl Iterator<Item = MatMut<'_>> {
        let [batch, heads, positions, width] = self.shape;
        let all = MatMut::new(&mut self.values, [batch * positions, heads * width], heads * width);
        all.into_blocks([positions, size * width]).map(|(_, _, group)| group)
    }

    /// # Safety
    /// Every head must have been written.
    unsafe fn into_tensor(self) -> Tensor<4> {
        let [batch, heads, positions, width] = self.shape;
        // SAFETY: the caller vouches for it.
        let values = unsafe { self.values.assume_written() };
        host::tensor(values, &[batch, positions, heads, width]).typed().swap_dims(1, 2)
    }
}

/// One block of queries against the keys that its last query sees.
struct Scores {
    values: Scratch,
    stride: usize,
    shape: [usize; 2],
}

impl Scores {
    fn new(keys: usize) -> Self {
        let stride = spread_stride(keys);
        Self { values: Scratch::stale(BLOCK * stride), stride, shape: [0, 0] }
    }

    /// Sets the scores to `queries · keysᵀ`.
    fn set(&mut self, multiplier: &mut Multiplier, queries: Mat, keys: Mat) {
        self.shape = [queries.rows, keys.rows];
        multiplier.run(
            queries,
            keys.transposed(),
            Onto::Zero,
            MatMut::new(&mut self.values, self.shape, self.stride),
        );
    }

    fn view(&self) -> Mat<'_> {
        Mat::new(&self.values, self.shape, self.stride)
    }
}

/// Each block of queries, with the keys that it sees. The last query sees them all.
fn blocks(queries: usize, keys: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    ranges(queries, BLOCK).map(move |block| (block.clone(), 0..block.end + keys - queries))
}

pub(crate) fn forward(isa: Isa, query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
    let [query, key, value] = [query, key, value].map(Heads::new);
    let [batch, heads, queries, width] = query.shape;
    let [_, key_heads, keys, value_width] = value.shape;
    let mut output = Output::new([batch, heads, queries, value_width]);
    threads::for_each_with(
        output.groups(1).enumerate(),
        || (Multiplier::new(isa), Scores::new(keys), key.scratch()),
        |(multiplier, weights, centered), (task, mut output)| {
            let sample = task / heads;
            let head = task % heads;
            let shared = head / (heads / key_heads);
            let q = query.head(sample, head);
            let k = key.centered(sample, shared, centered);
            let v = value.head(sample, shared);
            let inputs = [key.head(sample, shared), v, q];
            fetch_next_head(multiplier, &inputs, &mut [&mut output], queries * keys * width);
            for (block, seen) in blocks(queries, keys) {
                weights.set(multiplier, q.block(block.clone(), 0..width), k.block(seen.clone(), 0..width));
                vectorized!(isa, causal_softmax(weights, scale(width)));
                let v = v.block(seen, 0..value_width);
                let output = output.block(block, 0..value_width);
                multiplier.run(weights.view(), v, Onto::Zero, output);
            }
        },
    );
    // SAFETY: each head is a task, whose blocks cover its queries.
    unsafe { output.into_tensor() }
}

/// The gradients of the query, the key and the value.
pub(crate) fn backward(
    isa: Isa,
    dy: Tensor<4>,
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
) -> [Tensor<4>; 3] {
    let [dy, query, key, value] = [dy, query, key, value].map(Heads::new);
    let [_, heads, queries, width] = query.shape;
    let [_, key_heads, keys, value_width] = value.shape;
    let group = heads / key_heads;
    let [mut dq, mut dk, mut dv] = [query.shape, key.shape, value.shape].map(Output::new);
    threads::for_each_with(
        dq.groups(group).zip(dk.groups(1).zip(dv.groups(1))).enumerate(),
        || (Multiplier::new(isa), [Scores::new(keys), Scores::new(keys)], [key.scratch(), value.scratch()]),
        |(multiplier, [weights, slopes], [centered_keys, centered_values]),
         (task, (mut dq, (mut dk, mut dv)))| {
            let sample = task / key_heads;
            let shared = task % key_heads;
            let k = key.centered(sample, shared, centered_keys);
            let v = value.centered(sample, shared, centered_values);
            for position in 0..keys {
                fill(dk.row(position), 0.0);
                fill(dv.row(position), 0.0);
            }
            // SAFETY: it is used only for `dk` and `dv`, which have just been cleared.
            let onto_sums = unsafe { Onto::result() };
            let first = shared * group;
            let inputs = [
                key.head(sample, shared),
                value.head(sample, shared),
                query.head(sample, first),
                dy.head(sample, first),
            ];
            fetch_next_head(
                multiplier,
                &inputs,
                &mut [&mut dk, &mut dv, &mut dq],
                3 * queries * keys * width,
            );
            for member in 0..group {
                let head = first + member;
                for (block, seen) in blocks(queries, keys) {
                    let q = query.head(sample, head).block(block.clone(), 0..width);
                    let dy = dy.head(sample, head).block(block.clone(), 0..value_width);
                    let k = k.block(seen.clone(), 0..width);
                    weights.set(multiplier, q, k);
                    vectorized!(isa, causal_softmax(weights, scale(width)));
                    slopes.set(multiplier, dy, v.block(seen.clone(), 0..value_width));
                    vectorized!(isa, through_softmax(slopes, weights.view(), scale(width)));

                    let dq = dq.block(block, member * width..(member + 1) * width);
                    multiplier.run(slopes.view(), k, Onto::Zero, dq);
                    multiplier.run(
                        slopes.view().transposed(),
                        q,
                        onto_sums,
                        dk.block(seen.clone(), 0..width),
                    );
                    multiplier.run(
                        weights.view().transposed(),
                        dy,
                        onto_sums,
                        dv.block(seen, 0..value_width),
                    );
                }
            }
        },
    );
    // SAFETY: each task has cleared its keys and values, and its blocks cover the queries of its group.
    [dq, dk, dv].map(|gradient| unsafe { gradient.into_tensor() })
}

/// A head is a short piece of each of many rows, which no hardware prefetcher follows. Only a short one
/// fits in the cache beside the current head, and a long one has enough arithmetic not to care.
fn fetch_next_head(multiplier: &mut Multiplier, inputs: &[Mat], outputs: &mut [&mut MatMut], work: usize) {
    const SHORT: usize = 1 << 15;
    let ahead = &mut multiplier.ahead;
    ahead.clear();
    if inputs[0].rows * inputs[0].cols <= SHORT {
        inputs.iter().for_each(|input| ahead.add(*input));
        for output in outputs {
            let [rows, cols] = output.shape();
            ahead.add_mut(output.block(0..rows, 0..cols));
        }
        ahead.shift_right();
        ahead.pace(work);
    }
}

fn scale(width: usize) -> f32 {
    crate::attention::score_scale(width) as f32
}

#[inline(always)]
fn causal_softmax<V: Vector>(scores: &mut Scores, scale: f32) {
    let [queries, keys] = scores.shape;
    for (query, row) in scores.values.chunks_mut(scores.stride).take(queries).enumerate() {
        let (seen, hidden) = row[..keys].split_at_mut(keys - queries + query + 1);
        math::exponentiate::<V>(seen, scale);
        math::scale::<V>(seen, math::sum::<V>(seen).recip() as f32);
        hidden.fill(0.0);
    }
}

/// Turns the weights' gradient into that of the unscaled scores.
#[inline(always)]
fn through_softmax<V: Vector>(slopes: &mut Scores, weights: Mat, scale: f32) {
    for (query, row) in slopes.values.chunks_mut(slopes.stride).take(weights.rows).enumerate() {
        let row = &mut row[..weights.cols];
        let weights = weights.row(query);
        let mut mean = V::zero();
        for at in V::starts(row.len()) {
            mean = V::read(&row[at..]).mul_add(V::read(&weights[at..]), mean);
        }
        let mean = V::splat(mean.sum());
        for at in V::starts(row.len()) {
            ((V::read(&row[at..]) - mean) * V::read(&weights[at..]) * V::splat(scale)).write(&mut row[at..]);
        }
    }
}
