//! Convolutions.

pub use burn::nn::conv::*;
use burn::nn::{Initializer, PaddingConfig1d, PaddingConfig2d, PaddingConfig3d};
use burn::tensor::Tensor;

use super::wrap::like;

wrap!(burn::nn::conv, Conv1d, new(channels_in: usize, channels_out: usize, kernel_size: usize)
    with(stride: usize, dilation: usize, groups: usize, padding: PaddingConfig1d, bias: bool, initializer: Initializer)
    init(device));
wrap!(burn::nn::conv, Conv2d, new(channels: [usize; 2], kernel_size: [usize; 2])
    with(stride: [usize; 2], dilation: [usize; 2], groups: usize, padding: PaddingConfig2d, bias: bool,
        initializer: Initializer)
    init(device));
wrap!(burn::nn::conv, ConvTranspose1d, new(channels: [usize; 2], kernel_size: usize)
    with(stride: usize, dilation: usize, groups: usize, padding: usize, padding_out: usize, bias: bool,
        initializer: Initializer)
    init(device));
wrap!(burn::nn::conv, ConvTranspose2d, new(channels: [usize; 2], kernel_size: [usize; 2])
    with(stride: [usize; 2], dilation: [usize; 2], groups: usize, padding: [usize; 2], padding_out: [usize; 2],
        bias: bool, initializer: Initializer)
    init(device));
wrap!(burn::nn::conv, Conv3d, new(channels: [usize; 2], kernel_size: [usize; 3])
    with(stride: [usize; 3], dilation: [usize; 3], groups: usize, padding: PaddingConfig3d, bias: bool,
        initializer: Initializer)
    init(device));
wrap!(burn::nn::conv, ConvTranspose3d, new(channels: [usize; 2], kernel_size: [usize; 3])
    with(stride: [usize; 3], dilation: [usize; 3], groups: usize, padding: [usize; 3], padding_out: [usize; 3],
        bias: bool, initializer: Initializer)
    init(device));

forward!(Conv1d<3>, |module, input| crate::conv1d(module, like(&module.weight, input)));
forward!(Conv2d<4>, |module, input| crate::conv2d(module, like(&module.weight, input)));
forward!(ConvTranspose1d<3>, |module, input| crate::conv_transpose1d(module, like(&module.weight, input)));
forward!(ConvTranspose2d<4>, |module, input| crate::conv_transpose2d(module, like(&module.weight, input)));
// These two have no kernel, and only cast their input.
forward!(Conv3d<5>, |module, input| module.forward(like(&module.weight, input)));
forward!(ConvTranspose3d<5>, |module, input| module.forward(like(&module.weight, input)));
