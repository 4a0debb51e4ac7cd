//! Attention, a block of queries at a time: batched matrix products, with a kernel between them.
//! Only that block's scores ever exist, and backward computes them again.

mod block;
mod heads;
mod softmax;

use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, permuted, view};

use self::block::Block;
use self::softmax::Softmax;
use super::Gpu;
use super::layout::{allocate_like, transposed};
use super::operation::{like, operation, single};
use super::product::{Onto, Product};
use crate::attention::Weighting;

/// Returns `[batch, positions, heads, width]`, which is the order that a projection wants.
fn attend(gpu: Gpu, softmax: &Softmax, [query, key, value]: [&CubeTensor; 3]) -> CubeTensor {
    let [batch, heads, queries, _] = query.meta.shape().dims();
    let [_, key_heads, _, width] = value.meta.shape().dims();
    let [q, k, v] = heads::split([query, key, value], [false, true, false], key_heads);
    let context = allocate_shaped(&q, &[q.meta.shape()[0], q.meta.shape()[1], width], q.dtype);
    for block in Block::all(&softmax.spans, heads, key_heads) {
        let weights = block.scores(gpu, &q, &k);
        softmax.apply(&block, q.meta.shape()[2], &weights, None);
        Product::of(&block.unpadded(&weights), &block.seen(&v)).write(gpu, &block.own(&context));
    }
    let y = allocate_shaped(&q, &[batch, queries, heads, width], q.dtype);
    heads::join([&context], [&heads_first(y.clone())], &y, key_heads);
    y
}

/// Writes the gradients of the three `inputs` to their `places`, which are views of `whole`.
fn differentiate(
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
    let [q, k, v, dy] =
        heads::split([query, key, value, dy], [false, true, !softmax.drops(), false], key_heads);
    // Sums over several blocks are kept in f32.
    let dtype = if blocks.len() == 1 { q.dtype } else { DType::F32 };
    let (sums, [dq, dk, dv]) =
        heads::allocate_parts(&q, [&q, &k, &v].map(|batch| &batch.meta.shape()[..]), dtype);
    if blocks[0].keys != (0..softmax.spans.keys) {
        heads::clear(&sums);
    }
    for (number, block) in blocks.into_iter().enumerate() {
        let weights = block.scores(gpu, &q, &k);
        let slopes = block.scores(gpu, &dy, &v);
        softmax.apply(&block, q.meta.shape()[2], &weights, Some(&slopes));
        let weights = block.unpadded(&weights);
        let slopes = block.unpadded(&slopes);
        let onto = if number == 0 { Onto::Nothing } else { Onto::Output };
        Product::of(&slopes, &block.seen(&k)).write(gpu, &block.own(&dq));
        Product { onto, ..Product::of(&transposed(&slopes), &block.own(&q)) }.write(gpu, &block.seen(&dk));
        Product { onto, ..Product::of(&transposed(&weights), &block.own(&dy)) }.write(gpu, &block.seen(&dv));
    }
    heads::join([&dq, &dk, &dv], places, whole, key_heads);
}

/// `[batch, positions, heads, width]` as `[batch, heads, positions, width]`.
fn heads_first(tensor: CubeTensor) -> CubeTensor {
    permuted(tensor, &[0, 2, 1, 3])
}

pub(crate) fn forward(gpu: Gpu, weighting: &Weighting, [query, key, value]: [Tensor<4>; 3]) -> Tensor<4> {
    let [batch, heads, queries, _] = query.dims();
    let output = (Shape::new([batch, heads, queries, value.dims()[3]]), query.dtype());
    let (extras, softmax) = Softmax::prepare(weighting, &query.device());
    let run =
        move |inputs: [CubeTensor; 3], extras| heads_first(attend(gpu, &softmax(extras), inputs.each_ref()));
    single("attention", [query, key, value].map(AnyTensor::from), extras, output, run).typed()
}

/// The gradients of the query, the key and the value.
pub(crate) fn backward(
    gpu: Gpu,
    weighting: &Weighting,
    dy: Tensor<4>,
    [query, key, value]: [Tensor<4>; 3],
) -> [Tensor<4>; 3] {
    let (extras, softmax) = Softmax::prepare(weighting, &query.device());
    let [dy, query, key, value] = [dy, query, key, value].map(AnyTensor::from);
    let outputs = [&query, &key, &value].map(|input| Some(like(input)));
    let run = move |[dy, inputs @ ..]: [CubeTensor; 4], extras| {
        let shapes = inputs.each_ref().map(|input| {
            let [batch, heads, positions, width] = input.meta.shape().dims();
            [batch, positions, heads, width]
        });
        let (whole, parts) = heads::allocate_parts(&dy, shapes.each_ref().map(|shape| &shape[..]), dy.dtype);
        let gradients = parts.map(heads_first);
        differentiate(gpu, &softmax(extras), &dy, inputs.each_ref(), gradients.each_ref(), &whole);
        gradients.map(Some)
    };
    let gradients = operation("attention_backward", [dy, query, key, value], extras, outputs, run);
    gradients.map(|gradient| gradient.expect("it was promised").typed())
}

/// The `N` tensors that lie side by side in one of `[batch, positions, N * heads * width]`, each with its heads first.
fn side_by_side<const N: usize>(tensor: &CubeTensor, heads: usize) -> [CubeTensor; N] {
    let [batch, positions, all] = tensor.meta.shape().dims();
    let strides = tensor.meta.strides();
    let width = all / N / heads;
    let shape = [batch, heads, positions, width];
    let strides = [strides[0], width * strides[2], strides[1], strides[2]];
    std::array::from_fn(|index| view(tensor, index * heads * strides[1], &shape, &strides))
}

/// Attention of a query, a key and a value that lie side by side. It gives `[batch, positions, heads * width]`.
pub(crate) fn forward_joined(gpu: Gpu, weighting: &Weighting, joined: AnyTensor, heads: usize) -> AnyTensor {
    let [batch, positions, all] = joined.shape().dims();
    let shape = [batch, positions, all / 3];
    let dtype = joined.dtype();
    let (extras, softmax) = Softmax::prepare(weighting, &joined.device());
    single("self_attention", [joined], extras, (Shape::new(shape), dtype), move |[joined], extras| {
        let y = attend(gpu, &softmax(extras), side_by_side(&joined, heads).each_ref());
        view(&y, 0, &shape, &[positions * shape[2], shape[2], 1])
    })
}

pub(crate) fn backward_joined(
    gpu: Gpu,
    weighting: &Weighting,
    dy: AnyTensor,
    joined: AnyTensor,
    heads: usize,
) -> AnyTensor {
    let output = like(&joined);
    let (extras, softmax) = Softmax::prepare(weighting, &joined.device());
    single("self_attention_backward", [dy, joined], extras, output, move |[dy, joined], extras| {
        let gradient = allocate_like(&joined);
        let [dy] = side_by_side(&dy, heads);
        let [inputs, places] = [&joined, &gradient].map(|tensor| side_by_side(tensor, heads));
        differentiate(gpu, &softmax(extras), &dy, inputs.each_ref(), places.each_ref(), &gradient);
        gradient
    })
}
