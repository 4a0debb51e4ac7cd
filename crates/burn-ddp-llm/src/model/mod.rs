//! The model. Its fields have the names that `transformers` gives them, so its files need no renaming.

mod adapter;
mod config;
mod rope;

use std::path::Path;

use burn::module::{Initializer, Lora, Param, ParamGroup, ParamId};
use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig, RotaryEncoding,
    RotaryEncodingConfig, SwiGlu,
};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::layers::{self, AttentionMask};
use burn_ddp::{PackedBatch, SafetensorsConfig};

pub(crate) use self::adapter::Adapter;
pub use self::config::LlamaConfig;

/// A Llama, a Mistral or a Qwen, with its output layer.
#[derive(Module, Debug)]
pub struct Llama {
    model: Decoder,
    /// `None` if the embedding serves as the output layer too.
    lm_head: Option<Linear>,
    rotary: RotaryEncoding,
    #[module(skip)]
    padding_token: Option<i64>,
    recomputes: bool,
}

#[derive(Module, Debug)]
struct Decoder {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
}

#[derive(Module, Debug)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    window: Option<usize>,
    dropout: f64,
}

#[derive(Module, Debug)]
struct FeedForward {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

/// The positions of a batch's tokens within their records.
#[derive(Clone)]
struct Layout {
    /// It has a row for each token of the batch.
    rotary: RotaryEncoding,
    mask: AttentionMask,
}

impl Llama {
    /// The layers that can have LoRA adapters.
    pub const ADAPTED: [&str; 7] =
        ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

    /// A model for up to `context` tokens, whose weights are initialised when first used.
    pub fn new(config: &LlamaConfig, context: usize, device: &Device) -> Self {
        let width = config.hidden_size;
        let inner = config.intermediate_size;
        let head_width = config.head_width();
        let small = Initializer::Normal { mean: 0.0, std: 0.02 };
        let linear = |inputs, outputs, has_bias| {
            LinearConfig::new(inputs, outputs)
                .with_bias(has_bias)
                .with_initializer(small.clone())
                .init(device)
        };
        let biases = config.biases();
        let norm = |width| RmsNormConfig::new(width).with_epsilon(config.rms_norm_eps).init(device);
        let queries = config.num_attention_heads * head_width;
        let keys = config.key_value_heads() * head_width;
        let block = |layer| Block {
            input_layernorm: norm(width),
            self_attn: Attention {
                q_proj: linear(width, queries, biases.query_key_value),
                k_proj: linear(width, keys, biases.query_key_value),
                v_proj: linear(width, keys, biases.query_key_value),
                o_proj: linear(queries, width, biases.output),
                q_norm: config.norms_heads().then(|| norm(head_width)),
                k_norm: config.norms_heads().then(|| norm(head_width)),
                window: config.window(layer),
                dropout: config.attention_dropout,
            },
            post_attention_layernorm: norm(width),
            mlp: FeedForward {
                gate_proj: linear(width, inner, biases.feed_forward),
                up_proj: linear(width, inner, biases.feed_forward),
                down_proj: linear(inner, width, biases.feed_forward),
            },
        };
        let embed_tokens =
            EmbeddingConfig::new(config.vocab_size, width).with_initializer(small.clone()).init(device);
        let frequencies = |usual: Tensor<1>| Tensor::from_data(&config.rope.frequencies[..], &usual.device());
        let mut rotary =
            RotaryEncodingConfig::new(context, head_width).init_with_frequency_scaling(frequencies, device);
        rotary.freq_complex = rotary.freq_complex * config.rope.amplitude;
        Self {
            model: Decoder {
                embed_tokens,
                layers: (0..config.num_hidden_layers).map(block).collect(),
                norm: norm(width),
            },
            lm_head: (!config.tie_word_embeddings).then(|| linear(width, config.vocab_size, false)),
            rotary,
            padding_token: config.padding_token(),
            recomputes: false,
        }
    }

    /// How the model's weights are stored. Some files also have tensors that follow from the config.
    pub fn files(&self) -> SafetensorsConfig {
        let files = SafetensorsConfig::new().with_ignored(r"\.rotary_emb\.inv_freq$");
        if self.lm_head.is_some() { files } else { files.with_ignored(r"^lm_head\.weight$") }
    }

    /// Whether the files in `folder` have an output layer that is not their embedding. `transformers` then keeps it,
    /// even if the config says that the two are tied.
    pub(crate) fn has_own_head(config: &LlamaConfig, folder: &Path) -> bool {
        let mut untied = config.clone();
        untied.tie_word_embeddings = false;
        let model = Self::new(&untied, 1, &Device::flex());
        let model = model.files().load(folder, model);
        model.is_ok_and(|model| {
            let differs = model.output_weight().not_equal(model.model.embed_tokens.weight.val().transpose());
            differs.any().into_scalar()
        })
    }

