//! Activations.

use burn::nn::SwiGlu;
use burn::nn::activation::Activation;
use burn::tensor::{Tensor, activation};

use crate::arguments::Curve;
use crate::cpu::{self, activation::Plain};
use crate::engine::{Choice, Engine, run};
use crate::family::Family;
use crate::linear;
use crate::node::{Input, Node};
use crate::shapes::require;

/// Burn's `activation::gelu`.
pub fn gelu<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    match Choice::new(Family::Activations, "gelu", &input).engine() {
        Some(engine) => fused(engine, Curve::Gelu, input, None),
        None => activation::gelu(input),
    }
}

/// Burn's `activation::gelu_approximate`: the form with tanh, which GPT-2 uses.
pub fn gelu_approximate<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    match Choice::new(Family::Activations, "gelu_approximate", &input).engine() {
        Some(engine) => fused(engine, Curve::TanhGelu, input, None),
        None => activation::gelu_approximate(input),
    }
}

/// Burn's `activation::silu`.
pub fn silu<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    match Choice::new(Family::Activations, "silu", &input).engine() {
        Some(engine) => fused(engine, Curve::Silu, input, None),
        None => activation::silu(input),
    }
}

/// `module.forward(input)`, through a kernel if there is one.
pub(crate) fn any<const D: usize>(module: &Activation, input: Tensor<D>) -> Tensor<D> {
    match module {
        Activation::Gelu(curve) if curve.approximate => gelu_approximate(input),
        Activation::Gelu(_) => gelu(input),
        Activation::SwiGlu(module) => swiglu(module, input),
        Activation::Sigmoid(_) => plain(Plain::Sigmoid, input),
        Activation::Tanh(_) => plain(Plain::Tanh, input),
        Activation::LeakyRelu(curve) => plain(Plain::LeakyRelu(curve.negative_slope as f32), input),
        other => other.forward(input),
    }
}

pub(crate) fn plain<const D: usize>(function: Plain, x: Tensor<D>) -> Tensor<D> {
    let choice = Choice::new(Family::Activations, "activation", &x);
    let Some(isa) = choice.unless(x.dims().contains(&0), crate::Reason::Module).cpu() else {
        return match function {
            Plain::Sigmoid => activation::sigmoid(x),
            Plain::Tanh => activation::tanh(x),
            Plain::LeakyRelu(slope) => activation::leaky_relu(x, slope.into()),
            Plain::Relu6 => activation::relu6(x),
        };
    };
    let node = Node::new([Some(Input::new(x))]);
    let y = cpu::activation::forward(isa, function, node.input(0).value(), None);
    node.finish(y, [true], move |dy, pass| {
        let (dx, _) = cpu::activation::backward(isa, function, dy, pass.take(0), None);
        pass.give(0, dx);
    })
}

/// `silu(gate) * factor`, for two tensors of one shape: SwiGLU after its two projections.
#[track_caller]
pub fn silu_mul<const D: usize>(gate: Tensor<D>, factor: Tensor<D>) -> Tensor<D> {
    let shapes = [("gate", &gate.dims()[..]), ("factor", &factor.dims()[..])];
    require(gate.dims() == factor.dims(), "silu_mul", shapes, "they must be equal");
    match Choice::new(Family::Activations, "silu_mul", &gate).with(&factor).engine() {
        Some(engine) => fused(engine, Curve::Silu, gate, Some(factor)),
        None => activation::silu(gate) * factor,
    }
}

/// `module.forward(input)`. On a GPU in half precision, its two projections are one product.
#[track_caller]
pub fn swiglu<const D: usize>(module: &SwiGlu, input: Tensor<D>) -> Tensor<D> {
    #[cfg(feature = "cube")]
    if let Some(output) = crate::projection::swiglu(module, &input) {
        return output;
    }
    silu_mul(linear(&module.linear_inner, input.clone()), linear(&module.linear_outer, input))
}

fn fused<const D: usize>(engine: Engine, curve: Curve, x: Tensor<D>, factor: Option<Tensor<D>>) -> Tensor<D> {
    let shape = x.dims();
    let dtype = x.dtype();
    let node = Node::new([Some(Input::new(x)), factor.map(Input::new)]);
    if shape.contains(&0) {
        return node.zeros(&shape, dtype);
    }
    let y =
        run!(engine, activation::forward(curve, node.input(0).value(), node.optional(1).map(Input::value)));
    node.finish(y, [true; 2], move |dy, pass| {
        let (dx, factor) = run!(engine, activation::backward(curve, dy, pass.take(0), pass.optional(1)));
        pass.give_all([Some(dx), factor]);
    })
}
