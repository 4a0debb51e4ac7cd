//! Burn's attention and encoder modules, and a Llama's attention, put together from the fused layers.

use burn::nn::activation::Activation;
use burn::nn::attention::{MhaInput, MultiHeadAttention};
use burn::nn::transformer::{PositionWiseFeedForward, TransformerEncoder, TransformerEncoderLayer};
use burn::nn::{Dropout, LayerNorm, Linear, RmsNorm, RotaryEncoding};
use burn::tensor::{Shape, Tensor};

use crate::attention::hidden_keys;
use crate::dropout::{drops, probability};
use crate::linear::linear_add;
use crate::path::{self, Call, Path, Reason};
use crate::shapes::require;
use crate::{
    AttentionMask, attention, dropout, gelu, gelu_approximate, layer_norm, linear, rms_norm, rotary_halves,
};

/// [`self_attention`] under Burn's autoregressive mask.
#[track_caller]
pub fn causal_self_attention(module: &MultiHeadAttention, input: Tensor<3>) -> Tensor<3> {
    self_attention(module, input, &AttentionMask::causal())
}

/// The context that `module` gives for `input`, `[batch, positions, width]`, under `mask`.
///
/// `quiet_softmax` takes Burn's operations.
#[track_caller]
pub fn self_attention(module: &MultiHeadAttention, input: Tensor<3>, mask: &AttentionMask) -> Tensor<3> {
    match attend(module, input, mask) {
        Branch::Done(output) => output,
        Branch::Before(last, input) => linear(last, input),
    }
}

/// The attention of a Llama, a Mistral or a Qwen, up to its output layer. It gives `[batch, positions, heads * width]`.
///
/// It projects `input`, `[batch, positions, inputs]`, to the query, the key and the value. On a GPU in half precision
/// that is one product.
/// The query's and the key's heads then go through their `norms`, if there are any, and [`rotary_halves`].
/// The rest is [`attention`].
///
/// `rotary` gives the heads' width, and has a row for each token of the batch, so that each can have any position:
///
/// ```
/// # use burn::{nn::{LinearConfig, RotaryEncodingConfig}, tensor::{Device, Int, Tensor}};
/// # use burn_ddp_layers::{AttentionMask, rotary_attention};
/// # let device = Device::flex();
/// let [query, key, value] = [32, 16, 16].map(|outputs| LinearConfig::new(24, outputs).init(&device));
/// let positions = Tensor::<2, Int>::from_data([[0, 1, 2], [0, 1, 0]], &device);
/// let mut rotary = RotaryEncodingConfig::new(64, 8).init(&device);
/// rotary.freq_complex = rotary.freq_complex.select(0, positions.flatten(0, 1));
///
/// let mask = AttentionMask::causal().with_documents(vec![vec![3], vec![2, 1]]);
/// let x = Tensor::ones([2, 3, 24], &device);
/// assert_eq!(rotary_attention([&query, &key, &value], None, &rotary, x, &mask, 0.0).dims(), [2, 3, 32]);
/// ```
#[track_caller]
pub fn rotary_attention(
    projections: [&Linear; 3],
    norms: Option<[&RmsNorm; 2]>,
    rotary: &RotaryEncoding,
    input: Tensor<3>,
    mask: &AttentionMask,
    dropout: f64,
) -> Tensor<3> {
    const LAYER: &str = "rotary_attention";
    let [batch, positions, _] = input.dims();
    let [tokens, width, _] = rotary.freq_complex.dims();
    let table = ("table", &[tokens, width][..]);
    let rule = "the table must have a row for each token of the batch";
    require(tokens == batch * positions, LAYER, [("input", &input.dims()), table], rule);
    for weight in projections.map(|projection| projection.weight.dims()) {
        let rule = "each projection must give whole heads of the table's width";
        require(width > 0 && weight[1].is_multiple_of(width), LAYER, [("weight", &weight), table], rule);
    }
    #[cfg(feature = "cube")]
    if norms.is_none()
        && let Some(context) =
            crate::projection::attend(projections, width, Some(rotary), &input, mask, dropout)
    {
        return context;
    }
    let [query, key, value] = [0, 1, 2].map(|index| {
        let heads = projections[index].weight.dims()[1] / width;
        let mut y =
            linear(projections[index], input.clone()).reshape::<4, _>(Shape::new([1, tokens, heads, width]));
        let is_value = index == 2;
        if !is_value {
            y = norms.iter().fold(y, |y, norms| rms_norm(norms[index], y));
            y = rotary_halves(rotary, y.swap_dims(1, 2), 0).swap_dims(1, 2);
        }
        y.reshape::<4, _>(Shape::new([batch, positions, heads, width])).swap_dims(1, 2)
    });
    attention(query, key, value, mask, dropout).swap_dims(1, 2).flatten(2, 3)
}

