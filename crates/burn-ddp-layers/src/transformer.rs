//! Burn's attention and encoder modules as decoders, put together from the fused layers.

use burn::nn::activation::Activation;
use burn::nn::attention::{MhaInput, MultiHeadAttention, generate_autoregressive_mask};
use burn::nn::transformer::{PositionWiseFeedForward, TransformerEncoder, TransformerEncoderLayer};
use burn::nn::{LayerNorm, Linear};
use burn::tensor::{Shape, Tensor};

use crate::path::{self, Path, Reason};
use crate::{causal_attention, gelu, gelu_approximate, layer_norm, linear};

/// The context that `module` gives for `input`, `[batch, positions, width]`, under Burn's autoregressive mask.
///
/// Dropout on the attention weights, and `quiet_softmax`, take Burn's operations.
#[track_caller]
pub fn causal_self_attention(module: &MultiHeadAttention, input: Tensor<3>) -> Tensor<3> {
    let ([batch, positions, _], device, dropout) = (input.dims(), input.device(), &module.dropout);
    if module.quiet_softmax || dropout.prob > 0.0 && dropout.training.is_enabled() && device.is_autodiff() {
        path::note("causal_attention", Path::Burn(Reason::Module));
        let mask = generate_autoregressive_mask(batch, positions, &device);
        return module.forward(MhaInput::self_attn(input).mask_attn(mask)).context;
    }
    let project = |projection: &Linear| {
        let heads = Shape::new([batch, positions, module.n_heads, module.d_k]);
        linear(projection, input.clone()).reshape::<4, _>(heads).swap_dims(1, 2)
    };
    let context = causal_attention(project(&module.query), project(&module.key), project(&module.value));
    linear(&module.output, context.swap_dims(1, 2).reshape(Shape::new([batch, positions, module.d_model])))
}

/// `module.forward(..)` of `input`, `[batch, positions, width]`, under Burn's autoregressive mask.
#[track_caller]
pub fn causal_transformer(module: &TransformerEncoder, input: Tensor<3>) -> Tensor<3> {
    module.layers.iter().fold(input, |x, layer| block(layer, x))
}

fn block(layer: &TransformerEncoderLayer, x: Tensor<3>) -> Tensor<3> {
    let residual = |x: Tensor<3>, norm: &LayerNorm, branch: &dyn Fn(Tensor<3>) -> Tensor<3>| {
        if layer.norm_first {
            x.clone() + layer.dropout.forward(branch(layer_norm(norm, x)))
        } else {
            layer_norm(norm, x.clone() + layer.dropout.forward(branch(x)))
        }
    };
    // Burn numbers the two norms the other way round when they come first.
    let [first, second] =
        if layer.norm_first { [&layer.norm_2, &layer.norm_1] } else { [&layer.norm_1, &layer.norm_2] };
    let x = residual(x, first, &|x| causal_self_attention(&layer.mha, x));
    residual(x, second, &|x| feed_forward(&layer.pwff, x))
}

fn feed_forward(module: &PositionWiseFeedForward, x: Tensor<3>) -> Tensor<3> {
    let x = linear(&module.linear_inner, x);
    let x = match &module.activation {
        Activation::Gelu(curve) if curve.approximate => gelu_approximate(x),
        Activation::Gelu(_) => gelu(x),
        other => other.forward(x),
    };
    linear(&module.linear_outer, module.dropout.forward(x))
}
