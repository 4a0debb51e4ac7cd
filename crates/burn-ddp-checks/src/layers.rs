//! Linear and convolution layers in full f32.
//!
//! On a GPU, Burn's autotuner may give an f32 matrix product to tensor cores as TF32, whose 10-bit
//! mantissa cannot meet the tolerance, and no setting forbids it. So there they are products and sums.

use burn::nn::{Linear, conv::Conv2d};
use burn::prelude::*;

pub fn linear(layer: &Linear, x: Tensor<2>) -> Tensor<2> {
    if is_cpu(&x.device()) { layer.forward(x) } else { spelled_linear(layer, x) }
}

/// `layer` is 3 × 3, keeps the size, and has no bias.
pub fn conv(layer: &Conv2d, x: Tensor<4>) -> Tensor<4> {
    if is_cpu(&x.device()) { layer.forward(x) } else { spelled_conv(layer, x) }
}

fn is_cpu(device: &Device) -> bool {
    *device == Device::flex()
}

fn spelled_linear(layer: &Linear, x: Tensor<2>) -> Tensor<2> {
    let y = (x.unsqueeze_dim::<3>(2) * layer.weight.val().unsqueeze()).sum_dim(1).squeeze_dim(1);
    layer.bias.iter().fold(y, |y, bias| y + bias.val().unsqueeze())
}

fn spelled_conv(layer: &Conv2d, x: Tensor<4>) -> Tensor<4> {
    let [batch, _, height, width] = x.dims();
    let weight = layer.weight.val();
    let padded = x.pad((1, 1, 1, 1), 0.0);
    let shifted = |at: usize| padded.clone().narrow(2, at / 3, height).narrow(3, at % 3, width);
    let patches = Tensor::stack::<5>((0..9).map(shifted).collect(), 2);
    let outputs = weight.dims()[0];
    let products = patches.reshape([batch as i64, 1, -1, (height * width) as i64])
        * weight.reshape([1, outputs as i64, -1, 1]);
    products.sum_dim(2).reshape([batch, outputs, height, width])
}

#[cfg(test)]
mod tests {
    use burn::nn::{LinearConfig, PaddingConfig2d, conv::Conv2dConfig};
    use burn::tensor::Distribution;

    use super::*;

    #[test]
    fn the_spelled_out_layers_equal_burns() {
        let device = Device::flex();
        device.seed(1);
        let layer = LinearConfig::new(7, 11).init(&device);
        let x = Tensor::random([3, 7], Distribution::Default, &device);
        assert!(spelled_linear(&layer, x.clone()).all_close(layer.forward(x), None, Some(1e-6)));
        let layer = Conv2dConfig::new([2, 3], [3, 3]).with_padding(PaddingConfig2d::Same).with_bias(false);
        let layer = layer.init(&device);
        let x = Tensor::random([2, 2, 4, 5], Distribution::Default, &device);
        assert!(spelled_conv(&layer, x.clone()).all_close(layer.forward(x), None, Some(1e-6)));
    }
}
