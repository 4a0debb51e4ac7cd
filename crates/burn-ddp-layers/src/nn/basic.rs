//! Plain recurrent layers. They take Burn's operations, in f32.

use burn::nn::Initializer;
pub use burn::nn::basic::*;
use burn::tensor::{DType, Tensor};

use super::activation::ActivationConfig;
use super::wrap::for_linear;
use crate::path::{self, Call, Path, Reason};
use crate::recurrent::{widen, widened, widened_activation};

wrap!(burn::nn, Rnn, new(d_input: usize, d_hidden: usize, bias: bool)
    with(initializer: Initializer, batch_first: bool, reverse: bool, clip: Option<f64>,
        hidden_activation: ActivationConfig)
    init(device));
wrap!(burn::nn, BiRnn, new(d_input: usize, d_hidden: usize, bias: bool)
    with(initializer: Initializer, batch_first: bool, clip: Option<f64>, hidden_activation: ActivationConfig)
    init(device));

fn wide(module: &burn::nn::Rnn) -> burn::nn::Rnn {
    path::note(Call::new("rnn", Path::Burn(Reason::Device)));
    let hidden_activation = widened_activation(&module.hidden_activation);
    burn::nn::Rnn { gate: widened(&module.gate), hidden_activation, ..module.clone() }
}

/// Runs `forward` in f32, and gives its results in the dtype of `module`.
fn in_f32<const D: usize>(
    module: &burn::nn::Rnn,
    input: Tensor<3>,
    state: Option<RnnState<D>>,
    forward: impl FnOnce(Tensor<3>, Option<RnnState<D>>) -> (Tensor<3>, RnnState<D>),
) -> (Tensor<3>, RnnState<D>) {
    let input = for_linear(&module.gate.input_transform, input);
    let dtype: DType = input.dtype();
    let (output, state) = forward(widen(input), state.map(|state| RnnState::new(widen(state.hidden))));
    (output.cast(dtype), RnnState::new(state.hidden.cast(dtype)))
}

impl Rnn {
    /// As Burn's.
    pub fn forward(&self, input: Tensor<3>, state: Option<RnnState<2>>) -> (Tensor<3>, RnnState<2>) {
        in_f32(self, input, state, |input, state| wide(self).forward(input, state))
    }
}

impl BiRnn {
    /// As Burn's.
    pub fn forward(&self, input: Tensor<3>, state: Option<RnnState<3>>) -> (Tensor<3>, RnnState<3>) {
        let both = burn::nn::BiRnn { forward: wide(&self.0.forward), reverse: wide(&self.reverse), ..self.0 };
        in_f32(&self.reverse, input, state, |input, state| both.forward(input, state))
    }
}
