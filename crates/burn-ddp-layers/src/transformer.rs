//! Burn's attention, encoder and decoder modules, and a Llama's attention, put together from the fused layers.

use burn::nn::attention::MultiHeadAttention;
use burn::nn::transformer::{
    PositionWiseFeedForward, TransformerDecoderLayer, TransformerEncoder, TransformerEncoderLayer,
};
use burn::nn::{Dropout, LayerNorm, Linear, RmsNorm, RotaryEncoding};
use burn::tensor::{Shape, Tensor};

use crate::dropout::{drops, probability};
use crate::linear::linear_add;
use crate::mask_tensors::Hidden;
use crate::path::{self, Call, Path, Reason};
use crate::shapes::require;
use crate::{AttentionMask, activation, attention, dropout, layer_norm, linear, rms_norm, rotary_halves};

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
    attend(module, input, None, &Hidden::Spans(mask.clone())).finish()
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
pub(crate) enum Branch<'a> {
    Done(Tensor<3>),
    /// Its last layer has yet to take this input.
    Before(&'a Linear, Tensor<3>),
}

impl Branch<'_> {
    pub(crate) fn finish(self) -> Tensor<3> {
        match self {
            Self::Done(output) => output,
            Self::Before(last, input) => linear(last, input),
        }
    }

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

/// `sources` are what the keys and the values come from, if that is not `input`.
#[track_caller]
pub(crate) fn attend<'a>(
    module: &'a MultiHeadAttention,
    input: Tensor<3>,
    sources: Option<[Tensor<3>; 2]>,
    hidden: &Hidden,
) -> Branch<'a> {
    let [batch, positions, _] = input.dims();
    let projections = [&module.query, &module.key, &module.value];
    let dropout = probability(&module.dropout);
    let mask = hidden.spans_for(module);
    #[cfg(feature = "cube")]
    if let (Some(mask), None) = (mask, &sources)
        && let Some(context) = crate::projection::attend(projections, module.d_k, None, &input, mask, dropout)
    {
        return Branch::Before(&module.output, context);
    }
    let [keys, values] = sources.unwrap_or_else(|| [input.clone(), input.clone()]);
    let Some(mask) = mask else {
        path::note(Call::new(hidden.layer(), Path::Burn(Reason::Module)));
        path::count("linear", 4);
        return Branch::Done(module.forward(hidden.for_burn([input, keys, values])).context);
    };
    let [query, key, value] = [(0, input), (1, keys), (2, values)].map(|(index, x)| {
        let heads = Shape::new([x.dims()[0], x.dims()[1], module.n_heads, module.d_k]);
        linear(projections[index], x).reshape::<4, _>(heads).swap_dims(1, 2)
    });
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
    let hidden = Hidden::Spans(mask.clone());
    module.layers.iter().fold(input, |x, layer| encode(layer, x, &hidden))
}

pub(crate) fn encode(layer: &TransformerEncoderLayer, x: Tensor<3>, hidden: &Hidden) -> Tensor<3> {
    let residual = Residual { norm_first: layer.norm_first, dropout: &layer.dropout };
    // Burn numbers the two norms the other way round when they come first.
    let [first, second] =
        if layer.norm_first { [&layer.norm_2, &layer.norm_1] } else { [&layer.norm_1, &layer.norm_2] };
    let x = residual.around(x, first, |x| attend(&layer.mha, x, None, hidden));
    residual.around(x, second, |x| feed_forward(&layer.pwff, x))
}

/// `hidden` are the masks of the target and of the memory.
pub(crate) fn decode(
    layer: &TransformerDecoderLayer,
    x: Tensor<3>,
    memory: &Tensor<3>,
    hidden: &[Hidden; 2],
) -> Tensor<3> {
    let residual = Residual { norm_first: layer.norm_first, dropout: &layer.dropout };
    let mut norms = [&layer.norm_1, &layer.norm_2, &layer.norm_3];
    // When the norms come first, Burn starts with the last.
    norms.rotate_right(usize::from(layer.norm_first));
    let sources = Some([memory.clone(), memory.clone()]);
    let x = residual.around(x, norms[0], |x| attend(&layer.self_attn, x, None, &hidden[0]));
    let x = residual.around(x, norms[1], |x| attend(&layer.cross_attn, x, sources, &hidden[1]));
    residual.around(x, norms[2], |x| feed_forward(&layer.pwff, x))
}

/// How a layer adds its branches.
struct Residual<'a> {
    norm_first: bool,
    dropout: &'a Dropout,
}

impl<'a> Residual<'a> {
    fn around(
        &self,
        x: Tensor<3>,
        norm: &LayerNorm,
        branch: impl FnOnce(Tensor<3>) -> Branch<'a>,
    ) -> Tensor<3> {
        if self.norm_first {
            branch(layer_norm(norm, x.clone())).add_to(x, self.dropout)
        } else {
            layer_norm(norm, branch(x.clone()).add_to(x, self.dropout))
        }
    }
}

fn feed_forward(module: &PositionWiseFeedForward, x: Tensor<3>) -> Branch<'_> {
    Branch::Before(&module.linear_outer, inner_half(module, x))
}

/// All of `module` but its last layer.
pub(crate) fn inner_half<const D: usize>(module: &PositionWiseFeedForward, x: Tensor<D>) -> Tensor<D> {
    dropout(&module.dropout, activation::any(&module.activation, linear(&module.linear_inner, x)))
}
