//! The linear layer, with its LoRA adapter if it has one.

use burn::nn::Linear;
use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::{AnyTensor, provided};

use crate::cpu::{self, simd::Isa};
use crate::engine::Choice;
use crate::node::{self, Input, Node};
use crate::shapes::{require, rows};

/// The node's inputs.
const X: usize = 0;
const WEIGHT: usize = 1;
const BIAS: usize = 2;
const DOWN: usize = 3;
const UP: usize = 4;

/// `module.forward(input)`.
///
/// A LoRA adapter is applied to the input, so neither the merged weight nor its gradient is ever formed.
#[track_caller]
pub fn linear<const D: usize>(module: &Linear, input: Tensor<D>) -> Tensor<D> {
    let (mut shape, dtype) = (input.dims(), input.dtype());
    check("linear", &shape, module.weight.dims(), module.bias.as_deref());
    let choice = Choice::new("linear", &input).with(&*module.weight).with(module.bias.as_deref());
    let (products, (provider, adapter)) = (Products(choice.cpu_only()), provided::parts(&module.weight));
    let is_frozen_elsewhere = provider.is_some() && !module.weight.is_require_grad();
    let saves_work = (adapter.is_some() || is_frozen_elsewhere)
        && module.weight.dtype() == dtype
        && node::can_attach(&input);
    let has_odd_adapter = adapter.is_some_and(|adapter| adapter.a.dtype() != dtype);
    if has_odd_adapter || products.0.is_none() && !saves_work {
        return module.forward(input);
    }

    shape[D - 1] = module.weight.dims()[1];
    let node = Node::new([
        Some(Input::new(input)),
        Some(Input::without_adapter(&module.weight)),
        module.bias.as_ref().map(|bias| Input::new(bias.val())),
        adapter.map(|adapter| Input::new(adapter.a.val())),
        adapter.map(|adapter| Input::new(adapter.b.val())),
    ]);
    if shape.contains(&0) {
        return node.zeros(&shape, dtype);
    }
    let (x, scale) = (rows(node.input(X).value()), adapter.map_or(1.0, |adapter| adapter.scale));
    let narrow = node.optional(DOWN).map(|down| products.of(x.clone(), down.typed(), None) * scale);
    let mut y = products.of(x, node.input(WEIGHT).typed(), node.optional(BIAS).map(Input::typed));
    if let Some(narrow) = &narrow {
        y = products.add(y, narrow.clone(), node.input(UP).typed());
    }

    let wants = node.wanted();
    let keep = [wants[WEIGHT] || wants[DOWN], wants[X], false, true, true];
    node.finish(AnyTensor::from(y).reshape(&shape), keep, move |dy, pass| {
        let dy = rows(dy.cast(products.dtype(dtype)));
        let x = pass.optional(X).map(|x| rows(x).transpose());
        if let Some(x) = x.clone().filter(|_| wants[WEIGHT]) {
            pass.give(WEIGHT, products.of(x, dy.clone(), None));
        }
        if wants[BIAS] {
            pass.give(BIAS, dy.clone().sum_dim(0));
        }
        let mut dx = pass.optional(WEIGHT).map(|weight| products.of(dy.clone(), transposed(weight), None));
        if let Some(narrow) = narrow {
            let of_narrow = products.of(dy.clone(), transposed(pass.take(UP)), None) * scale;
            pass.give(UP, products.of(narrow.transpose(), dy, None));
            if let Some(x) = x {
                pass.give(DOWN, products.of(x, of_narrow.clone(), None));
            }
            dx = dx.map(|dx| products.add(dx, of_narrow, transposed(pass.take(DOWN))));
        }
        if let Some(dx) = dx {
            pass.give(X, dx);
        }
    })
}

fn transposed(matrix: AnyTensor) -> Tensor<2> {
    matrix.typed().transpose()
}

/// The CPU kernels' matrix products, or with `None` Burn's.
#[derive(Clone, Copy)]
struct Products(Option<Isa>);

impl Products {
    fn dtype(self, of_input: DType) -> DType {
        if self.0.is_some() { DType::F32 } else { of_input }
    }

    fn of(self, a: Tensor<2>, b: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
        match self.0 {
            Some(isa) => cpu::linear::product(isa, a, b, bias),
            None => burn::tensor::module::linear(a, b, bias),
        }
    }

    fn add(self, total: Tensor<2>, a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
        match self.0 {
            Some(isa) => cpu::linear::add_product(isa, Some(total), a, b),
            None => total + a.matmul(b),
        }
    }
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
