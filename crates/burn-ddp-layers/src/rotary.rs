//! Rotary positions.

use burn::nn::RotaryEncoding;
use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;

use crate::arguments::Pairing;
use crate::engine::{Choice, Engine, run};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::path::Reason;
use crate::shapes::require;

/// `module.apply(input, start)`, for an input of `[.., positions, width]`. `start` is 0 in training.
///
/// Unlike Burn's, it takes a half-precision input while the module's table stays in f32.
#[track_caller]
pub fn rotary<const D: usize>(module: &RotaryEncoding, input: Tensor<D>, start: usize) -> Tensor<D> {
    apply(module, input, start, Pairing::Neighbours)
}

/// As [`rotary`], but it turns each column with the one half a width further on, and not with its neighbour.
/// Weights from Hugging Face's `transformers` expect this.
#[track_caller]
pub fn rotary_halves<const D: usize>(module: &RotaryEncoding, input: Tensor<D>, start: usize) -> Tensor<D> {
    apply(module, input, start, Pairing::Halves)
}

#[track_caller]
fn apply<const D: usize>(
    module: &RotaryEncoding,
    input: Tensor<D>,
    start: usize,
    pairing: Pairing,
) -> Tensor<D> {
    let shape = input.dims();
    let dtype = input.dtype();
    let table = &module.freq_complex;
    let [length, width, _] = table.dims();
    let shapes = [("input", &shape[..]), ("table", &[length, width][..])];
    require(
        D >= 2 && shape[D - 1] == width,
        "rotary",
        shapes,
        "both must end in positions and an equal width",
    );
    let rule = format!("the input's positions start at {start} and must lie within the table");
    require(start.saturating_add(shape[D - 2]) <= length, "rotary", shapes, &rule);

    let Some(engine) = choose(module, &input).engine() else {
        return composed(module, input, start, pairing);
    };
    let node = Node::new([Some(Input::new(input))]);
    if shape.contains(&0) {
        return node.zeros(&shape, dtype);
    }
    let table = table.clone().without_autodiff().narrow(0, start, shape[D - 2]).cast(DType::F32);
    let y = turn(engine, node.input(0).value(), table.clone(), pairing, 1.0);
    node.finish(y, [false], move |dy, pass| pass.give(0, turn(engine, dy, table, pairing, -1.0)))
}

pub(crate) fn choose<const D: usize>(module: &RotaryEncoding, input: &Tensor<D>) -> Choice {
    let table = &module.freq_complex;
    let is_elsewhere = table.device().without_autodiff() != input.device().without_autodiff();
    let choice = Choice::new(Family::Activations, "rotary", input).unless(is_elsewhere, Reason::Device);
    choice.unless(table.is_tracked(), Reason::Module)
}

/// Burn's layer computes in the device's default type only.
fn composed<const D: usize>(
    module: &RotaryEncoding,
    input: Tensor<D>,
    start: usize,
    pairing: Pairing,
) -> Tensor<D> {
    let shape = input.shape();
    let dtype = input.dtype();
    let half = input.dims()[D - 1] / 2;
    let regroup = |x: Tensor<D>, [outer, inner]: [usize; 2]| match pairing {
        Pairing::Neighbours => x,
        Pairing::Halves => {
            let groups = Shape::new([shape.num_elements() / (outer * inner), outer, inner]);
            x.reshape::<3, _>(groups).swap_dims(1, 2).reshape(shape.clone())
        }
    };
    let input = regroup(input.cast(module.freq_complex.dtype()), [2, half]);
    regroup(module.apply(input, start), [half, 2]).cast(dtype)
}

fn turn(engine: Engine, x: AnyTensor, table: Tensor<3>, pairing: Pairing, direction: f32) -> AnyTensor {
    let shape = x.shape();
    let [positions, width, _] = table.dims();
    // Heads come from a projection, and go to attention, with positions before them in memory.
    let heads = if shape.len() == 4 { shape[1] } else { 1 };
    let batch = x.elements() / (heads * positions * width);
    let x = x.reshape(&[batch, heads, positions, width]).typed::<4>().swap_dims(1, 2);
    AnyTensor::from(run!(engine, rotary::turn(x, table, pairing, direction)).swap_dims(1, 2)).reshape(&shape)
}
