//! LSTMs.

use burn::nn::Initializer;
pub use burn::nn::lstm::*;
use burn::tensor::{Tensor, s};

use super::activation::ActivationConfig;
use super::wrap::for_linear;

wrap!(burn::nn, Lstm, new(d_input: usize, d_hidden: usize, bias: bool)
    with(initializer: Initializer, batch_first: bool, reverse: bool, clip: Option<f64>, input_forget: bool,
        gate_activation: ActivationConfig, cell_activation: ActivationConfig, hidden_activation: ActivationConfig)
    init(device));
wrap!(burn::nn, BiLstm, new(d_input: usize, d_hidden: usize, bias: bool)
    with(initializer: Initializer, batch_first: bool, clip: Option<f64>, input_forget: bool,
        gate_activation: ActivationConfig, cell_activation: ActivationConfig, hidden_activation: ActivationConfig)
    init(device));

#[track_caller]
fn run(module: &burn::nn::Lstm, input: Tensor<3>, state: Option<LstmState<2>>) -> (Tensor<3>, LstmState<2>) {
    let first = &module.input_gate.input_transform;
    let state = state.map(|state| state.map_state(|state| for_linear(first, state)));
    crate::lstm(module, for_linear(first, input), state)
}

impl Lstm {
    /// As Burn's.
    #[track_caller]
    pub fn forward(&self, input: Tensor<3>, state: Option<LstmState<2>>) -> (Tensor<3>, LstmState<2>) {
        run(self, input, state)
    }
}

impl BiLstm {
    /// As Burn's.
    #[track_caller]
    pub fn forward(&self, input: Tensor<3>, state: Option<LstmState<3>>) -> (Tensor<3>, LstmState<3>) {
        let by_samples = |x: Tensor<3>| if self.batch_first { x } else { x.swap_dims(0, 1) };
        let input = by_samples(input);
        let reverse = burn::nn::Lstm { reverse: true, ..self.reverse.clone() };
        let directions = [&self.0.forward, &reverse].into_iter().enumerate().map(|(index, module)| {
            run(module, input.clone(), state.clone().map(|state| state.slice(s![index]).squeeze_dim(0)))
        });
        let (outputs, states) = directions.unzip();
        (by_samples(Tensor::cat(outputs, 2)), LstmState::stack(states, 0))
    }
}
