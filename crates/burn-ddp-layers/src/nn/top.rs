//! The modules at the top of `burn::nn`.

use burn::nn::{Initializer, LinearLayout};
use burn::tensor::{Device, Int, Tensor};

use super::wrap::for_linear;

wrap!(burn::nn, Linear, new(d_input: usize, d_output: usize)
    with(bias: bool, initializer: Initializer, layout: LinearLayout) init(device));
wrap!(burn::nn, Embedding, new(n_embedding: usize, d_model: usize) with(initializer: Initializer) init(device));
wrap!(burn::nn, Dropout, new(prob: f64) with() init());
wrap!(burn::nn, PositionalEncoding, new(d_model: usize)
    with(max_sequence_size: usize, max_timescale: usize) init(device));
wrap!(burn::nn, RotaryEncoding, new(max_sequence_length: usize, d_model: usize) with(theta: f32) init(device));

forward!(Linear<const D>, |module, input| crate::linear(module, for_linear(module, input)));
forward!(Dropout<const D>, crate::dropout);
forward!(PositionalEncoding<3>, crate::positional_encoding);
forward!(RotaryEncoding<const D>, |module, input| crate::rotary(module, input, 0));

impl Embedding {
    /// As Burn's.
    pub fn forward(&self, input: Tensor<2, Int>) -> Tensor<3> {
        crate::embedding(self, input)
    }
}

impl RotaryEncoding {
    /// As Burn's.
    #[track_caller]
    pub fn apply<const D: usize>(&self, x: Tensor<D>, start: usize) -> Tensor<D> {
        crate::rotary(self, x, start)
    }
}

impl RotaryEncodingConfig {
    /// As Burn's.
    pub fn init_with_frequency_scaling(
        &self,
        scaling: impl Fn(Tensor<1>) -> Tensor<1>,
        device: &Device,
    ) -> RotaryEncoding {
        burn::nn::RotaryEncodingConfig::from(self.clone()).init_with_frequency_scaling(scaling, device).into()
    }
}
