//! The model. Its fields have the names that `transformers` gives them, so its files need no renaming.

use std::path::Path;

use burn::module::{Initializer, Lora, ParamGroup};
use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig, RotaryEncoding,
    RotaryEncodingConfig,
};
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{SafetensorsConfig, layers};

use crate::LlamaConfig;

/// A Llama with its output layer.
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
    head_width: usize,
}

#[derive(Module, Debug)]
struct FeedForward {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Llama {
    /// The layers that get LoRA adapters.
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
        let norm = || RmsNormConfig::new(width).with_epsilon(config.rms_norm_eps).init(device);
        let queries = config.num_attention_heads * head_width;
        let keys = config.key_value_heads() * head_width;
        let block = |_| Block {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: linear(width, queries, config.attention_bias),
                k_proj: linear(width, keys, config.attention_bias),
                v_proj: linear(width, keys, config.attention_bias),
                o_proj: linear(queries, width, config.attention_bias),
                head_width,
            },
            post_attention_layernorm: norm(),
            mlp: FeedForward {
                gate_proj: linear(width, inner, config.mlp_bias),
                up_proj: linear(width, inner, config.mlp_bias),
                down_proj: linear(inner, width, config.mlp_bias),
            },
        };
        let embed_tokens =
            EmbeddingConfig::new(config.vocab_size, width).with_initializer(small.clone()).init(device);
        let frequencies = config.frequencies().expect("a config is checked when it is read");
        let frequencies = |usual: Tensor<1>| Tensor::from_data(&frequencies[..], &usual.device());
        Self {
            model: Decoder {
                embed_tokens,
                layers: (0..config.num_hidden_layers).map(block).collect(),
                norm: norm(),
            },
            lm_head: (!config.tie_word_embeddings).then(|| linear(width, config.vocab_size, false)),
            rotary: RotaryEncodingConfig::new(context, head_width)
                .init_with_frequency_scaling(frequencies, device),
            padding_token: config.padding_token(),
            recomputes: false,
        }
    }

    /// How its weights are stored. Some files also have tensors that follow from the config.
    pub fn files(&self) -> SafetensorsConfig {
        let files = SafetensorsConfig::new().with_ignored(r"\.rotary_emb\.inv_freq$");
        if self.lm_head.is_some() { files } else { files.with_ignored(r"^lm_head\.weight$") }
    }

    /// Whether the files in `folder` have an output layer that is not their embedding. `transformers` then keeps it,
    /// even if the config says that the two are tied.
    pub fn has_own_head(config: &LlamaConfig, folder: &Path) -> bool {
        let mut untied = config.clone();
        untied.tie_word_embeddings = false;
        let model = Self::new(&untied, 1, &Device::flex());
        let model = model.files().load(folder, model);
        model.is_ok_and(|model| {
            let differs = model.output_weight().not_equal(model.model.embed_tokens.weight.val().transpose());
            differs.any().into_scalar()
        })
    }

    /// Freezes the model, and gives the blocks' matrices adapters, which start as large as PEFT's.
    pub fn with_lora(self, rank: usize, alpha: f64) -> Self {
        let mut lora =
            Lora::new(rank, alpha).set_param_group(ParamGroup::from_any_predicates(Self::ADAPTED.to_vec()));
        lora.init_std = Some((3.0 * self.model.norm.gamma.lazy_shape()[0] as f64).sqrt().recip());
        burn_ddp::apply_lora(self, lora)
    }

    /// Whether each block keeps only its input, and runs again in backward.
    pub fn with_recompute(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// The mean cross-entropy over the targets that are not negative.
    pub fn loss(&self, tokens: Tensor<2, Int>, targets: Tensor<2, Int>) -> Tensor<1> {
        let features = self.features(tokens).flatten(0, 1);
        layers::linear_cross_entropy(features, self.output_weight(), None, targets.flatten(0, 1))
    }

    /// The likeliest token to follow `tokens`.
    pub fn next_token(&self, tokens: Tensor<1, Int>) -> u32 {
        let last = tokens.dims()[0] - 1;
        let features = self.features(tokens.unsqueeze()).flatten::<2>(0, 1).narrow(0, last, 1);
        features.matmul(self.output_weight()).cast(DType::F32).argmax(1).into_scalar()
    }

    fn features(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let mut x = layers::embedding(&self.model.embed_tokens, tokens.clone());
        if let Some(token) = self.padding_token.filter(|_| x.is_tracked()) {
            let is_padding = tokens.equal_elem(token).unsqueeze_dim::<3>(2).expand(x.dims());
            x = x.clone().mask_where(is_padding, x.detach());
        }
        for block in &self.model.layers {
            let rotary = self.rotary.clone();
            x = match self.recomputes {
                true => burn_ddp::recompute(block, [x], move |block, [x]| block.forward(x, &rotary)),
                false => block.forward(x, &rotary),
            };
        }
        layers::rms_norm(&self.model.norm, x)
    }

    fn output_weight(&self) -> Tensor<2> {
        match &self.lm_head {
            Some(head) if head.weight.is_require_grad() => head.weight.val(),
            // A frozen weight that is sharded is in the graph, and the loss would compute its gradient.
            Some(head) => head.weight.val().detach(),
            None => self.model.embed_tokens.weight.val().transpose(),
        }
    }
}

impl Block {
    fn forward(&self, x: Tensor<3>, rotary: &RotaryEncoding) -> Tensor<3> {
        let x = x.clone() + self.self_attn.forward(layers::rms_norm(&self.input_layernorm, x), rotary);
        x.clone() + self.mlp.forward(layers::rms_norm(&self.post_attention_layernorm, x))
    }
}

impl Attention {
    fn forward(&self, x: Tensor<3>, rotary: &RotaryEncoding) -> Tensor<3> {
        let [batch, positions, _] = x.dims();
        let heads = |projection: &Linear| {
            let shape = [batch, positions, projection.weight.dims()[1] / self.head_width, self.head_width];
            layers::linear(projection, x.clone()).reshape(shape).swap_dims(1, 2)
        };
        let [query, key] =
            [&self.q_proj, &self.k_proj].map(|own| layers::rotary_halves(rotary, heads(own), 0));
        let context = layers::causal_attention(query, key, heads(&self.v_proj));
        layers::linear(&self.o_proj, context.swap_dims(1, 2).flatten(2, 3))
    }
}

impl FeedForward {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let gated =
            layers::silu_mul(layers::linear(&self.gate_proj, x.clone()), layers::linear(&self.up_proj, x));
        layers::linear(&self.down_proj, gated)
    }
}
