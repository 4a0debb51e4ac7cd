//! The benchmark's models, and a batch for each that stays on the device.

use burn::data::dataloader::batcher::Batcher;
use burn::module::{ModuleVisitor, Param};
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::tensor::{DType, Distribution};
use burn_ddp::{PackBatcher, PackedBatch, TokenRecord, layers};
use burn_ddp_llm::{Llama, LlamaConfig};
use char_gpt::{Gpt, Sizes};
use resnet_cifar::{Architecture, ResNet};

use super::ordinary::{CLASSES, OrdinaryNet};
use crate::request::{Model, Trainer, Work};

const GPT: Sizes = Sizes { vocabulary: 96, context: 256, width: 768, heads: 12, layers: 12, dropout: 0.0 };

const DISTIL_GPT2: Sizes = Sizes { vocabulary: 50_257, context: 1024, layers: 6, ..GPT };

/// The tokens of each prompt and answer in a pack. `torch_chats.py` has the same.
const CHATS: [[usize; 2]; 3] = [[70, 40], [56, 30], [42, 18]];
const CHAT_CONTEXT: usize = 256;
const LORA_RANK: usize = 8;

fn llama() -> LlamaConfig {
    let json = serde_json::json!({
        "model_type": "llama", "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "rms_norm_eps": 1e-5,
        "rope_theta": 100_000, "tie_word_embeddings": true,
    });
    LlamaConfig::new(json.as_object().expect("it is an object")).expect("it is a plain Llama")
}

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)]
pub enum Net {
    ResNet(ResNet),
    Mlp(Vec<Linear>),
    Gpt(Gpt),
    Llama(Llama),
    Tensors(Vec<Param<Tensor<1>>>),
    Matrices(Vec<Param<Tensor<2>>>),
    Chain(Vec<Linear>),
    Ordinary(Imported),
}

#[derive(Module, Debug)]
pub struct Imported {
    net: OrdinaryNet,
    image: [usize; 3],
}

pub fn parameter_count(work: Work) -> usize {
    Net::new(work, &Device::flex()).num_params()
}

/// Of each parameter, in f32.
pub fn tensor_bytes(work: Work) -> Vec<usize> {
    struct Bytes(Vec<usize>);
    impl ModuleVisitor for Bytes {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(4 * param.lazy_shape().num_elements());
        }
    }
    let mut bytes = Bytes(Vec::new());
    Net::new(work, &Device::flex()).visit(&mut bytes);
    bytes.0
}

pub struct Input {
    pub values: Tensor<2>,
    pub labels: Tensor<2, Int>,
    /// A Llama takes this instead.
    pub packed: Option<PackedBatch>,
}

impl Input {
    pub fn new(Work { model, batch }: Work, device: &Device, dtype: DType) -> Self {
        let (values, labels, classes) = match model {
            Model::Resnet20 | Model::Resnet56 | Model::Resnet18 => (3 * 32 * 32, 1, 10),
            Model::Gpt => (1, GPT.context, GPT.vocabulary),
            Model::ShortGpt => (1, 8, GPT.vocabulary),
            Model::DistilGpt2 => (1, 8, DISTIL_GPT2.vocabulary),
            Model::Llama(_) | Model::Chats => (1, 1, 1),
            Model::Mlp | Model::Tensors(_) | Model::Matrices(_) => (1024, 1, 1),
            Model::Chain(_) => (4, 1, 1),
            Model::Ordinary(model) => (model.sample().0.iter().product(), model.sample().1, CLASSES),
        };
        let pack = match model {
            Model::Llama(tokens) => Some(vec![TokenRecord::text(scattered(tokens))]),
            Model::Chats => Some(CHATS.map(chat).into()),
            _ => None,
        };
        Self {
            packed: pack.map(|pack| PackBatcher.batch(vec![pack; batch], device)),
            values: Tensor::<2>::random([batch, values], Distribution::Normal(0.0, 1.0), device).cast(dtype),
            labels: Tensor::random([batch, labels], Distribution::Uniform(0.0, classes as f64), device),
        }
    }
}

/// Tokens from all over a Llama's vocabulary.
fn scattered(count: usize) -> Vec<u32> {
    let vocabulary = llama().vocab_size;
    // Ranks with the same batches are an error.
    let first = std::process::id() as usize;
    (0..count).map(|at| ((first + at * 7919) % vocabulary) as u32).collect()
}

fn chat([prompt, answer]: [usize; 2]) -> TokenRecord {
    TokenRecord {
        tokens: scattered(prompt + answer),
        is_trained: (0..prompt + answer).map(|at| at >= prompt).collect(),
    }
}

fn mean_of<const D: usize>(params: &[Param<Tensor<D>>]) -> Tensor<1> {
    Tensor::cat(params.iter().map(Param::val).collect(), 0).mean()
}

impl Net {
    pub fn new(work: Work, device: &Device) -> Self {
        match work.model {
            Model::Resnet20 => Self::ResNet(ResNet::new(Architecture::Resnet20, 3, 10, device)),
            Model::Resnet56 => Self::ResNet(ResNet::new(Architecture::Resnet56, 3, 10, device)),
            Model::Resnet18 => Self::ResNet(ResNet::new(Architecture::Resnet18, 3, 10, device)),
            Model::Mlp => Self::Mlp((0..8).map(|_| LinearConfig::new(1024, 1024).init(device)).collect()),
            Model::Gpt | Model::ShortGpt => Self::Gpt(Gpt::new(GPT, device)),
            Model::DistilGpt2 => Self::Gpt(Gpt::new(DISTIL_GPT2, device)),
            Model::Llama(tokens) => Self::Llama(Llama::new(&llama(), tokens, device)),
            Model::Chats => {
                let llama = Llama::new(&llama(), CHAT_CONTEXT, device);
                Self::Llama(llama.with_lora(LORA_RANK, 2.0 * LORA_RANK as f64, &Llama::ADAPTED))
            }
            Model::Ordinary(model) => {
                Self::Ordinary(Imported { net: OrdinaryNet::new(model, device), image: model.sample().0 })
            }
            Model::Chain(count) => {
                Self::Chain((0..count).map(|_| LinearConfig::new(4, 4).init(device)).collect())
            }
            Model::Matrices(count) => {
                Self::Matrices((0..count).map(|_| Param::from_tensor(Tensor::ones([4, 4], device))).collect())
            }
            Model::Tensors(count) => {
                Self::Tensors((0..count).map(|_| Param::from_tensor(Tensor::ones([16], device))).collect())
            }
        }
    }

    pub fn for_trainer(self, trainer: Trainer) -> Self {
        match self {
            Self::Llama(llama) => Self::Llama(llama.with_recompute(trainer == Trainer::Recomputed)),
            other => other,
        }
    }

    pub fn loss(&self, input: &Input) -> Tensor<1> {
        let values = input.values.clone();
        let labels = input.labels.clone();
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
            Self::Llama(llama) => llama.loss(input.packed.as_ref().expect("a Llama's input is packed")),
            Self::Chain(chain) => {
                chain.iter().fold(values, |x, layer| x.clone() + layer.forward(x) * 1e-3).square().mean()
            }
            Self::Ordinary(Imported { net, image: [channels, height, width] }) => {
                net.loss(values.reshape([labels.dims()[0], *channels, *height, *width]), labels)
            }
            Self::Matrices(params) => mean_of(params) * values.mean(),
            Self::Tensors(params) => mean_of(params) * values.mean(),
        }
    }
}
