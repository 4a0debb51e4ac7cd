//! Pooling.

pub use burn::nn::pool::*;
use burn::nn::{PaddingConfig1d, PaddingConfig2d};
use burn::tensor::Tensor;

wrap!(burn::nn::pool, MaxPool1d, new(kernel_size: usize)
    with(stride: usize, padding: PaddingConfig1d, dilation: usize, ceil_mode: bool) init());
wrap!(burn::nn::pool, MaxPool2d, new(kernel_size: [usize; 2])
    with(strides: [usize; 2], padding: PaddingConfig2d, dilation: [usize; 2], ceil_mode: bool) init());
wrap!(burn::nn::pool, AvgPool1d, new(kernel_size: usize)
    with(stride: usize, padding: PaddingConfig1d, count_include_pad: bool, ceil_mode: bool) init());
wrap!(burn::nn::pool, AvgPool2d, new(kernel_size: [usize; 2])
    with(strides: [usize; 2], padding: PaddingConfig2d, count_include_pad: bool, ceil_mode: bool) init());
wrap!(burn::nn::pool, AdaptiveAvgPool1d, new(output_size: usize) with() init());
wrap!(burn::nn::pool, AdaptiveAvgPool2d, new(output_size: [usize; 2]) with() init());

forward!(MaxPool1d<3>, crate::max_pool1d);
forward!(MaxPool2d<4>, crate::max_pool2d);
forward!(AvgPool1d<3>, crate::avg_pool1d);
forward!(AvgPool2d<4>, crate::avg_pool2d);
forward!(AdaptiveAvgPool1d<3>, crate::adaptive_avg_pool1d);
forward!(AdaptiveAvgPool2d<4>, crate::adaptive_avg_pool2d);
