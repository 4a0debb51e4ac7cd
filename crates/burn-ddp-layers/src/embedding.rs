//! Looking up rows of a table.

use std::collections::BTreeSet;
use std::sync::{PoisonError, RwLock};

use burn::module::ParamId;
use burn::nn::{Embedding, PositionalEncoding};
use burn::tensor::{DType, Int, Tensor, module as ops};

use crate::engine::{Choice, run};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::provided;
use crate::shapes::{is_half, require};

/// The half-precision tables that [`embedding`] has read. A replica refuses to train any other.
static LOOKED_UP: RwLock<BTreeSet<u64>> = RwLock::new(BTreeSet::new());

/// Whether [`embedding`] has read this table in half precision.
pub fn has_looked_up(table: ParamId) -> bool {
    LOOKED_UP.read().unwrap_or_else(PoisonError::into_inner).contains(&table.val())
}

/// `module.forward(input)`. Unlike Burn's, it takes a half-precision input while the module's table stays in f32.
#[track_caller]
pub fn positional_encoding(module: &PositionalEncoding, input: Tensor<3>) -> Tensor<3> {
    let [_, positions, width] = input.dims();
    let [_, length, table_width] = module.sinusoids.dims();
    let shapes = [("input", &input.dims()[..]), ("table", &[length, table_width][..])];
    let rule = "the table must be as wide as the input, and have all its positions";
    require(width == table_width && positions <= length, "positional_encoding", shapes, rule);
    let table = module.sinusoids.clone().without_autodiff().slice([0..1, 0..positions]);
    let dtype = input.dtype();
    input + table.cast(dtype)
}

/// `module.forward(tokens)`. Unlike Burn's it adds up the gradient in f32, whatever the table's type. Nor does its
/// kernel keep the table, which under sharding is a whole copy.
pub fn embedding(module: &Embedding, tokens: Tensor<2, Int>) -> Tensor<3> {
    crate::inputs::note_tokens(&module.weight, &tokens);
    let dtype = module.weight.dtype();
    let is_half = is_half(dtype);
    if is_half && !has_looked_up(module.weight.id) {
        LOOKED_UP.write().unwrap_or_else(PoisonError::into_inner).insert(module.weight.id.val());
    }
    let choice = Choice::new(Family::Losses, "embedding", &*module.weight);
    let Some(engine) = choice.engine() else {
        let table = module.weight.val();
        return if is_half && table.is_tracked() {
            ops::embedding(table.cast(DType::F32), tokens).cast(dtype)
        } else {
            ops::embedding(table, tokens)
        };
    };
    let tokens = tokens.without_autodiff();
    let shape = module.weight.dims();
    let table = match provided::parts(&module.weight) {
        (_, Some(_adapter)) => Input::new(module.weight.val()),
        (_, None) => Input::without_adapter(&module.weight),
    };
    let node = Node::new([Some(table)]);
    let [batch, positions] = tokens.dims();
    if batch * positions * shape[1] == 0 {
        return node.zeros(&[batch, positions, shape[1]], dtype);
    }
    let rows = ops::embedding(node.input(0).typed(), tokens.clone());
    node.finish(rows, [false], move |dy, pass| {
        pass.give(0, run!(engine, embedding::backward(shape, tokens, dy)))
    })
}
