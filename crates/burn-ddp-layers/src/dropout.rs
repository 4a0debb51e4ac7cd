//! Dropout without a stored mask. Whether a value is kept follows from a seed and its place, so backward works
//! that out again.

use std::cell::Cell;

use burn::nn::{Dropout, DropoutConfig};
use burn::tensor::{DType, Device, Distribution, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;

use crate::engine::{Choice, run};
use crate::family::Family;
use crate::node::{Input, Node};

/// For its mask, [`dropout`] takes a tensor as rows of this many values.
pub(crate) const ROW: usize = 1 << 12;
/// The odd factors of the hash. The last is 2^32 over the golden ratio, and steps from column to column.
pub(crate) const FACTORS: [u32; 3] = [0x21f0_aaad, 0x735a_2d97, 0x9e37_79b9];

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

/// The dropout of one call.
#[derive(Clone)]
pub(crate) struct Dropping {
    /// Two numbers below 2^24. They stay on the device, so that the host does not wait for them.
    pub(crate) seed: Tensor<1>,
    /// A value is kept if its hash is at least this.
    pub(crate) threshold: u32,
    /// What a kept value is multiplied by.
    pub(crate) scale: f32,
}

impl Dropping {
    pub(crate) fn draw(probability: f64, device: &Device) -> Self {
        crate::inputs::note_dropout();
        let options = (&device.clone().without_autodiff(), DType::F32);
        let seed = match IS_SEED_FIXED.get() {
            true => Tensor::from_data([1_234_567.0, 7_654_321.0], options),
            false => Tensor::random([2], Distribution::Uniform(0.0, 2f64.powi(24)), options),
        };
        Self {
            seed,
            threshold: (probability * 2f64.powi(32)) as u32,
            scale: (1.0 - probability).recip() as f32,
        }
    }

    pub(crate) fn on_host(&self) -> Hash {
        let seed = crate::cpu::host::Host::new(self.seed.clone());
        Hash { seed: [seed[0] as u32, seed[1] as u32], threshold: self.threshold, scale: self.scale }
    }
}

/// The mask as a function. `cube::dropout` has the same one.
#[derive(Clone, Copy)]
pub(crate) struct Hash {
    seed: [u32; 2],
    threshold: u32,
    scale: f32,
}

impl Hash {
    /// What all the values of a row start from.
    #[inline(always)]
    pub(crate) fn key(self, row: usize) -> u32 {
        mix(mix(row as u32 ^ self.seed[0]).wrapping_add(self.seed[1]))
    }

    /// 0 for a value that is dropped.
    #[inline(always)]
    pub(crate) fn factor(self, key: u32, column: usize) -> f32 {
        let hash = mix(key.wrapping_add((column as u32).wrapping_mul(FACTORS[2])));
        if hash >= self.threshold { self.scale } else { 0.0 }
    }
}

#[inline(always)]
fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(FACTORS[0]);
    let x = (x ^ (x >> 15)).wrapping_mul(FACTORS[1]);
    x ^ (x >> 15)
}
