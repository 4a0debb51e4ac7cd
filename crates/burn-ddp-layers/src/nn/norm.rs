//! Norms.

pub use burn::nn::norm::*;
use burn::nn::norm::{Normalization as Any, NormalizationConfig as AnyConfig};
use burn::tensor::{Device, Tensor};

use super::wrap::like;

wrap!(burn::nn, BatchNorm, new(num_features: usize) with(epsilon: f64, momentum: f64) init(device));
wrap!(burn::nn, LayerNorm, new(d_model: usize) with(epsilon: f64, bias: bool) init(device));
wrap!(burn::nn, RmsNorm, new(d_model: usize) with(epsilon: f64) init(device));
wrap!(burn::nn, GroupNorm, new(num_groups: usize, num_channels: usize) with(epsilon: f64, affine: bool) init(device));
wrap!(burn::nn, InstanceNorm, new(num_channels: usize) with(epsilon: f64, affine: bool) init(device));
wrap!(burn::nn::norm, Normalization);
wrap_choice!(AnyConfig as NormalizationConfig: Identity; Batch(BatchNormConfig), Group(GroupNormConfig),
    Instance(InstanceNormConfig), Layer(LayerNormConfig), Rms(RmsNormConfig));

forward!(BatchNorm<const D>, batch_norm);
forward!(LayerNorm<const D>, layer_norm);
forward!(RmsNorm<const D>, rms_norm);
forward!(GroupNorm<const D>, group_norm);
forward!(InstanceNorm<const D>, instance_norm);
forward!(Normalization<const D>, |module, input| match module {
    Any::Batch(norm) => batch_norm(norm, input),
    Any::Layer(norm) => layer_norm(norm, input),
    Any::Rms(norm) => rms_norm(norm, input),
    Any::Group(norm) => group_norm(norm, input),
    Any::Instance(norm) => instance_norm(norm, input),
    other => other.forward(input),
});

#[track_caller]
fn batch_norm<const D: usize>(module: &burn::nn::BatchNorm, input: Tensor<D>) -> Tensor<D> {
    crate::batch_norm(module, like(&module.gamma, input))
}

#[track_caller]
fn layer_norm<const D: usize>(module: &burn::nn::LayerNorm, input: Tensor<D>) -> Tensor<D> {
    crate::layer_norm(module, like(&module.gamma, input))
}

#[track_caller]
fn rms_norm<const D: usize>(module: &burn::nn::RmsNorm, input: Tensor<D>) -> Tensor<D> {
    crate::rms_norm(module, like(&module.gamma, input))
}

#[track_caller]
fn group_norm<const D: usize>(module: &burn::nn::GroupNorm, input: Tensor<D>) -> Tensor<D> {
    crate::group_norm(module, module.gamma.iter().fold(input, |input, gamma| like(gamma, input)))
}

#[track_caller]
fn instance_norm<const D: usize>(module: &burn::nn::InstanceNorm, input: Tensor<D>) -> Tensor<D> {
    let burn::nn::InstanceNorm { gamma, beta, num_channels, epsilon, affine } = module.clone();
    group_norm(
        &burn::nn::GroupNorm { gamma, beta, num_groups: num_channels, num_channels, epsilon, affine },
        input,
    )
}

impl NormalizationConfig {
    /// As Burn's.
    pub fn init(&self, device: &Device) -> Normalization {
        AnyConfig::from(self.clone()).init(device).into()
    }

    /// As Burn's.
    pub fn with_num_features(self, num_features: usize) -> Self {
        AnyConfig::from(self).with_num_features(num_features).into()
    }

    /// As Burn's.
    pub fn num_features(&self) -> usize {
        AnyConfig::from(self.clone()).num_features()
    }
}

one_of!(Normalization(Any): BatchNorm, LayerNorm, RmsNorm, GroupNorm, InstanceNorm; burn::nn::Identity);
