//! Causal attention.
//!
//! The kernels take a block of queries against all its keys, and backward repeats the softmax. As with an online
//! softmax, memory is linear in the sequence. But nothing except the inputs is kept, and on a GPU the products can be
//! cuBLASLt's.

use burn::tensor::activation::softmax;
use burn::tensor::{Bool, Tensor};

use crate::engine::{Choice, run};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::shapes::require;

/// `softmax(query · keyᵀ / √width) · value`, where no query sees a later key.
///
/// All are `[batch, heads, positions, width]`. Keys and values may have fewer heads, each shared by an
/// equal run of query heads. They may also have more positions, as with a cache: the last query then
/// sees them all. Only the three inputs are kept for backward.
#[track_caller]
pub fn causal_attention(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
    const LAYER: &str = "causal_attention";
    let q = query.dims();
    let k = key.dims();
    let v = value.dims();
    let shapes = [("query", &q[..]), ("key", &k[..])];
    require(q[0] == k[0] && q[3] == k[3], LAYER, shapes, "their batches and widths must be equal");
    require(q[3] > 0, LAYER, shapes, "their width must be at least 1");
    require(q[1].is_multiple_of(k[1]), LAYER, shapes, "the query's heads must be a multiple of the key's");
    require(q[2] <= k[2], LAYER, shapes, "there must be a key for each query's position");
    require(k[..3] == v[..3], LAYER, [shapes[1], ("value", &v)], "only their widths may differ");

    let Some(engine) =
        Choice::new(Family::Attention, LAYER, &query).multiplying().with(&key).with(&value).engine()
    else {
        return composed(query, key, value);
    };
    let shape = [q[0], q[1], q[2], v[3]];
    let dtype = query.dtype();
    let node = Node::new([query, key, value].map(|tensor| Some(Input::new(tensor))));
    if shape.contains(&0) {
        return node.zeros(&shape, dtype);
    }
    let [query, key, value] = [0, 1, 2].map(|index| node.input(index).typed());
    node.finish(run!(engine, attention::forward(query, key, value)), [true; 3], move |dy, pass| {
        let [query, key, value] = [0, 1, 2].map(|index| pass.take(index).typed());
        pass.give_all(run!(engine, attention::backward(dy.typed(), query, key, value)).map(Some));
    })
}

pub(crate) fn score_scale(width: usize) -> f64 {
    (width as f64).sqrt().recip()
}

fn composed(query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
    let [batch, heads, queries, width] = query.dims();
    let [_, key_heads, keys, _] = key.dims();
    let spread = |shared: Tensor<4>| {
        if key_heads == heads {
            return shared;
        }
        shared.unsqueeze_dim::<5>(2).repeat_dim(2, heads / key_heads).flatten(1, 2)
    };
    let later = Tensor::<2, Bool>::tril_mask([queries, keys], (keys - queries) as i64, &query.device());
    let scores = query.matmul(spread(key).swap_dims(2, 3)).mul_scalar(score_scale(width));
    let scores =
        scores.mask_fill(later.unsqueeze::<4>().expand([batch, heads, queries, keys]), f32::NEG_INFINITY);
    softmax(scores, 3).matmul(spread(value))
}
