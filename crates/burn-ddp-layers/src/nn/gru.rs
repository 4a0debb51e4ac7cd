//! GRUs.

use burn::nn::Initializer;
use burn::tensor::Tensor;

use super::activation::ActivationConfig;
use super::wrap::for_linear;

wrap!(burn::nn, Gru, new(d_input: usize, d_hidden: usize, bias: bool)
    with(reset_after: bool, initializer: Initializer, gate_activation: ActivationConfig,
        hidden_activation: ActivationConfig, clip: Option<f64>)
    init(device));
wrap!(burn::nn, BiGru, new(d_input: usize, d_hidden: usize, bias: bool)
    with(reset_after: bool, initializer: Initializer, batch_first: bool, gate_activation: ActivationConfig,
        hidden_activation: ActivationConfig, clip: Option<f64>)
    init(device));

#[track_caller]
fn run(module: &burn::nn::Gru, input: Tensor<3>, state: Option<Tensor<2>>) -> Tensor<3> {
    let first = &module.update_gate.input_transform;
    crate::gru(module, for_linear(first, input), state.map(|state| for_linear(first, state)))
}

impl Gru {
    /// As Burn's.
    #[track_caller]
    pub fn forward(&self, input: Tensor<3>, state: Option<Tensor<2>>) -> Tensor<3> {
        run(self, input, state)
    }
}

impl BiGru {
    /// As Burn's.
    #[track_caller]
    pub fn forward(&self, input: Tensor<3>, state: Option<Tensor<3>>) -> (Tensor<3>, Tensor<3>) {
        let by_samples = |x: Tensor<3>| if self.batch_first { x } else { x.swap_dims(0, 1) };
        if input.dims().contains(&0) {
            return self.0.forward(input, state);
        }
        let input = by_samples(input);
        let start = |index| state.clone().map(|state| state.narrow(0, index, 1).squeeze_dim(0));
        let forward = run(&self.0.forward, input.clone(), start(0));
        let reverse = run(&self.reverse, input.flip([1]), start(1));
        let last =
            [&forward, &reverse].map(|all| all.clone().narrow(1, all.dims()[1] - 1, 1).swap_dims(0, 1));
        (by_samples(Tensor::cat(vec![forward, reverse.flip([1])], 2)), Tensor::cat(last.into(), 0))
    }
}
