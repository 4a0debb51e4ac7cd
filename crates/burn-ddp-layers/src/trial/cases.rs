//! What each family computes in its trial: small, odd shapes that no vector or tile divides, and then real models'.

use burn::module::{LoraAdapter, Module, ModuleMapper, Param, ParamId};
use burn::nn::attention::MultiHeadAttentionConfig;
use burn::nn::conv::{Conv2dConfig, ConvTranspose2dConfig};
use burn::nn::{
    BatchNormConfig, DropoutConfig, EmbeddingConfig, GroupNormConfig, LayerNormConfig, Linear, LinearConfig,
    PaddingConfig2d, RmsNormConfig, RotaryEncodingConfig, SwiGluConfig,
};
use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_ddp_kernels::pack::{Pack, Piece, SquaredNorm};
use burn_ddp_kernels::update::{Rule, Scale, Span, SpanStep};

use super::Family;
use super::case::Case;
use crate as layers;
use crate::AttentionMask;
use crate::adapt::Adapt;
use crate::arguments::{require_equal_bits, score_scale};
use crate::attention::hidden_keys;
use crate::dropout::with_fixed_dropout;

/// A case's name, and what it computes.
type Named = (&'static str, fn(&mut Case));

pub(super) fn odd(family: Family) -> Vec<Named> {
    match family {
        Family::Convolution => vec![
            ("an odd convolution", |case| {
                convolution(case, [3, 5, 9, 7], kernel([5, 11], 3, 2).with_bias(true))
            }),
            ("a dilated convolution in groups", |case| {
                convolution(case, [2, 6, 9, 7], kernel([6, 4], 3, 1).with_dilation([2, 1]).with_groups(2));
            }),
            ("a transposed convolution", |case| {
                let config =
                    ConvTranspose2dConfig::new([5, 3], [4, 3]).with_stride([2; 2]).with_padding([1; 2]);
                let conv = config.init(&case.device).map(case);
                let x = case.image([3, 5, 4, 7]);
                case.finish(layers::conv_transpose2d(&conv, x));
            }),
        ],
        Family::Products => vec![
            ("an odd linear layer", |case| linear(case, [3, 7, 33], 19)),
            ("a residual", |case| residual(case, [3, 7, 33], 19)),
            ("LoRA", |case| lora(case, [3, 7, 33], 19, 2)),
            ("joined layers", |case| swiglu(case, [2, 5, 24], 32)),
        ],
        Family::Attention => vec![
            ("grouped keys and a cache", |case| causal(case, [2, 6, 37, 24], [2, 2, 46, 24], 1.0)),
            ("several blocks", |case| causal(case, [1, 1, 301, 5], [1, 1, 301, 5], 1.0)),
            ("large scores", |case| causal(case, [2, 2, 40, 16], [2, 2, 40, 16], 4.0)),
            ("self-attention", |case| self_attention(case, [2, 9, 15], 3)),
            ("documents and dropout", |case| {
                masked(case, [2, 2, 301, 5], &documents(AttentionMask::bidirectional()), 0.25)
            }),
        ],
        Family::FusedAttention => vec![
            ("grouped keys and a cache", |case| causal(case, [2, 6, 37, 24], [2, 2, 46, 24], 1.0)),
            ("large scores", |case| causal(case, [2, 2, 40, 16], [2, 2, 40, 16], 4.0)),
            ("documents in a window", |case| {
                masked(case, [2, 2, 301, 8], &documents(AttentionMask::bidirectional()), 0.0)
            }),
            ("a Llama's attention", |case| llama(case, [2, 40, 48], [4, 2], 16)),
            ("a window and a cache", |case| {
                let [query, key, value] =
                    [150, 170, 170].map(|positions| case.heads([1, 2, positions, 8], 1.0));
                case.finish(layers::attention(
                    query,
                    key,
                    value,
                    &AttentionMask::causal().with_window(20),
                    0.0,
                ));
            }),
            ("dropout", |case| fused_dropout(case, [4, 6, 64, 64], &AttentionMask::causal())),
            ("dropout in documents", |case| {
                let mask = AttentionMask::causal().with_documents(vec![vec![150, 42], vec![60, 120]]);
                fused_dropout(case, [2, 3, 192, 64], &mask);
            }),
            ("the deterministic backward pass", |case| {
                require_equal_bits(true);
                masked(case, [2, 2, 301, 8], &documents(AttentionMask::causal()), 0.0);
                require_equal_bits(false);
            }),
        ],
        Family::Losses => vec![
            ("an odd loss", |case| losses(case, [45, 13, 29], true, 1)),
            ("padded logits", |case| losses(case, [45, 13, 301], true, 2)),
            ("label smoothing", smoothed),
        ],
        Family::BatchNorm => vec![("an odd batch norm", |case| residual_batch_norm(case, [5, 7, 9, 3]))],
        Family::Norms => vec![
            ("odd norms", |case| norms(case, [3, 5, 77])),
            ("an odd group norm", |case| group_norm(case, [3, 6, 5, 7], 2)),
        ],
        Family::Activations => {
            vec![("odd activations", |case| activations(case, [2, 3, 7, 10])), ("dropout", dropout)]
        }
        Family::Step => vec![("odd parameters", |case| step(case, [1, 77, 1030]))],
    }
}

pub(super) fn typical(family: Family) -> Vec<Named> {
    match family {
        Family::Convolution => vec![
            ("a 3 × 3 convolution", |case| convolution(case, [16, 64, 32, 32], kernel([64, 64], 3, 1))),
            ("a strided convolution", |case| convolution(case, [16, 16, 32, 32], kernel([16, 32], 3, 2))),
            ("a 1 × 1 convolution", |case| convolution(case, [16, 64, 16, 16], kernel([64, 128], 1, 2))),
            ("a 7 × 7 stem", |case| convolution(case, [4, 3, 64, 64], kernel([3, 64], 7, 2))),
            ("a depthwise convolution", |case| {
                convolution(case, [4, 96, 14, 14], kernel([96, 96], 7, 1).with_groups(96))
            }),
        ],
        Family::Products => vec![
            ("a GPT's linear layer", |case| linear(case, [4, 256, 768], 1024)),
            ("a GPT's residual", |case| residual(case, [2, 256, 1024], 768)),
            ("a Llama's LoRA", |case| lora(case, [2, 256, 576], 192, 8)),
            ("a Llama's gate", |case| swiglu(case, [2, 256, 576], 512)),
        ],
        Family::Attention | Family::FusedAttention => vec![
            ("a GPT's attention", |case| self_attention(case, [4, 256, 256], 4)),
            ("1,024 keys", |case| causal(case, [1, 6, 1024, 64], [1, 2, 1024, 64], 1.0)),
            ("packed documents", |case| {
                let mask = AttentionMask::causal().with_documents(vec![vec![300, 2, 338], vec![500, 90]]);
                masked(case, [2, 3, 640, 128], &mask, 0.0);
            }),
            ("padding", |case| {
                masked(
                    case,
                    [2, 3, 256, 64],
                    &AttentionMask::bidirectional().with_padding(vec![0..200, 130..256]),
                    0.0,
                );
            }),
        ],
        // Its 700 rows make two chunks. Few of them count, so that a mean's gradients stay within f16's range.
        Family::Losses => vec![
            ("GPT-2's vocabulary", |case| losses(case, [700, 32, 50_257], false, 16)),
            ("a long batch", |case| losses(case, [5000, 64, 96], true, 1)),
        ],
        Family::BatchNorm => vec![
            ("a ResNet's block", |case| residual_batch_norm(case, [4, 32, 8, 8])),
            // Among so many values, rounding would put one on the other side of a ReLU.
            ("a ResNet's batch norm", |case| batch_norm(case, [32, 64, 32, 32])),
        ],
        Family::Norms => vec![
            ("a GPT's norms", |case| norms(case, [8, 256, 768])),
            ("a group norm", |case| group_norm(case, [8, 64, 16, 16], 8)),
        ],
        Family::Activations => vec![("a GPT's activations", |case| activations(case, [4, 12, 256, 64]))],
        Family::Step => vec![("a GPT's parameters", |case| step(case, [768, 768 * 1024, 96 * 768]))],
    }
}

fn kernel(channels: [usize; 2], size: usize, stride: usize) -> Conv2dConfig {
    let padding = PaddingConfig2d::Explicit(size / 2, size / 2, size / 2, size / 2);
    Conv2dConfig::new(channels, [size; 2]).with_stride([stride; 2]).with_padding(padding).with_bias(false)
}

fn convolution(case: &mut Case, shape: [usize; 4], config: Conv2dConfig) {
    let conv = config.init(&case.device).map(case);
    let x = case.image(shape);
    case.finish(layers::conv2d(&conv, x));
}

fn layer(case: &mut Case, inputs: usize, outputs: usize, has_bias: bool) -> Linear {
    LinearConfig::new(inputs, outputs).with_bias(has_bias).init(&case.device).map(case)
}

fn linear(case: &mut Case, shape: [usize; 3], outputs: usize) {
    let y = layers::linear(&layer(case, shape[2], outputs, true), case.leaf(shape, 1.0));
    case.finish(y);
}

fn residual(case: &mut Case, shape: [usize; 3], outputs: usize) {
    let [x, residual] = [shape, [shape[0], shape[1], outputs]].map(|shape| case.leaf(shape, 1.0));
    let y = crate::linear::linear_add(&layer(case, shape[2], outputs, true), x, residual);
    case.finish(y);
}

fn lora(case: &mut Case, shape: [usize; 3], outputs: usize, rank: usize) {
    let [a, b] = [[shape[2], rank], [rank, outputs]]
        .map(|shape| Param::initialized(ParamId::new(), case.leaf(shape, 0.125)));
    let adapted = layer(case, shape[2], outputs, false).apply_reparameterization(Adapt(LoraAdapter {
        a,
        b,
        scale: 0.5,
    }));
    let y = layers::linear(&adapted, case.leaf(shape, 1.0));
    case.finish(y);
}

fn swiglu(case: &mut Case, shape: [usize; 3], outputs: usize) {
    let module = SwiGluConfig::new(shape[2], outputs).with_bias(true).init(&case.device).map(case);
    let y = layers::swiglu(&module, case.leaf(shape, 0.5));
    case.finish(y);
}

/// Scores grow with the queries' `scale`.
fn causal(case: &mut Case, queries: [usize; 4], keys: [usize; 4], scale: f32) {
    let [query, key, value] =
        [(queries, scale), (keys, 1.0), (keys, 1.0)].map(|(shape, scale)| case.heads(shape, scale));
    case.finish(layers::causal_attention(query, key, value));
}

/// For two rows of 301 positions. The second ends in queries that see nothing.
fn documents(mask: AttentionMask) -> AttentionMask {
    mask.with_window(50).with_documents(vec![vec![140, 161], vec![7, 283]])
}

/// All heads share one key head.
fn masked(case: &mut Case, shape: [usize; 4], mask: &AttentionMask, dropout: f64) {
    let shared = [shape[0], 1, shape[2], shape[3]];
    let [query, key, value] = [shape, shared, shared].map(|shape| case.heads(shape, 1.0));
    case.finish(with_fixed_dropout(|| layers::attention(query, key, value, mask, dropout)));
}

fn self_attention(case: &mut Case, shape: [usize; 3], heads: usize) {
    let mut attention = MultiHeadAttentionConfig::new(shape[2], heads).with_dropout(0.0).init(&case.device);
    // The key's bias has no gradient but for rounding.
    [attention.query.bias, attention.key.bias, attention.value.bias] = [None, None, None];
    let y = layers::causal_self_attention(&attention.map(case), case.leaf(shape, 0.5));
    case.finish(y);
}

fn llama(case: &mut Case, shape: [usize; 3], [heads, key_heads]: [usize; 2], width: usize) {
    let projections = [heads, key_heads, key_heads].map(|heads| layer(case, shape[2], heads * width, false));
    let rotary = RotaryEncodingConfig::new(shape[0] * shape[1], width).init(&case.device);
    let x = case.leaf(shape, 0.5);
    case.finish(layers::rotary_attention(
        projections.each_ref(),
        None,
        &rotary,
        x,
        &AttentionMask::causal(),
        0.0,
    ));
}

/// cuDNN draws its own mask. Under equal scores, and values that each pick out a key, the output shows that mask.
fn fused_dropout(
    case: &mut Case,
    shape @ [batch, heads, positions, width]: [usize; 4],
    mask: &AttentionMask,
) {
    const DROPOUT: f64 = 0.25;
    let attend = |[query, key, value]: [Tensor<4>; 3]| {
        with_fixed_dropout(|| layers::attention(query, key, value, mask, DROPOUT))
    };
    let inputs = [(); 3].map(|()| case.heads(shape, 1.0));
    let options = (&case.device.clone(), case.dtype);
    let spans = mask.spans(batch, positions, positions);
    let all = [batch, heads, positions, positions];
    let (share, y) = match case.kept.clone() {
        None => {
            let stored = [batch, positions, heads, width];
            let kept_of_keys = |first: usize| {
                let picks = |at: usize| f32::from(first + at % width == at / width / heads % positions);
                let picks = Tensor::from_data(
                    TensorData::new((0..shape.iter().product()).map(picks).collect(), stored),
                    options,
                );
                let zeros = Tensor::zeros(stored, options).require_grad();
                let weights =
                    attend([zeros.clone(), zeros, picks].map(|tensor: Tensor<4>| tensor.swap_dims(1, 2)));
                Tensor::<4>::from_data(weights.into_data(), (&Device::flex(), DType::F32)).sign()
            };
            let kept = Tensor::cat((0..positions).step_by(width).map(kept_of_keys).collect(), 3);
            let seen: usize = spans.each().map(|keys| heads * keys.len()).sum();
            case.kept = Some(kept.to_data());
            (kept.sum().into_scalar::<f32>() / seen as f32, attend(inputs))
        }
        Some(kept) => {
            let [query, key, value] = inputs;
            let hidden = hidden_keys(&spans, &case.device).unsqueeze_dim::<4>(1).expand(all);
            let scores =
                (query.matmul(key.swap_dims(2, 3)) * score_scale(width)).mask_fill(hidden.clone(), -1e4);
            let weights = softmax(scores, 3).mask_fill(hidden, 0.0) * Tensor::from_data(kept, options);
            (1.0 - DROPOUT as f32, weights.matmul(value) / (1.0 - DROPOUT))
        }
    };
    case.compare("the share of kept weights", Tensor::<1>::from_data([share], &case.device));
    case.finish(y);
}

/// Under the gradient `rows`, a mean's gradients are those of a sum.
fn finish_loss(case: &mut Case, loss: Tensor<1>, rows: usize) {
    case.finish_with(loss, Tensor::from_data([rows as f32], &case.device));
}

/// One row in `every` has a target.
fn losses(case: &mut Case, [rows, width, words]: [usize; 3], has_bias: bool, every: usize) {
    let table = Param::initialized(ParamId::new(), case.leaf([words, width], 1.0));
    let mut embedding = EmbeddingConfig::new(words, width).init(&case.device);
    embedding.weight = table;
    let head = layer(case, width, words, has_bias);
    let [tokens, targets] = [1, every].map(|every| case.indices(rows, words, every));
    let x = layers::embedding(&embedding, tokens.unsqueeze()).squeeze_dim(0);
    let loss =
        layers::linear_cross_entropy(x, head.weight.val(), head.bias.as_ref().map(Param::val), targets);
    finish_loss(case, loss, rows / every);
}

fn smoothed(case: &mut Case) {
    let loss = layers::cross_entropy_smoothed(case.leaf([45, 13], 1.0), case.indices(45, 13, 2), 0.25);
    finish_loss(case, loss, 45);
}

fn normalize(case: &mut Case, channels: usize, apply: impl FnOnce(&burn::nn::BatchNorm) -> Tensor<4>) {
    let mut norm = BatchNormConfig::new(channels).init(&case.device);
    norm.gamma = case.map_float(norm.gamma);
    norm.beta = case.map_float(norm.beta);
    let y = apply(&norm);
    case.compare("the running mean", norm.running_mean.value_sync());
    case.compare("the running variance", norm.running_var.value_sync());
    case.compare("the pooled output", layers::global_average_pool(y.clone().without_autodiff()));
    case.finish(y);
}

fn batch_norm(case: &mut Case, shape: [usize; 4]) {
    let x = case.image(shape);
    normalize(case, shape[1], |norm| layers::batch_norm(norm, x));
}

fn residual_batch_norm(case: &mut Case, shape @ [batch, channels, height, width]: [usize; 4]) {
    let x = case.image(shape);
    let skipped =
        layers::identity_shortcut(case.image([batch, channels / 2, 2 * height - 1, 2 * width]), 2, channels);
    normalize(case, channels, |norm| layers::batch_norm_add_relu(norm, x, skipped));
}

fn norms(case: &mut Case, shape: [usize; 3]) {
    let layer = LayerNormConfig::new(shape[2]).init(&case.device).map(case);
    let rms = RmsNormConfig::new(shape[2]).init(&case.device).map(case);
    let x = case.leaf(shape, 1.0);
    case.finish(layers::rms_norm(&rms, layers::layer_norm(&layer, x)));
}

fn group_norm(case: &mut Case, shape: [usize; 4], groups: usize) {
    let norm = GroupNormConfig::new(groups, shape[1]).init(&case.device).map(case);
    let x = case.image(shape);
    case.finish(layers::group_norm(&norm, x));
}

fn dropout(case: &mut Case) {
    let x = case.leaf([7, 1201], 1.0);
    case.finish(with_fixed_dropout(|| layers::dropout(&DropoutConfig::new(0.25).init(), x)));
}

fn activations(case: &mut Case, shape: [usize; 4]) {
    let rotary = RotaryEncodingConfig::new(shape[2], shape[3]).init(&case.device);
    let [gate, factor] = [(); 2].map(|()| case.leaf(shape, 1.0));
    let x = layers::gelu_approximate(layers::silu_mul(gate, layers::gelu(factor)));
    case.finish(layers::rotary_halves(&rotary, layers::rotary(&rotary, x, 0), 0));
}

/// Packs gradients of these lengths twice into one bucket, and takes a step of each optimizer from it.
fn step(case: &mut Case, lens: [usize; 3]) {
    let device = case.device.clone().without_autodiff();
    let pieces = Vec::from_iter(
        lens.iter().enumerate().map(|(source, len)| Piece { from: Some((source, 0)), len: *len }),
    );
    let mut bucket = None;
    for keep in [0.0, 0.5] {
        let sources = lens.map(|len| case.values([len], 1.0).into()).into();
        let (packed, norm) =
            Pack { sources, pieces: pieces.clone(), keep, scale: 0.25 }.run(bucket, DType::F32, &device);
        case.compare("the squared norm", SquaredNorm::total_on(&device, [norm]));
        bucket = Some(packed);
    }
    let gradient = bucket.expect("it was packed");
    case.compare("the bucket", gradient.clone());
    let step = SpanStep { lr: 0.5, weight_decay: 0.125, time: 3 };
    let spans = [0, 1, 2].map(|index| Span { len: lens[index], step: (index > 0).then_some(step) });
    for rule in [
        Rule::Sgd { momentum: 0.9, nesterov: true },
        Rule::AdamW { beta_1: 0.9, beta_2: 0.99, epsilon: 1e-5 },
    ] {
        let positive = |_| case.values(gradient.dims(), 1.0).without_autodiff().cast(DType::F32) + 2.5;
        let tensors = (0..=rule.state_names().len()).map(positive).collect();
        for tensor in rule.apply(tensors, gradient.clone(), &Scale::Known(4.0), &spans) {
            case.compare("an updated tensor", tensor);
        }
    }
}
