//! GELU, SwiGLU and rotary positions.

use burn::nn::{RotaryEncoding, RotaryEncodingConfig, SwiGlu};
use burn::tensor::{DType, Shape, Tensor, activation};
use burn_ddp_layers as layers;

use crate::harness::{Case, check};

fn input(case: &mut Case) -> Tensor<2> {
    let shape = [case.pick(&[1, 3, 70]), case.pick(&[1, 7, 16, 33, 1001])];
    // The larger factor reaches into the tails.
    case.activation(shape) * case.pick(&[1.0, 4.0])
}

#[test]
fn both_gelus_match_burn() {
    check(60, |case| {
        let x = input(case);
        let is_approximate = case.flip();
        case.finish(match (case.is_reference, is_approximate) {
            (true, false) => activation::gelu(x),
            (true, true) => activation::gelu_approximate(x),
            (false, false) => layers::gelu(x),
            (false, true) => layers::gelu_approximate(x),
        });
    });
}

#[test]
fn silu_matches_burn() {
    check(12, |case| {
        let x = input(case);
        case.finish(if case.is_reference { activation::silu(x) } else { layers::silu(x) });
    });
}

#[test]
fn a_gate_matches_burn() {
    check(40, |case| {
        let gate = input(case);
        let factor = case.activation(gate.dims());
        case.finish(if case.is_reference {
            activation::silu(gate) * factor
        } else {
            layers::silu_mul(gate, factor)
        });
    });
}

#[test]
fn swiglu_matches_burn() {
    check(12, |case| {
        let x = case.weight([2, 9, 21]);
        let width = case.pick(&[35, 32]);
        let module = SwiGlu { linear_inner: case.linear(21, width), linear_outer: case.linear(21, width) };
        case.finish(if case.is_reference { module.forward(x) } else { layers::swiglu(&module, x) });
    });
}

/// Burn's layer takes f32 alone.
fn turned<const D: usize>(module: &RotaryEncoding, x: Tensor<D>, start: usize) -> Tensor<D> {
    if x.dtype() == DType::F32 {
        return module.apply(x, start);
    }
    let shape = x.shape();
    let positions = x.dims()[D - 2];
    let width = x.dims()[D - 1];
    let table = module.freq_complex.clone().narrow(0, start, positions).cast(x.dtype());
    let table = table.reshape([1, positions, width / 2, 4]);
    let pairs = x.reshape(Shape::new([shape.num_elements() / positions / width, positions, width / 2, 2]));
    let [[cosine, sine], [even, odd]] =
        [table, pairs].map(|two| [0, 1].map(|at| two.clone().narrow(3, at, 1)));
    let first = even.clone() * cosine.clone() - odd.clone() * sine.clone();
    Tensor::cat(vec![first, odd * cosine + even * sine], 3).reshape(shape)
}

fn rotate<const D: usize>(case: &mut Case, shape: [usize; D]) {
    let x = case.activation(shape);
    let start = case.pick(&[0, 0, 5]);
    // Every device gets the same table, whatever its own sine rounds to.
    let mut module = RotaryEncodingConfig::new(80, shape[D - 1]).init(&burn::tensor::Device::flex());
    module.freq_complex = Tensor::from_data(module.freq_complex.to_data(), &case.device);
    let by_halves = case.flip();
    let half = shape[D - 1] / 2;
    let reordered = |x: Tensor<D>, place: &dyn Fn(usize) -> usize| {
        let places = Vec::from_iter((0..2 * half).map(|at| place(at) as i32));
        x.clone().select(D - 1, Tensor::<1, burn::tensor::Int>::from_data(&places[..], &x.device()))
    };
    case.finish(match (case.is_reference, by_halves) {
        (true, false) => turned(&module, x, start),
        (true, true) => {
            let paired = turned(&module, reordered(x, &|at| at / 2 + at % 2 * half), start);
            reordered(paired, &|at| at % half * 2 + at / half)
        }
        (false, false) => layers::rotary(&module, x, start),
        (false, true) => layers::rotary_halves(&module, x, start),
    });
}

#[test]
fn rotary_positions_match_burn() {
    check(40, |case| {
        let batch = case.pick(&[1, 3]);
        let positions = case.pick(&[1, 7, 75]);
        let width = case.pick(&[2, 6, 64, 70]);
        match case.pick(&[0, 1, 5]) {
            0 => rotate(case, [batch, positions, width]),
            heads => rotate(case, [batch, heads, positions, width]),
        }
    });
}
