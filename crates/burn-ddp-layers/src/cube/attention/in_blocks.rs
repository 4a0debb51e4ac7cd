//! Attention, a block of queries at a time: batched matrix products, with a kernel between them.
//! Only that block's scores ever exist, in f32, and backward computes them again.

use burn::tensor::DType;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, start, view};

use super::block::Block;
use super::heads;
use super::softmax::Softmax;
use crate::cube::Gpu;
use crate::cube::layout::transposed;
use crate::cube::product::{Onto, Product};

/// All tensors are `[batch, heads, positions, width]`.
pub(super) fn attend(gpu: Gpu, softmax: &Softmax, [query, key, value]: [&CubeTensor; 3], y: &CubeTensor) {
    let heads = query.meta.shape()[1];
    let [_, key_heads, _, width] = value.meta.shape().dims();
    let [q, k, v] = heads::split([query, key, value], [false, true, false], key_heads);
    let context = allocate_shaped(&q, &[q.meta.shape()[0], q.meta.shape()[1], width], q.dtype);
    for block in Block::all(&softmax.spans, heads, key_heads) {
        let (weights, _) = softmax.apply(&block, &q, block.scores(gpu, &q, &k), None);
        Product::of(&block.unpadded(&weights), &block.seen(&v)).write(gpu, &block.own(&context));
    }
    heads::join([&context], [y], y, key_heads);
}

/// Writes the gradients of the three `inputs` to their `places`, which are views of `whole`.
pub(super) fn differentiate(
    gpu: Gpu,
    softmax: &Softmax,
    dy: &CubeTensor,
    inputs: [&CubeTensor; 3],
    places: [&CubeTensor; 3],
    whole: &CubeTensor,
) {
    let [query, key, value] = inputs;
    let key_heads = key.meta.shape()[1];
    let blocks = Block::all(&softmax.spans, query.meta.shape()[1], key_heads);
    // After dropout the weights do not add up to 1, so the values' mean matters.
    let [q, dy, k, v] =
        heads::split([query, dy, key, value], [false, false, true, !softmax.drops()], key_heads);
    // Where they lie one after the other, the scores and the weights' gradient are one batched product.
    let both = if gpu.cublas_lt.is_some() { stacked(&q, &dy).zip(stacked(&k, &v)) } else { None };
    // Sums over several blocks are kept in f32.
    let dtype = if blocks.len() == 1 { q.dtype } else { DType::F32 };
    let (sums, [dq, dk, dv]) =
        heads::allocate_parts(&q, [&q, &k, &v].map(|batch| &batch.meta.shape()[..]), dtype);
    if blocks[0].keys != (0..softmax.spans.keys) {
        heads::clear(&sums);
    }
    for (number, block) in blocks.into_iter().enumerate() {
        let [scores, slopes] = match &both {
            Some((left, right)) => halves(&block.scores(gpu, left, right)),
            None => [block.scores(gpu, &q, &k), block.scores(gpu, &dy, &v)],
        };
        let (weights, slopes) = softmax.apply(&block, &q, scores, Some(slopes));
        let weights = block.unpadded(&weights);
        let slopes = block.unpadded(&slopes.expect("the weights' gradient was given"));
        let onto = if number == 0 { Onto::Nothing } else { Onto::Output };
        Product::of(&slopes, &block.seen(&k)).write(gpu, &block.own(&dq));
        Product { onto, ..Product::of(&transposed(&slopes), &block.own(&q)) }.write(gpu, &block.seen(&dk));
        Product { onto, ..Product::of(&transposed(&weights), &block.own(&dy)) }.write(gpu, &block.seen(&dv));
    }
    heads::join([&dq, &dk, &dv], places, whole, key_heads);
}

/// Two parts of one buffer as one batch, if they are alike and there is no gap between them.
fn stacked(first: &CubeTensor, second: &CubeTensor) -> Option<CubeTensor> {
    let [matrices, rows, width] = first.meta.shape().dims();
    let follows =
        first.meta.shape() == second.meta.shape() && start(second) == start(first) + matrices * rows * width;
    follows.then(|| {
        let mut longer = first.clone();
        longer.handle.offset_end = second.handle.offset_end;
        view(&longer, 0, &[2 * matrices, rows, width], first.meta.strides())
    })
}

fn halves(batch: &CubeTensor) -> [CubeTensor; 2] {
    let [matrices, rows, width] = batch.meta.shape().dims();
    let shape = [matrices / 2, rows, width];
    [0, shape.iter().product()].map(|start| view(batch, start, &shape, batch.meta.strides()))
}
