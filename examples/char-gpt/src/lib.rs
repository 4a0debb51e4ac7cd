//! A GPT whose output layer is its embedding. Nothing here knows of ranks.

use burn::module::Initializer;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::layers;

/// A GPT's sizes.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Sizes {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
    pub dropout: f64,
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
    pub fn new(Sizes { vocabulary, context, width, heads, layers, dropout }: Sizes, device: &Device) -> Self {
        let small = Initializer::Normal { mean: 0.0, std: 0.02 };
        let embedding = |rows| EmbeddingConfig::new(rows, width).with_initializer(small.clone()).init(device);
        let blocks = TransformerEncoderConfig::new(width, 4 * width, heads, layers)
            .with_norm_first(true)
            .with_dropout(dropout);
        Self {
            tokens: embedding(vocabulary),
            positions: embedding(context),
            blocks: blocks.init(device),
            norm: LayerNormConfig::new(width).init(device),
        }
    }

    /// The model for another alphabet. Each token gets the embedding row of the old token that `old_tokens`
    /// names, or else the mean row.
    pub fn with_tokens(mut self, old_tokens: &[Option<usize>]) -> Self {
        self.tokens.weight = self.tokens.weight.map(|table| {
            let mean = table.dims()[0];
            let device = table.device();
            let rows: Vec<_> = old_tokens.iter().map(|token| token.unwrap_or(mean) as i64).collect();
            let with_mean = Tensor::cat(vec![table.clone(), table.mean_dim(0)], 0);
            with_mean.select(0, Tensor::<1, Int>::from_data(&rows[..], &device)).detach().require_grad()
        });
        self
    }

    /// The logits of the token after each of `tokens`, in f32.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        self.features(tokens).matmul(self.output_weight().unsqueeze()).cast(DType::F32)
    }

    /// The mean cross-entropy over the targets that are not negative.
    pub fn loss(&self, tokens: Tensor<2, Int>, targets: Tensor<2, Int>) -> Tensor<1> {
        let features = self.features(tokens).flatten(0, 1);
        layers::linear_cross_entropy(features, self.output_weight(), None, targets.flatten(0, 1))
    }

    fn features(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let positions = Tensor::arange(0..tokens.dims()[1] as i64, &tokens.device()).unsqueeze();
        let x = layers::embedding(&self.tokens, tokens) + layers::embedding(&self.positions, positions);
        layers::layer_norm(&self.norm, layers::causal_transformer(&self.blocks, x))
    }

    /// Tying is one parameter used twice. A second field holding a clone of it would be refused.
    fn output_weight(&self) -> Tensor<2> {
        self.tokens.weight.val().transpose()
    }
}
