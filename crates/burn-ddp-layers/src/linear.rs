//! The linear layer.

use burn::nn::Linear;
use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;

use crate::cpu::linear::product;
use crate::engine::Choice;
use crate::node::{Input, Node};
use crate::shapes::{require, rows};

/// `module.forward(input)`.
#[track_caller]
pub fn linear<const D: usize>(module: &Linear, input: Tensor<D>) -> Tensor<D> {
    let mut shape = input.dims();
    check("linear", &shape, module.weight.dims(), module.bias.as_deref());
    let choice = Choice::new("linear", &input).with(&*module.weight).with(module.bias.as_deref());
    let Some(isa) = choice.cpu_only() else { return module.forward(input) };

    shape[D - 1] = module.weight.dims()[1];
    let (dtype, bias) = (input.dtype(), module.bias.as_ref().map(|bias| Input::new(bias.val())));
    let node = Node::new([Some(Input::new(input)), Some(Input::new(module.weight.val())), bias]);
    if shape.contains(&0) {
        return node.zeros(&shape, dtype);
    }
    let y =
        product(isa, rows(node.input(0).value()), node.input(1).typed(), node.optional(2).map(Input::typed));
    let [wants_x, wants_weight, wants_bias] = node.wanted();
    node.finish(AnyTensor::from(y).reshape(&shape), [wants_weight, wants_x, false], move |dy, pass| {
        let dy = rows(dy.cast(DType::F32));
        if wants_weight {
            let x = rows(pass.take(0));
            pass.give(1, product(isa, x.transpose(), dy.clone(), None));
        }
        if wants_bias {
            pass.give(2, dy.clone().sum_dim(0));
        }
        if wants_x {
            let weight = pass.take(1).typed();
            pass.give(0, product(isa, dy, weight.transpose(), None));
        }
    })
}

#[track_caller]
pub(crate) fn check(layer: &str, input: &[usize], weight: [usize; 2], bias: Option<&Tensor<1>>) {
    let rule = "the input's last size must be the weight's first";
    require(input.last() == Some(&weight[0]), layer, [("input", input), ("weight", &weight)], rule);
    if let Some(bias) = bias.map(Tensor::dims) {
        let rule = "the bias must be as long as the weight's last size";
        require(bias[0] == weight[1], layer, [("bias", &bias), ("weight", &weight)], rule);
    }
}