    /// Freezes the model, and gives adapters to the layers whose paths contain one of `adapted`.
    /// They start as large as PEFT's.
    pub fn with_lora(self, rank: usize, alpha: f64, adapted: &[&str]) -> Self {
        let mut lora =
            Lora::new(rank, alpha).set_param_group(ParamGroup::from_any_predicates(adapted.to_vec()));
        lora.init_std = Some((3.0 * self.model.norm.gamma.lazy_shape()[0] as f64).sqrt().recip());
        burn_ddp::apply_lora(self, lora)
    }

    /// Whether each block keeps only its input, and runs again in backward.
    pub fn with_recompute(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// The mean cross-entropy over the batch's targets.
    pub fn loss(&self, batch: &PackedBatch) -> Tensor<1> {
        let predictors = batch.predictors(self.features_of(batch));
        layers::linear_cross_entropy(predictors, self.output_weight(), None, batch.targets.clone())
    }

    /// For each record of the batch, row after row, the sum of the log-probabilities of its trained tokens, in f32.
    ///
    /// Like [`loss`](Self::loss), it holds only a few tokens' logits at a time.
    pub fn log_probabilities(&self, batch: &PackedBatch) -> Tensor<1> {
        let predictors = batch.predictors(self.features_of(batch));
        -batch.sum_by_record(layers::linear_cross_entropies(
            predictors,
            self.output_weight(),
            batch.targets.clone(),
        ))
    }

    /// The logits of the token that follows each token, as `[rows, positions, vocabulary]`.
    pub fn logits(&self, batch: &PackedBatch) -> Tensor<3> {
        self.project(self.features_of(batch))
    }

    fn project(&self, features: Tensor<3>) -> Tensor<3> {
        let head = Linear { weight: Param::initialized(ParamId::new(), self.output_weight()), bias: None };
        layers::linear(&head, features)
    }

    fn features_of(&self, batch: &PackedBatch) -> Tensor<3> {
        self.features(batch.tokens.clone(), batch.positions.clone(), batch.mask.clone())
    }

    /// The likeliest token to follow `tokens`.
    pub fn next_token(&self, tokens: Tensor<1, Int>) -> u32 {
        let [len] = tokens.dims();
        let positions = Tensor::<1, Int>::arange(0..len as i64, &tokens.device());
        let features = self.features(tokens.unsqueeze(), positions.unsqueeze(), AttentionMask::causal());
        self.project(features.narrow(1, len - 1, 1)).cast(DType::F32).argmax(2).into_scalar()
    }

    fn features(&self, tokens: Tensor<2, Int>, positions: Tensor<2, Int>, mask: AttentionMask) -> Tensor<3> {
        let mut layout = Layout { rotary: self.rotary.clone(), mask };
        layout.rotary.freq_complex = layout.rotary.freq_complex.select(0, positions.flatten(0, 1));
        // A frozen embedding may have another dtype than the model computes in.
        let mut x =
            layers::embedding(&self.model.embed_tokens, tokens.clone()).cast(self.model.norm.gamma.dtype());
        if let Some(token) = self.padding_token
            && x.is_tracked()
        {
            let is_padding = tokens.equal_elem(token).unsqueeze_dim::<3>(2).expand(x.dims());
            x = x.clone().mask_where(is_padding, x.detach());
        }
        for block in &self.model.layers {
            let layout = layout.clone();
            x = if self.recomputes {
                burn_ddp::recompute(block, [x], move |block, [x]| block.forward(x, &layout))
            } else {
                block.forward(x, &layout)
            };
        }
        layers::rms_norm(&self.model.norm, x)
    }

    fn output_weight(&self) -> Tensor<2> {
        let param = self.lm_head.as_ref().map_or(&self.model.embed_tokens.weight, |head| &head.weight);
        // A frozen weight that is sharded is in the graph, and the loss would compute its gradient.
        let weight = if param.is_require_grad() { param.val() } else { param.val().detach() };
        if self.lm_head.is_some() { weight } else { weight.transpose() }
    }
}

impl Block {
    fn forward(&self, x: Tensor<3>, layout: &Layout) -> Tensor<3> {
        let x = x.clone() + self.self_attn.forward(layers::rms_norm(&self.input_layernorm, x), layout);
        x.clone() + self.mlp.forward(layers::rms_norm(&self.post_attention_layernorm, x))
    }
}

impl Attention {
    fn forward(&self, x: Tensor<3>, layout: &Layout) -> Tensor<3> {
        let projections = [&self.q_proj, &self.k_proj, &self.v_proj];
        let norms = self.q_norm.as_ref().zip(self.k_norm.as_ref()).map(Into::into);
        let mask = layout.mask.clone().with_window(self.window);
        let context = layers::rotary_attention(projections, norms, &layout.rotary, x, &mask, self.dropout);
        layers::linear(&self.o_proj, context)
    }
}

impl FeedForward {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let gate = SwiGlu { linear_inner: self.gate_proj.clone(), linear_outer: self.up_proj.clone() };
        layers::linear(&self.down_proj, layers::swiglu(&gate, x))
    }
}
