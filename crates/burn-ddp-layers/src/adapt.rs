//! Attaches a given LoRA adapter, for the trial and the tests.

use burn::module::{LoraAdapter, Param, Reparameterizer};
use burn::tensor::Tensor;

/// Gives a layer's weight this adapter, and leaves the weight training.
pub struct Adapt(pub LoraAdapter);

impl Reparameterizer for Adapt {
    type Reparam = LoraAdapter;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LoraAdapter>) {
        (param, (D == 2).then(|| self.0.clone()))
    }
}
