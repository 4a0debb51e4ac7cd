//! The linear layer, with its LoRA adapter if it has one.

use burn::nn::Linear;
use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use half::bf16;

use crate::engine::{Choice, Engine, run};
use crate::node::{self, Input, Node};
use crate::provided;
use crate::shapes::{is_half, rows};

/// The node's inputs.
const X: usize = 0;
const WEIGHT: usize = 1;
const BIAS: usize = 2;
const DOWN: usize = 3;
const UP: usize = 4;

/// `module.forward(input)`.
///
/// A LoRA adapter is applied to the input, so neither the merged weight nor its gradient is ever formed. A weight in
/// half precision may meet an input of another type, and is converted as it is used.
#[track_caller]
pub fn linear<const D: usize>(module: &Linear, input: Tensor<D>) -> Tensor<D> {
    let choice = Choice::of_linear(module, &input);
    #[cfg(feature = "cube")]
    if let Some(gpu) = crate::projection::plain_gpu(&choice, module, &input) {
        choice.engine();
        return crate::projection::project::<D, 4>(gpu, &[module], input, None);
    }
    let mut shape = input.dims();
    let dtype = input.dtype();
    let engine = choice.engine();
    let (provider, adapter) = provided::parts(&module.weight);
    let is_frozen_elsewhere = provider.is_some() && !module.weight.is_require_grad();
    let needs_node = match module.weight.dtype() {
        same if same == dtype => adapter.is_some() || is_frozen_elsewhere,
        other => is_half(other),
    };
    let has_odd_adapter = adapter.is_some_and(|adapter| adapter.a.dtype() != dtype);
    if has_odd_adapter || engine.is_none() && !(needs_node && node::can_attach(&input)) {
        return module.forward(input);
    }

    let is_in_bf16 = [dtype, module.weight.dtype()] == [DType::BF16; 2];
    let products = Products { engine, rounds: is_in_bf16 && adapter.is_none() };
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
    let x = rows(node.input(X).value());
    let scale = adapter.map_or(1.0, |adapter| adapter.scale);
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
        if wants[WEIGHT]
            && let Some(x) = &x
        {
            pass.give(WEIGHT, products.of(x.clone(), dy.clone(), None));
        }
        if wants[BIAS] {
            pass.give(BIAS, products.column_sums(dy.clone()));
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

/// `residual + linear(module, input)`, for a residual of the output's shape. A GPU adds it within the product.
#[track_caller]
pub(crate) fn linear_add<const D: usize>(
    module: &Linear,
    input: Tensor<D>,
    residual: Tensor<D>,
) -> Tensor<D> {
    #[cfg(feature = "cube")]
    {
        let choice = Choice::of_linear(module, &input).with(&residual);
        if let Some(gpu) = crate::projection::plain_gpu(&choice, module, &input) {
            choice.engine();
            return crate::projection::project::<D, 4>(gpu, &[module], input, Some(residual));
        }
    }
    residual + linear(module, input)
}

fn transposed(matrix: AnyTensor) -> Tensor<2> {
    matrix.typed().transpose()
}

#[derive(Clone, Copy)]
struct Products {
    /// `None` stands for Burn's products.
    engine: Option<Engine>,
    /// Whether results are wanted in bf16, with nothing to be added to them first.
    rounds: bool,
}

impl Products {
    fn dtype(self, of_input: DType) -> DType {
        if matches!(self.engine, Some(Engine::Cpu(isa)) if isa.paired().is_none()) {
            DType::F32
        } else {
            of_input
        }
    }

    fn column_sums(self, matrix: Tensor<2>) -> AnyTensor {
        match self.engine {
            Some(Engine::Cpu(isa)) => crate::cpu::channels::column_sums(isa, matrix),
            _ => matrix.sum_dim(0).into(),
        }
    }

    fn of(self, a: Tensor<2>, b: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
        // The CPU's kernels convert a block at a time.
        let b = if matches!(self.engine, Some(Engine::Cpu(_))) { b } else { b.cast(a.dtype()) };
        match self.engine {
            Some(Engine::Cpu(isa)) if self.rounds => crate::cpu::linear::product_in::<bf16>(isa, a, b, bias),
            Some(engine) => run!(engine, linear::product(a, b, bias)),
            None => burn::tensor::module::linear(a, b, bias),
        }
    }

    fn add(self, total: Tensor<2>, a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
        match self.engine {
            Some(engine) => run!(engine, linear::add_product(Some(total), a, b)),
            None => total + a.matmul(b),
        }
    }
}
