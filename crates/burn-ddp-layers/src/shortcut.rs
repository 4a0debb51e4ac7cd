//! A residual block's shortcut that has no weights.

use burn::tensor::{Tensor, s};

use crate::arguments::Sizes;
use crate::engine::{Choice, run};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::shapes::require;

/// Every `stride`th pixel of `input`, `[batch, channels, height, width]`, with channels of zeros after its
/// own to make `channels`. This is option A of He et al.'s ResNets.
#[track_caller]
pub fn identity_shortcut(input: Tensor<4>, stride: usize, channels: usize) -> Tensor<4> {
    const LAYER: &str = "identity_shortcut";
    let from @ [batch, own, height, width] = input.dims();
    let dtype = input.dtype();
    assert!(stride > 0, "{LAYER}: the stride is 0");
    let to = [batch, channels, height.div_ceil(stride), width.div_ceil(stride)];
    require(own <= channels, LAYER, [("input", &from), ("output", &to)], "no channel may be lost");
    if to == from {
        return input;
    }
    let Some(engine) = Choice::new(Family::BatchNorm, LAYER, &input).engine() else {
        let kept = input.slice(s![.., .., ..;stride as isize, ..;stride as isize]);
        if own == channels {
            return kept;
        }
        let zeros = Tensor::zeros([batch, channels - own, to[2], to[3]], (&kept.device(), dtype));
        return Tensor::cat(vec![kept, zeros], 1);
    };
    let node = Node::new([Some(Input::new(input))]);
    if from.contains(&0) {
        return node.zeros(&to, dtype);
    }
    let sizes = Sizes { from, to, stride };
    let y = run!(engine, shortcut::forward(sizes, node.input(0).value()));
    node.finish(y, [false], move |dy, pass| pass.give(0, run!(engine, shortcut::backward(sizes, dy))))
}
