//! Attention.

use std::sync::{Arc, LazyLock};

use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::Initializer;
use burn::nn::attention as burns;
pub use burn::nn::attention::*;
use burn::tensor::{Bool, DType, Tensor};

use super::wrap::for_linear;
use crate::mask_tensors::MaskTensors;
use crate::path::{self, Call, Path, Reason};
use crate::transformer::attend;

wrap!(burn::nn::attention, MultiHeadAttention, new(d_model: usize, n_heads: usize)
    with(dropout: f64, min_float: f64, quiet_softmax: bool, initializer: Initializer, key_bias: bool, value_bias: bool,
        query_bias: bool, output_bias: bool)
    init(device));
wrap!(burn::nn::attention, CrossAttention,
    new(d_model: usize, d_context: usize, n_heads: usize, n_heads_kv: usize, d_head: usize)
    with(dropout: f64, min_float: f64, quiet_softmax: bool) init(device));

/// As [Burn's](burns::MhaInput), whose fields are private.
#[derive(Debug, Clone)]
pub struct MhaInput {
    query: Tensor<3>,
    /// The key and the value, unless they are the query.
    sources: Option<[Tensor<3>; 2]>,
    masks: MaskTensors,
}

impl MhaInput {
    /// One tensor as the query, the key and the value.
    pub fn self_attn(tensor: Tensor<3>) -> Self {
        Self { query: tensor, sources: None, masks: MaskTensors::default() }
    }

    /// Each is `[batch, positions, d_model]`.
    pub fn new(query: Tensor<3>, key: Tensor<3>, value: Tensor<3>) -> Self {
        Self { sources: Some([key, value]), ..Self::self_attn(query) }
    }

    mask_setters!(masks: mask_pad, mask_attn);

    fn cast_for(self, module: &burns::MultiHeadAttention) -> Self {
        let cast = |x| for_linear(&module.query, x);
        Self { query: cast(self.query), sources: self.sources.map(|sources| sources.map(cast)), ..self }
    }
}

impl From<MhaInput> for burns::MhaInput {
    fn from(MhaInput { query, sources, masks }: MhaInput) -> Self {
        let [key, value] = sources.unwrap_or_else(|| [query.clone(), query.clone()]);
        masks.for_burn([query, key, value])
    }
}

/// As [Burn's](burns::MhaOutput).
#[derive(Debug)]
pub struct MhaOutput {
    /// `[batch, heads, queries, keys]`. Use `weights.clone()` for a tensor.
    pub weights: AttentionWeights,
    /// `[batch, queries, d_model]`.
    pub context: Tensor<3>,
}

impl Clone for MhaOutput {
    fn clone(&self) -> Self {
        Self { weights: AttentionWeights(self.weights.0.clone()), context: self.context.clone() }
    }
}

type Later = Box<dyn FnOnce() -> Tensor<4> + Send>;

/// Dereferences to an attention's weights. The kernels never form them, so Burn computes them when they are first
/// used, with its own draw of dropout.
#[derive(Debug)]
pub struct AttentionWeights(Arc<LazyLock<Tensor<4>, Later>>);

impl AttentionWeights {
    fn new(compute: impl FnOnce() -> Tensor<4> + Send + 'static) -> Self {
        Self(Arc::new(LazyLock::new(Box::new(compute))))
    }
}

impl std::ops::Deref for AttentionWeights {
    type Target = Tensor<4>;

    fn deref(&self) -> &Tensor<4> {
        &self.0
    }
}

impl MultiHeadAttention {
    /// As Burn's.
    #[track_caller]
    pub fn forward(&self, input: MhaInput) -> MhaOutput {
        let input = input.cast_for(self);
        let MhaInput { query, sources, masks } = input.clone();
        let hidden = masks.read(&query, sources.as_ref().map_or(&query, |[key, _]| key));
        let module = self.0.clone();
        MhaOutput {
            context: attend(self, query, sources, &hidden).finish(),
            weights: AttentionWeights::new(move || module.forward(input.into()).weights),
        }
    }

    /// As Burn's, and on Burn's operations.
    pub fn forward_cache(&self, input: MhaInput, cache: &mut MhaCache) -> MhaOutput {
        let burns::MhaOutput { weights, context } = self.0.forward_cache(input.cast_for(self).into(), cache);
        MhaOutput { weights: AttentionWeights::new(|| weights), context }
    }
}

impl CrossAttention {
    /// As Burn's, and on Burn's operations.
    pub fn forward(&self, query: Tensor<3>, context: Tensor<3>, mask: Option<Tensor<2, Bool>>) -> Tensor<3> {
        let [query, context] = self.cast([query, context]);
        self.0.forward(query, context, mask)
    }

    /// As Burn's, and on Burn's operations.
    pub fn forward_cache(
        &self,
        query: Tensor<3>,
        context: Tensor<3>,
        mask: Option<Tensor<2, Bool>>,
        cache: &mut CrossAttentionCache,
    ) -> Tensor<3> {
        let [query, context] = self.cast([query, context]);
        self.0.forward_cache(query, context, mask, cache)
    }

    /// Its layers are private, so only a visitor finds their dtype.
    fn cast(&self, inputs: [Tensor<3>; 2]) -> [Tensor<3>; 2] {
        struct Last(DType);
        impl ModuleVisitor for Last {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 = param.dtype();
            }
        }
        path::note(Call::new("cross_attention", Path::Burn(Reason::Module)));
        let mut last = Last(inputs[0].dtype());
        self.visit(&mut last);
        inputs.map(|input| if last.0.is_float() { input.cast(last.0) } else { input })
    }
}
