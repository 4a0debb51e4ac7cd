//! Models as Burn's own examples would write them, with only the import changed. `torch_ordinary.py` has the same.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::relu;
use burn_ddp::layers;
use burn_ddp::nn::activation::{Relu6, SiLU};
use burn_ddp::nn::attention::generate_autoregressive_mask;
use burn_ddp::nn::conv::*;
use burn_ddp::nn::loss::CrossEntropyLossConfig;
use burn_ddp::nn::pool::*;
use burn_ddp::nn::transformer::*;
use burn_ddp::nn::*;

use crate::request::Ordinary;

pub const CLASSES: usize = 10;
const WORDS: usize = 1000;

/// One step of a network on images.
#[derive(Module, Debug)]
pub enum Stage {
    Conv(Conv2d),
    Up(ConvTranspose2d),
    Norm(BatchNorm),
    /// A batch norm and its ReLU, joined by hand.
    NormRelu(BatchNorm),
    GroupNorm(GroupNorm),
    Relu(Relu),
    Relu6(Relu6),
    Silu(SiLU),
    Tanh(Tanh),
    MaxPool(MaxPool2d),
    AvgPool(AvgPool2d),
    Mean(AdaptiveAvgPool2d),
    /// Adds its input, through a ResNet's shortcut if the shape has changed.
    Residual(Vec<Stage>),
    /// Joins its input to its output, as a U-Net does.
    Skip(Vec<Stage>),
}

fn through(stages: &[Stage], x: Tensor<4>) -> Tensor<4> {
    stages.iter().fold(x, |x, stage| match stage {
        Stage::Conv(layer) => layer.forward(x),
        Stage::Up(layer) => layer.forward(x),
        Stage::Norm(layer) => layer.forward(x),
        Stage::NormRelu(layer) => layers::batch_norm_relu(layer, x),
        Stage::GroupNorm(layer) => layer.forward(x),
        Stage::Relu(layer) => layer.forward(x),
        Stage::Relu6(layer) => layer.forward(x),
        Stage::Silu(layer) => layer.forward(x),
        Stage::Tanh(layer) => layer.forward(x),
        Stage::MaxPool(layer) => layer.forward(x),
        Stage::AvgPool(layer) => layer.forward(x),
        Stage::Mean(layer) => layer.forward(x),
        Stage::Residual(inner) => {
            let y = through(inner, x.clone());
            if y.dims() == x.dims() { y + x } else { layers::identity_shortcut(x, 2, y.dims()[1]) + y }
        }
        Stage::Skip(inner) => Tensor::cat(vec![x.clone(), through(inner, x)], 1),
    })
}

struct Builder<'a>(&'a Device);

