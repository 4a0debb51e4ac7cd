//! Burn's attention and encoder modules as decoders, put together from the fused layers.

use burn::nn::activation::Activation;
use burn::nn::attention::{MhaInput, MultiHeadAttention, generate_autoregressive_mask};
use burn::nn::transformer::{PositionWiseFeedForward, TransformerEncoder, TransformerEncoderLayer};
use burn::nn::{Dropout, LayerNorm, Linear};
use burn::tensor::{Shape, Tensor};

use crate::linear::linear_add;
use crate::path::{self, Call, Path, Reason};
use crate::{causal_attention, gelu, gelu_approximate, layer_norm, linear};

/// The context that `module` gives for `input`, `[batch, positions, width]`, under Burn's autoregressive mask.
///
/// Dropout on the attention weights, and `quiet_softmax`, take Burn's operations.
#[track_caller]
pub fn causal_self_attention(module: &MultiHeadAttention, input: Tensor<3>) -> Tensor<3> {
    match attend(module, input) {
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
    fn add_to(self, residual: Tensor<3>, dropout: &Dropout) -> Tensor<3> {
        match self {
            Self::Before(last, input) if !drops(dropout, &input) => linear_add(last, input, residual),
            Self::Before(last, input) => residual + dropout.forward(linear(last, input)),
            Self::Done(output) => residual + dropout.forward(output),
        }
    }
}

fn drops(dropout: &Dropout, input: &Tensor<3>) -> bool {
    dropout.prob > 0.0 && dropout.training.is_enabled() && input.device().is_autodiff()
}

#[track_caller]
fn attend(module: &MultiHeadAttention, input: Tensor<3>) -> Branch<'_> {
    let [batch, positions, _] = input.dims();
    if module.quiet_softmax || drops(&module.dropout, &input) {
        path::note(Call::new("causal_attention", Path::Burn(Reason::Module)));
        let mask = generate_autoregressive_mask(batch, positions, &input.device());
        return Branch::Done(module.forward(MhaInput::self_attn(input).mask_attn(mask)).context);
    }
    #[cfg(feature = "cube")]
    if let Some(context) = crate::projection::attend(module, &input) {
        return Branch::Before(&module.output, context);
    }
    let project = |projection: &Linear| {
        let heads = Shape::new([batch, positions, module.n_heads, module.d_k]);
        linear(projection, input.clone()).reshape::<4, _>(heads).swap_dims(1, 2)
    };
    let context = causal_attention(project(&module.query), project(&module.key), project(&module.value));
    Branch::Before(
        &module.output,
        context.swap_dims(1, 2).reshape(Shape::new([batch, positions, module.d_model])),
    )
}

/// `module.forward(..)` of `input`, `[batch, positions, width]`, under Burn's autoregressive mask.
#[track_caller]
pub fn causal_transformer(module: &TransformerEncoder, input: Tensor<3>) -> Tensor<3> {
    module.layers.iter().fold(input, |x, layer| block(layer, x))
}

fn block<'a>(layer: &'a TransformerEncoderLayer, x: Tensor<3>) -> Tensor<3> {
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
    let x = residual(x, first, &|x| attend(&layer.mha, x));
    residual(x, second, &|x| feed_forward(&layer.pwff, x))
}

fn feed_forward(module: &PositionWiseFeedForward, x: Tensor<3>) -> Branch<'_> {
    let x = linear(&module.linear_inner, x);
    let x = match &module.activation {
        Activation::Gelu(curve) if curve.approximate => gelu_approximate(x),
        Activation::Gelu(_) => gelu(x),
        other => other.forward(x),
    };
    Branch::Before(&module.linear_outer, module.dropout.forward(x))
}
