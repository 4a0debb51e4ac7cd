//! Looking up rows of a table.

use burn::nn::Embedding;
use burn::tensor::{Int, Tensor, module as ops};

use crate::cpu;
use crate::engine::Choice;
use crate::node::{Input, Node};

/// `module.forward(tokens)`. Unlike Burn's it does not keep the table, which under sharding is a whole copy.
pub fn embedding(module: &Embedding, tokens: Tensor<2, Int>) -> Tensor<3> {
    if Choice::new("embedding", &*module.weight).cpu_only().is_none() {
        return module.forward(tokens);
    }
    let (tokens, shape) = (tokens.without_autodiff(), module.weight.dims());
    let node = Node::new([Some(Input::new(module.weight.val()))]);
    let [batch, positions] = tokens.dims();
    if batch * positions * shape[1] == 0 {
        return node.zeros(&[batch, positions, shape[1]], module.weight.dtype());
    }
    let rows = ops::embedding(node.input(0).typed(), tokens.clone());
    node.finish(rows, [false], move |dy, pass| pass.give(0, cpu::embedding::backward(shape, tokens, dy)))
}
