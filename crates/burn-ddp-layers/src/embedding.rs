//! Looking up rows of a table.

use burn::nn::Embedding;
use burn::tensor::{Int, Tensor, module as ops};

use crate::engine::{Choice, run};
use crate::family::Family;
use crate::node::{Input, Node};

/// `module.forward(tokens)`. Unlike Burn's it does not keep the table, which under sharding is a whole copy.
pub fn embedding(module: &Embedding, tokens: Tensor<2, Int>) -> Tensor<3> {
    let choice = Choice::new(Family::Losses, "embedding", &*module.weight);
    #[cfg(feature = "cube")]
    let choice = {
        let is_too_long = tokens.shape().num_elements() > crate::cube::embedding::MOST_TOKENS;
        choice.unless_on_cube(is_too_long, crate::Reason::Module)
    };
    let Some(engine) = choice.engine() else { return module.forward(tokens) };
    let (tokens, shape) = (tokens.without_autodiff(), module.weight.dims());
    let node = Node::new([Some(Input::new(module.weight.val()))]);
    let [batch, positions] = tokens.dims();
    if batch * positions * shape[1] == 0 {
        return node.zeros(&[batch, positions, shape[1]], module.weight.dtype());
    }
    let rows = ops::embedding(node.input(0).typed(), tokens.clone());
    node.finish(rows, [false], move |dy, pass| {
        pass.give(0, run!(engine, embedding::backward(shape, tokens, dy)))
    })
}