impl Builder<'_> {
    fn conv(&self, channels: [usize; 2], [kernel, stride, groups]: [usize; 3]) -> Stage {
        let side = kernel / 2;
        let config = Conv2dConfig::new(channels, [kernel; 2]).with_stride([stride; 2]).with_groups(groups);
        let config = config.with_padding(PaddingConfig2d::Explicit(side, side, side, side));
        Stage::Conv(config.with_bias(false).init(self.0))
    }

    /// A convolution and its batch norm.
    fn unit(&self, channels: [usize; 2], sizes: [usize; 3]) -> Vec<Stage> {
        vec![self.conv(channels, sizes), self.norm(channels[1])]
    }

    fn norm(&self, channels: usize) -> Stage {
        Stage::Norm(BatchNormConfig::new(channels).init(self.0))
    }

    fn up(&self, channels: [usize; 2], kernel: usize) -> Stage {
        let config = ConvTranspose2dConfig::new(channels, [kernel; 2]).with_stride([2; 2]);
        Stage::Up(config.with_padding([kernel / 2 - 1; 2]).init(self.0))
    }

    fn vgg(&self, is_joined: bool) -> Vec<Stage> {
        let mut stages = Vec::new();
        for [inputs, outputs] in [[3, 64], [64, 128], [128, 256]] {
            for inputs in [inputs, outputs] {
                stages.push(self.conv([inputs, outputs], [3, 1, 1]));
                let norm = BatchNormConfig::new(outputs).init(self.0);
                stages.extend(if is_joined {
                    vec![Stage::NormRelu(norm)]
                } else {
                    vec![Stage::Norm(norm), Stage::Relu(Relu)]
                });
            }
            stages.push(Stage::MaxPool(MaxPool2dConfig::new([2; 2]).init()));
        }
        stages
    }

    fn resnet20(&self) -> Vec<Stage> {
        let mut stages = [self.unit([3, 16], [3, 1, 1]), vec![Stage::Relu(Relu)]].concat();
        for pair in [16, 16, 16, 16, 32, 32, 32, 64, 64, 64].windows(2) {
            let first = self.unit([pair[0], pair[1]], [3, pair[1] / pair[0], 1]);
            let block = [first, vec![Stage::Relu(Relu)], self.unit([pair[1]; 2], [3, 1, 1])];
            stages.extend([Stage::Residual(block.concat()), Stage::Relu(Relu)]);
        }
        [stages, vec![Stage::Mean(AdaptiveAvgPool2dConfig::new([1; 2]).init())]].concat()
    }

    /// MobileNetV2's inverted residuals.
    fn mobilenet(&self) -> Vec<Stage> {
        let relu = || vec![Stage::Relu6(Relu6)];
        let mut stages = [self.unit([3, 24], [3, 2, 1]), relu()].concat();
        for pair in [24, 24, 40, 40, 72, 72, 120, 120].windows(2) {
            let (wide, is_residual) = (6 * pair[0], pair[0] == pair[1]);
            let depthwise = self.unit([wide; 2], [3, if is_residual { 1 } else { 2 }, wide]);
            let [expand, project] = [[pair[0], wide], [wide, pair[1]]].map(|ends| self.unit(ends, [1; 3]));
            let block = [expand, relu(), depthwise, relu(), project].concat();
            stages.extend(if is_residual { vec![Stage::Residual(block)] } else { block });
        }
        [stages, vec![Stage::Mean(AdaptiveAvgPool2dConfig::new([1; 2]).init())]].concat()
    }

    fn resnext(&self) -> Vec<Stage> {
        let relu = || vec![Stage::Relu(Relu)];
        let mut stages = Vec::new();
        for [inputs, width] in [[3, 96], [96, 192]] {
            stages.extend([self.unit([inputs, width], [3, 1, 1]), relu()].concat());
            stages.push(Stage::AvgPool(AvgPool2dConfig::new([2; 2]).init()));
            for _ in 0..2 {
                let [first, grouped, last] =
                    [[1; 3], [3, 1, 8], [1; 3]].map(|sizes| self.unit([width; 2], sizes));
                stages.extend([
                    Stage::Residual([first, relu(), grouped, relu(), last].concat()),
                    Stage::Relu(Relu),
                ]);
            }
        }
        [stages, vec![Stage::Mean(AdaptiveAvgPool2dConfig::new([1; 2]).init())]].concat()
    }

    /// From `inputs` channels to `width`, around `depth` halvings.
    fn unet(&self, inputs: usize, width: usize, depth: usize) -> Vec<Stage> {
        let unit = |inputs| {
            let norm = Stage::GroupNorm(GroupNormConfig::new(8, width).init(self.0));
            vec![self.conv([inputs, width], [3, 1, 1]), norm, Stage::Silu(SiLU)]
        };
        if depth == 0 {
            return [unit(inputs), unit(width)].concat();
        }
        let down = vec![Stage::MaxPool(MaxPool2dConfig::new([2; 2]).init())];
        let inner = [down, self.unet(width, 2 * width, depth - 1), vec![self.up([2 * width, width], 2)]];
        [unit(inputs), vec![Stage::Skip(inner.concat())], unit(2 * width)].concat()
    }

    fn dcgan(&self) -> Vec<Stage> {
        let unit =
            |channels: [usize; 2]| vec![self.up(channels, 4), self.norm(channels[1]), Stage::Relu(Relu)];
        [unit([256, 128]), unit([128, 64]), vec![self.up([64, 3], 4), Stage::Tanh(Tanh)]].concat()
    }
}

/// Each model has only some of these parts.
#[derive(Module, Debug, Default)]
pub struct OrdinaryNet {
    stages: Vec<Stage>,
    convs: Vec<Conv1d>,
    embedding: Option<Embedding>,
    lstm: Option<Lstm>,
    gru: Option<Gru>,
    encoder: Option<TransformerEncoder>,
    decoder: Option<TransformerDecoder>,
    head: Option<Linear>,
}

impl Ordinary {
    /// A sample's floats as an image, and its number of labels or tokens.
    pub fn sample(self) -> ([usize; 3], usize) {
        match self {
            Self::Vgg | Self::JoinedVgg | Self::ImportedResnet20 | Self::Resnext => ([3, 32, 32], 1),
            Self::Mobilenet | Self::Vit => ([3, 96, 96], 1),
            Self::Unet => ([3, 48, 48], 1),
            Self::Dcgan => ([256, 4, 4], 1),
            Self::Conv1d => ([64, 1, 512], 1),
            Self::Lstm => ([1, 100, 256], 1),
            Self::Encoder => ([1; 3], 128),
            Self::Seq2seq | Self::Gru => ([1; 3], 44),
        }
    }
}

