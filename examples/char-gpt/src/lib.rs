//! A GPT whose output layer is its embedding. Nothing here knows of ranks.

use burn::module::Initializer;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::log_softmax;

/// A GPT's sizes.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Sizes {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
}

/// A decoder-only transformer.
#[derive(Module, Debug)]
pub struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: TransformerEncoder,
    norm: LayerNorm,
}

impl Gpt {
    /// A model whose weights are initialised when first used.
    pub fn new(Sizes { vocabulary, context, width, heads, layers }: Sizes, device: &Device) -> Self {
        let small = Initializer::Normal { mean: 0.0, std: 0.02 };
        let embedding = |rows| EmbeddingConfig::new(rows, width).with_initializer(small.clone()).init(device);
        let blocks = TransformerEncoderConfig::new(width, 4 * width, heads, layers)
            .with_norm_first(true)
            .with_dropout(0.0);
        Self {
            tokens: embedding(vocabulary),
            positions: embedding(context),
            blocks: blocks.init(device),
            norm: LayerNormConfig::new(width).init(device),
        }
    }

    /// The logits of the token after each of `tokens`, in f32.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let ([batch, length], device) = (tokens.dims(), tokens.device());
        let x = self.tokens.forward(tokens)
            + self.positions.forward(Tensor::arange(0..length as i64, &device).unsqueeze());
        let input =
            TransformerEncoderInput::new(x).mask_attn(generate_autoregressive_mask(batch, length, &device));
        // Tying is one parameter used twice. A second field holding a clone of it would be refused.
        let output = self.tokens.weight.val().transpose().unsqueeze();
        self.norm.forward(self.blocks.forward(input)).matmul(output).cast(DType::F32)
    }

    /// The mean cross-entropy over the targets that are not negative.
    pub fn loss(&self, tokens: Tensor<2, Int>, targets: Tensor<2, Int>) -> Tensor<1> {
        let counts = targets.clone().greater_equal_elem(0).float();
        let picked = log_softmax(self.forward(tokens), 2).gather(2, targets.clamp_min(0).unsqueeze_dim(2));
        -(picked.squeeze_dim::<2>(2) * counts.clone()).sum() / counts.sum()
    }
}
