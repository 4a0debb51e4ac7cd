//! Dropout without a stored mask. Whether a value is kept follows from a seed and its place, so backward works
//! that out again.

use std::cell::Cell;

use burn::nn::{Dropout, DropoutConfig};
use burn::tensor::{DType, Device, Distribution, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;

use crate::arguments::{Dropping, ROW};
use crate::engine::{Choice, run};
use crate::family::Family;
use crate::node::{Input, Node};

thread_local!(static IS_SEED_FIXED: Cell<bool> = const { Cell::new(false) });

/// `module.forward(input)`. It draws another mask than Burn's from the device's generator, and does not store it.
pub fn dropout<const D: usize>(module: &Dropout, input: Tensor<D>) -> Tensor<D> {
    let probability = probability(module);
    if !drops(probability, &input) {
        return input;
    }
    let Some(engine) = Choice::new(Family::Activations, "dropout", &input).engine() else {
        return composed(probability, input, ROW);
    };
    let shape = input.dims();
    let dtype = input.dtype();
    let dropping = Dropping::draw(probability, &input.device());
    let node = Node::new([Some(Input::new(input))]);
    if shape.contains(&0) {
        return node.zeros(&shape, dtype);
    }
    let apply = move |x: AnyTensor| run!(engine, dropout::apply(&dropping, x));
    let y = apply(node.input(0).value());
    node.finish(y, [false], move |dy, pass| pass.give(0, apply(dy)))
}

/// It is 0 for a module that is not training.
pub(crate) fn probability(module: &Dropout) -> f64 {
    if module.training.is_enabled() { module.prob } else { 0.0 }
}

/// As in Burn, nothing is dropped outside autodiff.
pub(crate) fn drops<const D: usize>(probability: f64, input: &Tensor<D>) -> bool {
    probability > 0.0 && input.device().is_autodiff()
}

/// Burn's dropout. Under a fixed seed it has the mask that the kernels give to rows of `width`.
pub(crate) fn composed<const D: usize>(probability: f64, input: Tensor<D>, width: usize) -> Tensor<D> {
    crate::inputs::note_dropout();
    if !IS_SEED_FIXED.get() {
        return DropoutConfig::new(probability).init().forward(input);
    }
    let hash = Dropping::draw(probability, &Device::flex()).on_host();
    let factor = |at: usize| hash.factor(hash.key(at / width), at % width);
    let factors = TensorData::new((0..input.shape().num_elements()).map(factor).collect(), input.shape());
    let factors = Tensor::from_data(factors, (&input.device(), input.dtype()));
    input * factors
}

/// Gives every dropout within `run` one seed, on any device and path, so that their results can be compared.
pub fn with_fixed_dropout<T>(run: impl FnOnce() -> T) -> T {
    let before = IS_SEED_FIXED.replace(true);
    let result = run();
    IS_SEED_FIXED.set(before);
    result
}

impl Dropping {
    pub(crate) fn draw(probability: f64, device: &Device) -> Self {
        crate::inputs::note_dropout();
        let options = (&device.clone().without_autodiff(), DType::F32);
        let seed = if IS_SEED_FIXED.get() {
            Tensor::from_data([1_234_567.0, 7_654_321.0], options)
        } else {
            Tensor::random([2], Distribution::Uniform(0.0, 2f64.powi(24)), options)
        };
        Self {
            seed,
            threshold: (probability * 2f64.powi(32)) as u32,
            scale: (1.0 - probability).recip() as f32,
        }
    }
}
