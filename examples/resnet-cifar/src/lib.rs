//! The CIFAR ResNets of He et al. (2015), and ResNet-18 with a 3×3 stem. Nothing here knows of ranks.

pub mod airbench;

use burn::module::Initializer;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn_ddp::layers;

/// The ResNet to build.
#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
#[allow(missing_docs)]
pub enum Architecture {
    Resnet8,
    Resnet20,
    Resnet56,
    Resnet18,
}

/// A residual network for small images.
#[derive(Module, Debug)]
pub struct ResNet {
    stem: ConvNorm,
    blocks: Vec<Block>,
    head: Linear,
}

impl ResNet {
    /// A network for images of `channels` channels and any even size.
    pub fn new(architecture: Architecture, channels: usize, classes: usize, device: &Device) -> Self {
        let (widths, depth): (&[usize], _) = match architecture {
            Architecture::Resnet8 => (&[16, 32, 64], 1),
            Architecture::Resnet20 => (&[16, 32, 64], 3),
            Architecture::Resnet56 => (&[16, 32, 64], 9),
            Architecture::Resnet18 => (&[64, 128, 256, 512], 2),
        };
        let mut blocks = Vec::new();
        let mut from = widths[0];
        for to in widths.iter().flat_map(|width| std::iter::repeat_n(*width, depth)) {
            let stride = to / from;
            let projects = architecture == Architecture::Resnet18 && to != from;
            blocks.push(Block {
                first: ConvNorm::new([from, to], 3, stride, device),
                second: ConvNorm::new([to, to], 3, 1, device),
                projection: projects.then(|| ConvNorm::new([from, to], 1, stride, device)),
            });
            from = to;
        }
        let stem = ConvNorm::new([channels, widths[0]], 3, 1, device);
        Self { stem, blocks, head: LinearConfig::new(from, classes).init(device) }
    }

    /// The logits of a batch of images.
    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let x = self.blocks.iter().fold(self.stem.forward_relu(images), |x, block| block.forward(x));
        layers::linear(&self.head, layers::global_average_pool(x))
    }
}

#[derive(Module, Debug)]
struct Block {
    first: ConvNorm,
    second: ConvNorm,
    projection: Option<ConvNorm>,
}

impl Block {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let y = layers::conv2d(&self.second.conv, self.first.forward_relu(x.clone()));
        let shortcut = match &self.projection {
            Some(projection) => projection.forward(x),
            None => {
                let from = x.dims()[1];
                let to = y.dims()[1];
                layers::identity_shortcut(x, to / from, to)
            }
        };
        layers::batch_norm_add_relu(&self.second.norm, y, shortcut)
    }
}

#[derive(Module, Debug)]
struct ConvNorm {
    conv: Conv2d,
    norm: BatchNorm,
}

impl ConvNorm {
    fn new(channels: [usize; 2], kernel: usize, stride: usize, device: &Device) -> Self {
        let pad = kernel / 2;
        let conv = Conv2dConfig::new(channels, [kernel; 2])
            .with_stride([stride; 2])
            .with_padding(PaddingConfig2d::Explicit(pad, pad, pad, pad))
            .with_bias(false)
            .with_initializer(Initializer::KaimingNormal { gain: 2f64.sqrt(), fan_out_only: false });
        Self { conv: conv.init(device), norm: BatchNormConfig::new(channels[1]).init(device) }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        layers::batch_norm(&self.norm, layers::conv2d(&self.conv, x))
    }

    fn forward_relu(&self, x: Tensor<4>) -> Tensor<4> {
        layers::batch_norm_relu(&self.norm, layers::conv2d(&self.conv, x))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_networks_have_their_published_sizes() {
        let device = Device::flex().autodiff();
        for (architecture, size) in [
            (Architecture::Resnet20, 269_722),
            (Architecture::Resnet56, 853_018),
            (Architecture::Resnet18, 11_173_962),
        ] {
            let net = ResNet::new(architecture, 3, 10, &device);
            let estimate = burn_ddp::DdpConfig::new().estimate_memory(&net, 1, 0).unwrap();
            assert_eq!(estimate.gradients, 4 * size);
            assert_eq!(net.forward(Tensor::ones([2, 3, 8, 8], &device)).dims(), [2, 10]);
        }
    }
}
