//! A ResNet's 3×3 convolutions with nothing between them, to time them alone.

use std::time::Instant;

use burn::nn::PaddingConfig2d;
use burn::nn::conv::Conv2dConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::layers;

use crate::request::{Model, Work};

/// Floating-point operations a second, forward and backward.
pub fn flops(Work { model, batch }: Work, device: &Device) -> f64 {
    let (widths, depth): (&[usize], _) =
        if model == Model::Resnet18 { (&[64, 128, 256, 512], 4) } else { (&[16, 32, 64], 6) };
    let mut stack = Vec::new();
    let mut operations = 0;
    let mut inputs = 3;
    let mut side = 32;
    for outputs in [widths[0]].into_iter().chain(widths.iter().flat_map(|width| [*width].repeat(depth))) {
        let stride = if stack.is_empty() { 1 } else { outputs / inputs };
        side /= stride;
        // The images take no gradient.
        let passes = if stack.is_empty() { 2 } else { 3 };
        operations += passes * 2 * batch * side * side * 9 * inputs * outputs;
        let config = Conv2dConfig::new([inputs, outputs], [3, 3]).with_stride([stride; 2]).with_bias(false);
        stack.push(config.with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1)).init(device));
        inputs = outputs;
    }
    let images = Tensor::<4>::random([batch, 3, 32, 32], Distribution::Normal(0.0, 1.0), device);
    let pass = || stack.iter().fold(images.clone(), |x, conv| layers::conv2d(conv, x)).sum().backward();
    // The first pass initialises the weights.
    pass();
    let start = Instant::now();
    pass();
    operations as f64 / start.elapsed().as_secs_f64()
}
