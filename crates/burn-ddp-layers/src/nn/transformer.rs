//! The transformer's encoder and decoder.

use burn::nn::Initializer;
use burn::nn::transformer as burns;
pub use burn::nn::transformer::*;
use burn::tensor::{Bool, Device, Tensor};

use super::activation::ActivationConfig;
use super::wrap::{for_linear, like};
use crate::mask_tensors::MaskTensors;
use crate::transformer::{decode, encode, inner_half};

wrap!(burn::nn::transformer, TransformerEncoder, new(d_model: usize, d_ff: usize, n_heads: usize, n_layers: usize)
    with(dropout: f64, norm_first: bool, quiet_softmax: bool, initializer: Initializer, activation: ActivationConfig,
        layer_norm_eps: f64)
    init(device));
wrap!(burn::nn::transformer, TransformerDecoder, new(d_model: usize, d_ff: usize, n_heads: usize, n_layers: usize)
    with(dropout: f64, norm_first: bool, quiet_softmax: bool, initializer: Initializer, activation: ActivationConfig,
        layer_norm_eps: f64)
    init(device));
wrap!(burn::nn::transformer, PositionWiseFeedForward, new(d_model: usize, d_ff: usize)
    with(dropout: f64, initializer: Initializer, activation: ActivationConfig) init(device));
wrap!(burn::nn::transformer, TransformerEncoderLayer);
wrap!(burn::nn::transformer, TransformerDecoderLayer);

forward!(PositionWiseFeedForward<const D>, |module, input| {
    crate::linear(&module.linear_outer, inner_half(module, for_linear(&module.linear_inner, input)))
});

/// As [Burn's](burns::TransformerEncoderInput), whose fields are private.
#[derive(Debug)]
pub struct TransformerEncoderInput {
    tensor: Tensor<3>,
    masks: MaskTensors,
}

impl TransformerEncoderInput {
    /// `[batch, positions, d_model]`.
    pub fn new(tensor: Tensor<3>) -> Self {
        Self { tensor, masks: MaskTensors::default() }
    }

    mask_setters!(masks: mask_pad, mask_attn);

    fn cast_for(self, layers: &[burns::TransformerEncoderLayer]) -> Self {
        let tensor = layers.iter().take(1).fold(self.tensor, |x, first| like(&first.norm_1.gamma, x));
        Self { tensor, ..self }
    }

    #[track_caller]
    fn through(self, layers: &[burns::TransformerEncoderLayer]) -> Tensor<3> {
        let Self { tensor, masks } = self.cast_for(layers);
        let hidden = masks.read(&tensor, &tensor);
        layers.iter().fold(tensor, |x, layer| encode(layer, x, &hidden))
    }
}

impl From<TransformerEncoderInput> for burns::TransformerEncoderInput {
    fn from(TransformerEncoderInput { tensor, masks }: TransformerEncoderInput) -> Self {
        let input = masks.pad.into_iter().fold(Self::new(tensor), Self::mask_pad);
        masks.attn.into_iter().fold(input, Self::mask_attn)
    }
}

impl TransformerEncoder {
    /// As Burn's.
    #[track_caller]
    pub fn forward(&self, input: TransformerEncoderInput) -> Tensor<3> {
        input.through(&self.layers)
    }

    /// As Burn's, and on Burn's operations.
    pub fn forward_autoregressive_inference(
        &self,
        input: TransformerEncoderInput,
        cache: &mut TransformerEncoderAutoregressiveCache,
    ) -> Tensor<3> {
        self.0.forward_autoregressive_inference(input.cast_for(&self.layers).into(), cache)
    }
}

impl TransformerEncoderLayer {
    /// As Burn's.
    pub fn new(config: &TransformerEncoderConfig, device: &Device) -> Self {
        burns::TransformerEncoderLayer::new(&config.clone().into(), device).into()
    }

    /// As Burn's.
    #[track_caller]
    pub fn forward(
        &self,
        input: Tensor<3>,
        mask_pad: Option<Tensor<2, Bool>>,
        mask_attn: Option<Tensor<3, Bool>>,
    ) -> Tensor<3> {
        let masks = MaskTensors { pad: mask_pad, attn: mask_attn };
        TransformerEncoderInput { tensor: input, masks }.through(std::slice::from_ref(self))
    }
}

/// As [Burn's](burns::TransformerDecoderInput), whose fields are private.
#[derive(Debug)]
pub struct TransformerDecoderInput {
    target: Tensor<3>,
    memory: Tensor<3>,
    of_target: MaskTensors,
    of_memory: MaskTensors,
}

impl TransformerDecoderInput {
    /// Both are `[batch, positions, d_model]`.
    pub fn new(target: Tensor<3>, memory: Tensor<3>) -> Self {
        Self { target, memory, of_target: MaskTensors::default(), of_memory: MaskTensors::default() }
    }

    mask_setters!(of_target: target_mask_pad, target_mask_attn);
    mask_setters!(of_memory: memory_mask_pad, memory_mask_attn);

    fn cast_for(self, layers: &[burns::TransformerDecoderLayer]) -> Self {
        let cast = |x| layers.iter().take(1).fold(x, |x, first| like(&first.norm_1.gamma, x));
        Self { target: cast(self.target), memory: cast(self.memory), ..self }
    }

    #[track_caller]
    fn through(self, layers: &[burns::TransformerDecoderLayer]) -> Self {
        let input = self.cast_for(layers);
        let Self { target, memory, of_target, of_memory } = &input;
        let hidden = [of_target.clone().read(target, target), of_memory.clone().read(target, memory)];
        let target = layers.iter().fold(target.clone(), |x, layer| decode(layer, x, memory, &hidden));
        Self { target, ..input }
    }
}

impl From<TransformerDecoderInput> for burns::TransformerDecoderInput {
    fn from(
        TransformerDecoderInput { target, memory, of_target, of_memory }: TransformerDecoderInput,
    ) -> Self {
        let input = of_target.pad.into_iter().fold(Self::new(target, memory), Self::target_mask_pad);
        let input = of_target.attn.into_iter().fold(input, Self::target_mask_attn);
        let input = of_memory.pad.into_iter().fold(input, Self::memory_mask_pad);
        of_memory.attn.into_iter().fold(input, Self::memory_mask_attn)
    }
}

impl TransformerDecoder {
    /// As Burn's.
    #[track_caller]
    pub fn forward(&self, input: TransformerDecoderInput) -> Tensor<3> {
        input.through(&self.layers).target
    }

    /// As Burn's, and on Burn's operations.
    pub fn forward_autoregressive_inference(
        &self,
        input: TransformerDecoderInput,
        cache: &mut TransformerDecoderAutoregressiveCache,
    ) -> Tensor<3> {
        self.0.forward_autoregressive_inference(input.cast_for(&self.layers).into(), cache)
    }
}

impl TransformerDecoderLayer {
    /// As Burn's.
    pub fn new(config: &TransformerDecoderConfig, device: &Device) -> Self {
        burns::TransformerDecoderLayer::new(&config.clone().into(), device).into()
    }

    /// As Burn's.
    #[track_caller]
    pub fn forward(&self, input: TransformerDecoderInput) -> TransformerDecoderInput {
        input.through(std::slice::from_ref(self))
    }

    /// As Burn's, and on Burn's operations. Its result is Burn's input, which the next layer takes too.
    pub fn forward_autoregressive_inference(
        &self,
        input: impl Into<burns::TransformerDecoderInput>,
        cache: &mut TransformerDecoderLayerAutoregressiveCache,
    ) -> burns::TransformerDecoderInput {
        self.0.forward_autoregressive_inference(input.into(), cache)
    }
}