/// A residual branch whose last linear layer may not have run yet.
enum Branch<'a> {
    Done(Tensor<3>),
    /// Its last layer has yet to take this input.
    Before(&'a Linear, Tensor<3>),
}

impl Branch<'_> {
    /// `residual + dropout(branch)`.
    fn add_to(self, residual: Tensor<3>, module: &Dropout) -> Tensor<3> {
        match self {
            Self::Before(last, input) if !drops(probability(module), &input) => {
                linear_add(last, input, residual)
            }
            Self::Before(last, input) => residual + dropout(module, linear(last, input)),
            Self::Done(output) => residual + dropout(module, output),
        }
    }
}

#[track_caller]
fn attend<'a>(module: &'a MultiHeadAttention, input: Tensor<3>, mask: &AttentionMask) -> Branch<'a> {
    let [batch, positions, _] = input.dims();
    if module.quiet_softmax {
        path::note(Call::new(mask.layer(), Path::Burn(Reason::Module)));
        let hidden = hidden_keys(&mask.spans(batch, positions, positions), &input.device());
        return Branch::Done(module.forward(MhaInput::self_attn(input).mask_attn(hidden)).context);
    }
    let projections = [&module.query, &module.key, &module.value];
    let dropout = probability(&module.dropout);
    #[cfg(feature = "cube")]
    if let Some(context) = crate::projection::attend(projections, module.d_k, None, &input, mask, dropout) {
        return Branch::Before(&module.output, context);
    }
    let project = |projection: &Linear| {
        let heads = Shape::new([batch, positions, module.n_heads, module.d_k]);
        linear(projection, input.clone()).reshape::<4, _>(heads).swap_dims(1, 2)
    };
    let [query, key, value] = projections.map(project);
    let context = attention(query, key, value, mask, dropout);
    Branch::Before(
        &module.output,
        context.swap_dims(1, 2).reshape(Shape::new([batch, positions, module.d_model])),
    )
}

/// [`transformer`] under Burn's autoregressive mask.
#[track_caller]
pub fn causal_transformer(module: &TransformerEncoder, input: Tensor<3>) -> Tensor<3> {
    transformer(module, input, &AttentionMask::causal())
}

/// `module.forward(..)` of `input`, `[batch, positions, width]`, under `mask`.
#[track_caller]
pub fn transformer(module: &TransformerEncoder, input: Tensor<3>, mask: &AttentionMask) -> Tensor<3> {
    module.layers.iter().fold(input, |x, layer| block(layer, x, mask))
}

fn block<'a>(layer: &'a TransformerEncoderLayer, x: Tensor<3>, mask: &AttentionMask) -> Tensor<3> {
    let residual = |x: Tensor<3>, norm: &LayerNorm, branch: &dyn Fn(Tensor<3>) -> Branch<'a>| {
        if layer.norm_first {
            branch(layer_norm(norm, x.clone())).add_to(x, &layer.dropout)
        } else {
            layer_norm(norm, branch(x.clone()).add_to(x, &layer.dropout))
        }
    };
    // Burn numbers the two norms the other way round when they come first.
    let [first, second] =
        if layer.norm_first { [&layer.norm_2, &layer.norm_1] } else { [&layer.norm_1, &layer.norm_2] };
    let x = residual(x, first, &|x| attend(&layer.mha, x, mask));
    residual(x, second, &|x| feed_forward(&layer.pwff, x))
}

fn feed_forward(module: &PositionWiseFeedForward, x: Tensor<3>) -> Branch<'_> {
    let x = linear(&module.linear_inner, x);
    let x = match &module.activation {
        Activation::Gelu(curve) if curve.approximate => gelu_approximate(x),
        Activation::Gelu(_) => gelu(x),
        other => other.forward(x),
    };
    Branch::Before(&module.linear_outer, dropout(&module.dropout, x))
}
