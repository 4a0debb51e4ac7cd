//! Attention, a block of queries at a time. Only that block's scores ever exist, and backward computes them again.
//!
//! A block lies within one document, so no value of another enters any of its products.

mod heads;
mod softmax;

use burn::tensor::Tensor;

use self::heads::{Heads, Output, fetch_next_head};
use self::softmax::{Block, Scores, differentiate, weigh};
use super::buffer::fill;
use super::matmul::Rounding;
use super::product::Onto;
use super::simd::{Isa, vectorized};
use super::threads;
use crate::arguments::{Dropping, Weighting, score_scale};
use crate::mask::{QueryGroup, Spans};

/// Checks what makes the tasks write all of their results, and reads the query, the key and the value.
fn checked(spans: &Spans, inputs: [Tensor<4>; 3]) -> [Heads; 3] {
    let [query, key, value] = inputs.each_ref().map(Tensor::dims);
    assert!(query[0] == key[0] && query[1].is_multiple_of(key[1]) && key[..3] == value[..3]);
    let covers =
        |groups: &Vec<QueryGroup>| groups.iter().flat_map(|group| group.queries.clone()).eq(0..query[2]);
    assert!(spans.rows.iter().all(covers));
    inputs.map(Heads::new)
}

/// `inputs` are the query, the key and the value.
pub(crate) fn forward(
    isa: Isa,
    Weighting { spans, dropping }: &Weighting,
    inputs: [Tensor<4>; 3],
) -> Tensor<4> {
    let [query, key, value] = checked(spans, inputs);
    let [batch, heads, queries, width] = query.shape;
    let [_, key_heads, keys, value_width] = value.shape;
    let scale = score_scale(width) as f32;
    let hash = dropping.as_ref().map(Dropping::on_host);
    let mut output = Output::new([batch, heads, queries, value_width]);
    threads::for_each_with(
        output.groups(1).enumerate(),
        || (Rounding::new(isa), Scores::new(keys), key.scratch()),
        |(multiplier, weights, centered), (task, mut output)| {
            let sample = task / heads;
            let head = task % heads;
            let shared = head / (heads / key_heads);
            let q = query.head(sample, head);
            let k = key.centered(sample, shared, &spans.rows[sample], centered);
            let v = value.head(sample, shared);
            let inputs = [key.head(sample, shared), v, q];
            fetch_next_head(multiplier, &inputs, &mut [&mut output], queries * keys * width);
            for block in Block::all(spans, sample, task, hash) {
                let q = q.block(block.queries.clone(), 0..width);
                weights.set(multiplier, q, k.block(block.keys.clone(), 0..width));
                vectorized!(isa, weigh(&block, weights, scale));
                let v = v.block(block.keys, 0..value_width);
                multiplier.run(weights.view(), v, Onto::Zero, output.block(block.queries, 0..value_width));
            }
        },
    );
    // SAFETY: each head is a task, whose blocks cover its queries.
    unsafe { output.into_tensor() }
}

/// The gradients of the query, the key and the value.
pub(crate) fn backward(
    isa: Isa,
    Weighting { spans, dropping }: &Weighting,
    dy: Tensor<4>,
    inputs: [Tensor<4>; 3],
) -> [Tensor<4>; 3] {
    let dy = Heads::new(dy);
    let [query, key, value] = checked(spans, inputs);
    let [_, heads, queries, width] = query.shape;
    let [_, key_heads, keys, value_width] = value.shape;
    let members = heads / key_heads;
    let scale = score_scale(width) as f32;
    let hash = dropping.as_ref().map(Dropping::on_host);
    let [mut dq, mut dk, mut dv] = [query.shape, key.shape, value.shape].map(Output::new);
    threads::for_each_with(
        dq.groups(members).zip(dk.groups(1).zip(dv.groups(1))).enumerate(),
        || (Rounding::new(isa), [Scores::new(keys), Scores::new(keys)], [key.scratch(), value.scratch()]),
        |(multiplier, [weights, slopes], [centered_keys, centered_values]),
         (task, (mut dq, (mut dk, mut dv)))| {
            let sample = task / key_heads;
            let shared = task % key_heads;
            let k = key.centered(sample, shared, &spans.rows[sample], centered_keys);
            // After dropout the weights do not add up to 1, so the values' mean matters.
            let v = match hash {
                None => value.centered(sample, shared, &spans.rows[sample], centered_values),
                Some(_) => value.head(sample, shared),
            };
            for position in 0..keys {
                fill(dk.row(position), 0.0);
                fill(dv.row(position), 0.0);
            }
            // SAFETY: it is used only for `dk` and `dv`, which have just been cleared.
            let onto_sums = unsafe { Onto::result() };
            let first = shared * members;
            let inputs = [
                key.head(sample, shared),
                value.head(sample, shared),
                query.head(sample, first),
                dy.head(sample, first),
            ];
            let work = 3 * queries * keys * width;
            fetch_next_head(multiplier, &inputs, &mut [&mut dk, &mut dv, &mut dq], work);
            for member in 0..members {
                let head = first + member;
                for block in Block::all(spans, sample, sample * heads + head, hash) {
                    let q = query.head(sample, head).block(block.queries.clone(), 0..width);
                    let dy = dy.head(sample, head).block(block.queries.clone(), 0..value_width);
                    let k = k.block(block.keys.clone(), 0..width);
                    weights.set(multiplier, q, k);
                    slopes.set(multiplier, dy, v.block(block.keys.clone(), 0..value_width));
                    vectorized!(isa, differentiate(&block, weights, slopes, scale));

                    let dq = dq.block(block.queries, member * width..(member + 1) * width);
                    let dk = dk.block(block.keys.clone(), 0..width);
                    let dv = dv.block(block.keys, 0..value_width);
                    multiplier.run(slopes.view(), k, Onto::Zero, dq);
                    multiplier.run(slopes.view().transposed(), q, onto_sums, dk);
                    multiplier.run(weights.view().transposed(), dy, onto_sums, dv);
                }
            }
        },
    );
    // SAFETY: each task has cleared its keys and values, and its blocks cover the queries of its heads.
    [dq, dk, dv].map(|gradient| unsafe { gradient.into_tensor() })
}
