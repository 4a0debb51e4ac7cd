//! Global average pooling.

use burn::tensor::Tensor;

use crate::engine::Choice;
use crate::family::Family;
use crate::path::Reason;

/// The mean of each channel of `input`, `[batch, channels, height, width]`, as `[batch, channels]`.
///
/// On a GPU it reads a convolution's output as that lies in memory. The CPU takes Burn's operations.
pub fn global_average_pool(input: Tensor<4>) -> Tensor<2> {
    let shape = input.dims();
    let choice =
        Choice::new(Family::BatchNorm, "global_average_pool", &input).unless_on_cpu(true, Reason::Device);
    match choice.unless(shape.contains(&0), Reason::Module).engine() {
        #[cfg(feature = "cube")]
        Some(_) => {
            use crate::node::{Input, Node};
            let node = Node::new([Some(Input::new(input))]);
            let means = crate::cube::pool::forward(node.input(0).value());
            node.finish(means, [false], move |dy, pass| {
                let each = dy.typed::<2>().div_scalar((shape[2] * shape[3]) as f64);
                pass.give(0, each.reshape([shape[0], shape[1], 1, 1]).expand(shape));
            })
        }
        _ => input.flatten::<3>(2, 3).mean_dim(2).squeeze_dim(2),
    }
}
