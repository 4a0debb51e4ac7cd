//! Attention under a mask.
//!
//! Our kernels take a block of queries against the keys that it sees, and backward repeats the softmax. As with an
//! online softmax, memory is linear in the sequence. But nothing except the inputs is kept, and on a GPU the products
//! can be cuBLASLt's. In half precision a GPU prefers cuDNN's fused kernels.

use burn::tensor::activation::softmax;
use burn::tensor::{Bool, Device, Int, Tensor, TensorData};

use crate::arguments::{Dropping, Weighting, score_scale};
use crate::cpu;
use crate::dropout;
use crate::engine::{Choice, Engine};
use crate::family::Family;
use crate::mask::{AttentionMask, Spans};
use crate::node::{Input, Node};
use crate::shapes::require;

/// [`attention`] where no query sees a later key, without dropout.
#[track_caller]
pub fn causal_attention(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
    attention(query, key, value, &AttentionMask::causal(), 0.0)
}

/// `softmax(query · keyᵀ / √width) · value`, where each query sees the keys that `mask` leaves it.
///
/// All are `[batch, heads, positions, width]`. Keys and values may have fewer heads, each shared by an
/// equal run of query heads. They may also have more positions, as with a cache: the queries are then those of the
/// last positions. No scores are kept for backward.
///
/// On an autodiff device, each weight is dropped with the probability `dropout`.
#[track_caller]
#[doc(alias("scaled_dot_product_attention"))]
pub fn attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: &AttentionMask,
    dropout: f64,
) -> Tensor<4> {
    let layer = mask.layer();
    let q = query.dims();
    let k = key.dims();
    let v = value.dims();
    let shapes = [("query", &q[..]), ("key", &k[..])];
    require(q[0] == k[0] && q[3] == k[3], layer, shapes, "their batches and widths must be equal");
    require(q[3] > 0, layer, shapes, "their width must be at least 1");
    require(q[1].is_multiple_of(k[1]), layer, shapes, "the query's heads must be a multiple of the key's");
    let has_keys = q[2] <= k[2] || !mask.has_positions();
    require(has_keys, layer, shapes, "there must be a key for each query's position");
    require(k[..3] == v[..3], layer, [shapes[1], ("value", &v)], "only their widths may differ");
    check_dropout(layer, dropout);
    let spans = mask.spans(q[0], q[2], k[2]);

    let choice = Choice::new(Family::Attention, layer, &query).multiplying().with(&key).with(&value);
    let Some(engine) = choice.peek() else {
        choice.engine();
        return composed(query, key, value, &spans, dropout);
    };
    let shape = [q[0], q[1], q[2], v[3]];
    let dtype = query.dtype();
    let weighting = Weighting::new(spans, dropout, &query);
    let node = Node::new([query, key, value].map(|tensor| Some(Input::new(tensor))));
    if shape.contains(&0) || k[2] == 0 {
        choice.engine();
        return node.zeros(&shape, dtype);
    }
    match engine {
        Engine::Cpu(isa) => {
            choice.engine();
            let y =
                cpu::attention::forward(isa, &weighting, [0, 1, 2].map(|index| node.input(index).typed()));
            node.finish(y, [true; 3], move |dy, pass| {
                let inputs = [0, 1, 2].map(|index| pass.take(index).typed());
                pass.give_all(cpu::attention::backward(isa, &weighting, dy.typed(), inputs).map(Some));
            })
        }
        #[cfg(feature = "cube")]
        Engine::Cube(gpu) => on_gpu(choice, gpu, weighting, crate::cube::attention::Arrangement::Apart, node),
    }
}

#[track_caller]
pub(crate) fn check_dropout(layer: &str, dropout: f64) {
    assert!(
        (0.0..1.0).contains(&dropout),
        "{layer}: the dropout is {dropout}, but must be at least 0 and below 1"
    );
}

#[cfg(feature = "cube")]
pub(crate) fn on_gpu<const D: usize>(
    choice: Choice,
    gpu: crate::cube::Gpu,
    weighting: Weighting,
    arrangement: crate::cube::attention::Arrangement,
    node: Node<3>,
) -> Tensor<D> {
    let inputs = [0, 1, 2].map(|index| node.optional(index).map(Input::value));
    let has_backward = node.wanted().contains(&true);
    let mut attention =
        crate::cube::attention::Attention::new(gpu, weighting, arrangement, &inputs, has_backward);
    choice.through_cudnn(attention.is_fused()).engine();
    node.finish(attention.forward(inputs), [true; 3], move |dy, pass| {
        let inputs = [0, 1, 2].map(|index| pass.optional(index));
        pass.give_all(attention.backward(dy, inputs));
    })
}

impl Weighting {
    pub(crate) fn new<const D: usize>(spans: Spans, dropout: f64, input: &Tensor<D>) -> Self {
        Self {
            spans,
            dropping: dropout::drops(dropout, input).then(|| Dropping::draw(dropout, &input.device())),
        }
    }
}

/// `[batch, queries, keys]`, which is true where a query does not see a key.
pub(crate) fn hidden_keys(spans: &Spans, device: &Device) -> Tensor<3, Bool> {
    let shape = [spans.rows.len(), spans.queries, spans.keys];
    let (starts, ends): (Vec<_>, Vec<_>) =
        spans.each().map(|seen| (seen.start as i32, seen.end as i32)).unzip();
    let [starts, ends] = [starts, ends].map(|bounds| {
        Tensor::<3, Int>::from_data(TensorData::new(bounds, [shape[0], shape[1], 1]), device).expand(shape)
    });
    let keys = Tensor::<1, Int>::arange(0..spans.keys as i64, device).unsqueeze::<3>().expand(shape);
    keys.clone().lower(starts).bool_or(keys.greater_equal(ends))
}

fn composed(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>, spans: &Spans, dropout: f64) -> Tensor<4> {
    let [batch, heads, queries, width] = query.dims();
    let [_, key_heads, keys, _] = key.dims();
    let spread = |shared: Tensor<4>| {
        if key_heads == heads {
            return shared;
        }
        shared.unsqueeze_dim::<5>(2).repeat_dim(2, heads / key_heads).flatten(1, 2)
    };
    let shape = [batch, heads, queries, keys];
    let device = query.device();
    let hidden = if spans.is_plain_causal() {
        Tensor::<2, Bool>::tril_mask([queries, keys], (keys - queries) as i64, &device).unsqueeze::<4>()
    } else {
        hidden_keys(spans, &device).unsqueeze_dim(1)
    };
    let scores = query.matmul(spread(key).swap_dims(2, 3)).mul_scalar(score_scale(width));
    let scores = scores.mask_fill(hidden.clone().expand(shape), f32::NEG_INFINITY);
    let mut weights = if spans.each().any(|seen| seen.is_empty()) {
        // The softmax of a row without keys would be NaN.
        let is_blind = hidden.all_dim(3).expand(shape);
        softmax(scores.mask_fill(is_blind.clone(), 0.0), 3).mask_fill(is_blind, 0.0)
    } else {
        softmax(scores, 3)
    };
    if dropout::drops(dropout, &weights) {
        weights = dropout::composed(dropout, weights, keys);
    }
    weights.matmul(spread(value))
}