impl OrdinaryNet {
    pub fn new(model: Ordinary, device: &Device) -> Self {
        let build = Builder(device);
        let head = |inputs, outputs| Some(LinearConfig::new(inputs, outputs).init(device));
        let embedding = |width| Some(EmbeddingConfig::new(WORDS, width).init(device));
        let images = |stages, features| Self { stages, head: head(features, CLASSES), ..Self::default() };
        match model {
            Ordinary::Vgg | Ordinary::JoinedVgg => images(build.vgg(model == Ordinary::JoinedVgg), 256 * 16),
            Ordinary::ImportedResnet20 => images(build.resnet20(), 64),
            Ordinary::Mobilenet => images(build.mobilenet(), 120),
            Ordinary::Resnext => images(build.resnext(), 192),
            Ordinary::Dcgan => Self { stages: build.dcgan(), ..Self::default() },
            Ordinary::Unet => {
                let last = vec![build.conv([24, 3], [1; 3])];
                Self { stages: [build.unet(3, 24, 2), last].concat(), ..Self::default() }
            }
            Ordinary::Conv1d => {
                let config = Conv1dConfig::new(64, 64, 5).with_padding(PaddingConfig1d::Same);
                Self { convs: (0..4).map(|_| config.init(device)).collect(), ..images(Vec::new(), 64) }
            }
            Ordinary::Lstm => {
                Self { lstm: Some(LstmConfig::new(256, 256, true).init(device)), ..images(Vec::new(), 256) }
            }
            Ordinary::Gru => Self {
                embedding: embedding(112),
                gru: Some(GruConfig::new(112, 200, true).init(device)),
                head: head(200, WORDS),
                ..Self::default()
            },
            Ordinary::Encoder => Self {
                embedding: embedding(256),
                encoder: Some(TransformerEncoderConfig::new(256, 1024, 8, 4).init(device)),
                ..images(Vec::new(), 256)
            },
            Ordinary::Vit => {
                let patches = Conv2dConfig::new([3, 192], [12; 2]).with_stride([12; 2]).init(device);
                let encoder =
                    TransformerEncoderConfig::new(192, 768, 3, 4).with_norm_first(true).with_dropout(0.0);
                Self { encoder: Some(encoder.init(device)), ..images(vec![Stage::Conv(patches)], 192) }
            }
            Ordinary::Seq2seq => Self {
                embedding: embedding(160),
                encoder: Some(TransformerEncoderConfig::new(160, 640, 4, 2).init(device)),
                decoder: Some(TransformerDecoderConfig::new(160, 640, 4, 2).init(device)),
                head: head(160, WORDS),
                ..Self::default()
            },
        }
    }

    /// `labels` are also the tokens of the models that take some.
    pub fn loss(&self, images: Tensor<4>, labels: Tensor<2, Int>) -> Tensor<1> {
        let device = labels.device();
        let loss = CrossEntropyLossConfig::new().init(&device);
        let images = through(&self.stages, images);
        let Some(head) = &self.head else { return images.cast(DType::F32).square().mean() };
        let [batch, tokens] = labels.dims();
        // Each sample has three more tokens of padding than the one before, up to a quarter of its length.
        let padding = || {
            let is_padding = |at: usize| at % tokens >= tokens - 3 * (at / tokens) % (tokens / 4);
            Tensor::<2, Bool>::from_data(
                TensorData::new((0..batch * tokens).map(is_padding).collect(), [batch, tokens]),
                &device,
            )
        };
        let words = self.embedding.as_ref().map(|embedding| embedding.forward(labels.clone()));
        let for_each_token =
            |x| loss.forward(head.forward::<3>(x).flatten(0, 1), labels.clone().flatten(0, 1));
        let features = match (&self.encoder, words) {
            (Some(encoder), Some(words)) => {
                let memory = encoder.forward(TransformerEncoderInput::new(words.clone()).mask_pad(padding()));
                if let Some(decoder) = &self.decoder {
                    let input = TransformerDecoderInput::new(words, memory).memory_mask_pad(padding());
                    let input = input.target_mask_attn(generate_autoregressive_mask(batch, tokens, &device));
                    return for_each_token(decoder.forward(input));
                }
                memory.narrow(1, 0, 1).squeeze_dim(1)
            }
            (Some(encoder), None) => {
                let patches = images.flatten::<3>(2, 3).swap_dims(1, 2);
                encoder.forward(TransformerEncoderInput::new(patches)).mean_dim(1).squeeze_dim(1)
            }
            (None, Some(words)) => {
                return for_each_token(self.gru.iter().fold(words, |x, gru| gru.forward(x, None)));
            }
            (None, None) => match &self.lstm {
                Some(lstm) => lstm.forward(images.squeeze_dim(1), None).1.hidden,
                None if self.convs.is_empty() => images.flatten(1, 3),
                None => {
                    let x = self.convs.iter().fold(images.squeeze_dim(2), |x, conv| relu(conv.forward(x)));
                    x.mean_dim(2).squeeze_dim(2)
                }
            },
        };
        loss.forward(head.forward(features), labels.narrow(1, 0, 1).squeeze_dim(1))
    }
}
