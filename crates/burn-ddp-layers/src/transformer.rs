//! Burn's attention and encoder modules, put together from the fused layers.

use burn::nn::activation::Activation;
use burn::nn::attention::{MhaInput, MultiHeadAttention};
use burn::nn::transformer::{PositionWiseFeedForward, TransformerEncoder, TransformerEncoderLayer};
use burn::nn::{Dropout, LayerNorm, Linear};
use burn::tensor::{Shape, Tensor};

use crate::attention::hidden_keys;
use crate::dropout::{drops, probability};
use crate::linear::linear_add;
use crate::path::{self, Call, Path, Reason};
use crate::{AttentionMask, attention, dropout, gelu, gelu_approximate, layer_norm, linear};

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
    #[cfg(feature = "cube")]
    if let Some(context) = crate::projection::attend(module, &input, mask) {
        return Branch::Before(&module.output, context);
    }
    let project = |projection: &Linear| {
        let heads = Shape::new([batch, positions, module.n_heads, module.d_k]);
        linear(projection, input.clone()).reshape::<4, _>(heads).swap_dims(1, 2)
    };
    let [query, key, value] = [&module.query, &module.key, &module.value].map(project);
    let context = attention(query, key, value, mask, probability(&module.dropout));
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
