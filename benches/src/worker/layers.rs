//! Single layers of pretrained models, at their usual sizes.

use anyhow::Result;
use burn::nn::conv::Conv2dConfig;
use burn::nn::transformer::TransformerEncoderConfig;
use burn::nn::{GroupNormConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::layers::{self, AttentionMask};

use crate::request::Layer;

/// The passes that are timed together.
pub const PASSES: usize = 3;

type Pass = Box<dyn FnMut() -> Result<()>>;

/// A forward and a backward pass, in which the input takes a gradient too. The output's gradient is ones.
pub fn pass(layer: Layer, device: &Device) -> Pass {
    match layer {
        Layer::Bidirectional => block(AttentionMask::bidirectional(), 0.0, device),
        Layer::CausalDropout => block(AttentionMask::causal(), 0.1, device),
        Layer::Depthwise3 => depthwise([16, 192, 28, 28], 3, device),
        Layer::Depthwise7 => depthwise([16, 192, 28, 28], 7, device),
        Layer::GroupNorm => {
            let norm = GroupNormConfig::new(32, 256).init(device);
            through([8, 256, 32, 32], device, move |x| layers::group_norm(&norm, x))
        }
        Layer::SmoothedLoss => {
            let targets = Tensor::<1, Int>::random([512], Distribution::Uniform(0.0, 8000.0), device);
            through([512, 8000], device, move |x| layers::cross_entropy_smoothed(x, targets.clone(), 0.1))
        }
    }
}

fn block(mask: AttentionMask, dropout: f64, device: &Device) -> Pass {
    let block = TransformerEncoderConfig::new(768, 3072, 12, 1)
        .with_norm_first(true)
        .with_dropout(dropout)
        .init(device);
    through([2, 512, 768], device, move |x| layers::transformer(&block, x, &mask))
}

fn depthwise(shape: [usize; 4], kernel: usize, device: &Device) -> Pass {
    let config = Conv2dConfig::new([shape[1]; 2], [kernel; 2]).with_groups(shape[1]);
    let conv = config.with_padding(PaddingConfig2d::Same).init(device);
    through(shape, device, move |x| layers::conv2d(&conv, x))
}

fn through<const D: usize, const E: usize>(
    shape: [usize; D],
    device: &Device,
    forward: impl Fn(Tensor<D>) -> Tensor<E> + 'static,
) -> Pass {
    let x = Tensor::<D>::random(shape, Distribution::Normal(0.0, 1.0), device).require_grad();
    Box::new(move || {
        forward(x.clone()).backward();
        Ok(())
    })
}
