//! The benchmark's models, and a batch for each that stays on the device.

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::tensor::{DType, Distribution};
use burn_ddp::layers;
use char_gpt::{Gpt, Sizes};
use resnet_cifar::{Architecture, ResNet};

use crate::request::{Model, Work};

const GPT: Sizes = Sizes { vocabulary: 96, context: 256, width: 768, heads: 12, layers: 12 };

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)]
pub enum Net {
    ResNet(ResNet),
    Mlp(Vec<Linear>),
    Gpt(Gpt),
    Tensors(Vec<Param<Tensor<1>>>),
}

pub fn parameter_count(work: Work) -> usize {
    Net::new(work, &Device::flex()).num_params()
}

pub struct Input {
    values: Tensor<2>,
    labels: Tensor<2, Int>,
}

impl Input {
    pub fn new(Work { model, batch }: Work, device: &Device, dtype: DType) -> Self {
        let (values, labels, classes) = match model {
            Model::Resnet20 | Model::Resnet56 | Model::Resnet18 => (3 * 32 * 32, 1, 10),
            Model::Gpt => (1, GPT.context, GPT.vocabulary),
            Model::ShortGpt => (1, 8, GPT.vocabulary),
            Model::Mlp | Model::Tensors(_) => (1024, 1, 1),
        };
        Self {
            values: Tensor::<2>::random([batch, values], Distribution::Normal(0.0, 1.0), device).cast(dtype),
            labels: Tensor::random([batch, labels], Distribution::Uniform(0.0, classes as f64), device),
        }
    }
}

impl Net {
    pub fn new(work: Work, device: &Device) -> Self {
        match work.model {
            Model::Resnet20 => Self::ResNet(ResNet::new(Architecture::Resnet20, 3, 10, device)),
            Model::Resnet56 => Self::ResNet(ResNet::new(Architecture::Resnet56, 3, 10, device)),
            Model::Resnet18 => Self::ResNet(ResNet::new(Architecture::Resnet18, 3, 10, device)),
            Model::Mlp => Self::Mlp((0..8).map(|_| LinearConfig::new(1024, 1024).init(device)).collect()),
            Model::Gpt | Model::ShortGpt => Self::Gpt(Gpt::new(GPT, device)),
            Model::Tensors(count) => {
                Self::Tensors((0..count).map(|_| Param::from_tensor(Tensor::ones([16], device))).collect())
            }
        }
    }

    pub fn loss(&self, input: &Input) -> Tensor<1> {
        let (values, labels) = (input.values.clone(), input.labels.clone());
        match self {
            Self::ResNet(net) => {
                layers::cross_entropy(net.forward(values.reshape([-1, 3, 32, 32])), labels.flatten(0, 1))
            }
            Self::Mlp(stack) => stack
                .iter()
                .fold(values, |x, layer| relu(layers::linear(layer, x)))
                .cast(DType::F32)
                .square()
                .mean(),
            Self::Gpt(gpt) => gpt.loss(labels.clone(), labels),
            Self::Tensors(params) => Tensor::cat(params.iter().map(Param::val).collect(), 0).mean(),
        }
    }
}
