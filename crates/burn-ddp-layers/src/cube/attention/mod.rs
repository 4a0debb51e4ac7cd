//! Causal attention, a block of queries at a time: batched matrix products, with a kernel between them.
//! Only that block's scores ever exist, and backward computes them again.

mod heads;
mod softmax;

use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, permuted, view};

use super::Gpu;
use super::layout::{allocate_like, transposed};
use super::operation::{like, operation, single};
use super::product::{Onto, Product};
use crate::attention::score_scale;

/// Blocks take the larger of two sizes if that gives no more scores than this. Both sizes keep a block's start
/// aligned.
const BLOCK_SCORES: usize = 1 << 26;
const BLOCK_QUERIES: [usize; 2] = [128, 256];

/// Some queries, and the keys that the last of them sees.
#[derive(Clone, Copy)]
struct Block {
    start: usize,
    queries: usize,
    keys: usize,
    /// The query heads of each key head.
    members: usize,
    scale: f32,
}

impl Block {
    /// All blocks, in reverse order, since the last block sees every key.
    fn all(query: &CubeTensor, key: &CubeTensor) -> Vec<Self> {
        let [batch, heads, queries, width] = query.meta.shape().dims();
        let [_, key_heads, keys, _] = key.meta.shape().dims();
        let size = BLOCK_QUERIES[usize::from(batch * heads * keys * BLOCK_QUERIES[1] <= BLOCK_SCORES)];
        let members = heads / key_heads;
        let scale = score_scale(width) as f32;
        let block = |start: usize| {
            let end = queries.min(start + size);
            Self { start, queries: end - start, keys: end + keys - queries, members, scale }
        };
        (0..queries).step_by(size).rev().map(block).collect()
    }

    /// This block's rows of a batch that has the query's layout.
    fn own(self, batch: &CubeTensor) -> CubeTensor {
        some_rows(batch, self.start * self.members, self.queries * self.members)
    }

    /// The rows that this block sees, of a batch that has the key's layout.
    fn seen(self, batch: &CubeTensor) -> CubeTensor {
        some_rows(batch, 0, self.keys)
    }

    /// Its rows of `left` against those of `right` that it sees, with each row padded.
    fn scores(self, gpu: Gpu, left: &CubeTensor, right: &CubeTensor) -> CubeTensor {
        let shape =
            [left.meta.shape()[0], self.queries * self.members, self.keys.next_multiple_of(softmax::PADDING)];
        let scores = allocate_shaped(left, &shape, left.dtype);
        Product::of(&self.own(left), &transposed(&self.seen(right))).write(gpu, &self.unpadded(&scores));
        scores
    }

    fn unpadded(self, scores: &CubeTensor) -> CubeTensor {
        let [matrices, rows, _] = scores.meta.shape().dims();
        view(scores, 0, &[matrices, rows, self.keys], scores.meta.strides())
    }
}

fn some_rows(batch: &CubeTensor, start: usize, len: usize) -> CubeTensor {
    let [matrices, _, width] = batch.meta.shape().dims();
    view(batch, start * width, &[matrices, len, width], batch.meta.strides())
}

/// Returns `[batch, positions, heads, width]`, which is the order that a projection wants.
fn attend(gpu: Gpu, [query, key, value]: [&CubeTensor; 3]) -> CubeTensor {
    let [batch, heads, queries, _] = query.meta.shape().dims();
    let [_, key_heads, _, width] = value.meta.shape().dims();
    let [q, k, v] = heads::split([query, key, value], [false, true, false], key_heads);
    let context = allocate_shaped(&q, &[q.meta.shape()[0], q.meta.shape()[1], width], q.dtype);
    for block in Block::all(query, key) {
        let weights = block.scores(gpu, &q, &k);
        softmax::apply(&weights, None, block.keys, block.members, block.scale);
        Product::of(&block.unpadded(&weights), &block.seen(&v)).write(gpu, &block.own(&context));
    }
    let y = allocate_shaped(&q, &[batch, queries, heads, width], q.dtype);
    heads::join([&context], [&heads_first(y.clone())], &y, key_heads);
    y
}

/// Writes the gradients of the three `inputs` to their `places`, which are views of `whole`.
fn differentiate(
    gpu: Gpu,
    dy: &CubeTensor,
    inputs: [&CubeTensor; 3],
    places: [&CubeTensor; 3],
    whole: &CubeTensor,
) {
    let [query, key, value] = inputs;
    let key_heads = key.meta.shape()[1];
    let blocks = Block::all(query, key);
    let [q, k, v, dy] = heads::split([query, key, value, dy], [false, true, true, false], key_heads);
    // Sums over several blocks are kept in f32.
    let dtype = if blocks.len() == 1 { q.dtype } else { DType::F32 };
    let (_, [dq, dk, dv]) =
        heads::allocate_parts(&q, [&q, &k, &v].map(|batch| &batch.meta.shape()[..]), dtype);
    for (number, block) in blocks.into_iter().enumerate() {
        let weights = block.scores(gpu, &q, &k);
        let slopes = block.scores(gpu, &dy, &v);
        softmax::apply(&weights, Some(&slopes), block.keys, block.members, block.scale);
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

pub(crate) fn forward(gpu: Gpu, query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
    let [batch, heads, queries, _] = query.dims();
    let output = (Shape::new([batch, heads, queries, value.dims()[3]]), query.dtype());
    let inputs = [query, key, value].map(AnyTensor::from);
    single("attention", inputs, [], output, move |inputs, []| heads_first(attend(gpu, inputs.each_ref())))
        .typed()
}

/// The gradients of the query, the key and the value.
pub(crate) fn backward(
    gpu: Gpu,
    dy: Tensor<4>,
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
) -> [Tensor<4>; 3] {
    let [dy, query, key, value] = [dy, query, key, value].map(AnyTensor::from);
    let outputs = [&query, &key, &value].map(|input| Some(like(input)));
    let run = move |[dy, inputs @ ..]: [CubeTensor; 4], []: [Option<CubeTensor>; 0]| {
        let shapes = inputs.each_ref().map(|input| {
            let [batch, heads, positions, width] = input.meta.shape().dims();
            [batch, positions, heads, width]
        });
        let (whole, parts) = heads::allocate_parts(&dy, shapes.each_ref().map(|shape| &shape[..]), dy.dtype);
        let gradients = parts.map(heads_first);
        differentiate(gpu, &dy, inputs.each_ref(), gradients.each_ref(), &whole);
        gradients.map(Some)
    };
    let gradients = operation("attention_backward", [dy, query, key, value], [], outputs, run);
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
pub(crate) fn forward_joined(gpu: Gpu, joined: AnyTensor, heads: usize) -> AnyTensor {
    let [batch, positions, all] = joined.shape().dims();
    let shape = [batch, positions, all / 3];
    let dtype = joined.dtype();
    single("self_attention", [joined], [], (Shape::new(shape), dtype), move |[joined], []| {
        let y = attend(gpu, side_by_side(&joined, heads).each_ref());
        view(&y, 0, &shape, &[positions * shape[2], shape[2], 1])
    })
}

pub(crate) fn backward_joined(gpu: Gpu, dy: AnyTensor, joined: AnyTensor, heads: usize) -> AnyTensor {
    let output = like(&joined);
    single("self_attention_backward", [dy, joined], [], output, move |[dy, joined], []| {
        let gradient = allocate_like(&joined);
        let [dy] = side_by_side(&dy, heads);
        let [inputs, places] = [&joined, &gradient].map(|tensor| side_by_side(tensor, heads));
        differentiate(gpu, &dy, inputs.each_ref(), places.each_ref(), &gradient);
        gradient
    })
}
