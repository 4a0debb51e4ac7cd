//! Marks a model that a function could not change as it was asked to, where that function returns no `Result`.
//!
//! Whatever lists the model next, such as `DdpConfig::init`, returns the reason as its error.

use burn::module::{Module, ModuleVisitor, Param, Reparameterization, Reparameterizer};
use burn::tensor::Tensor;

use super::stateless_module;

/// The type name of a marker module, whose field name is the reason why the model is refused.
pub(super) const REFUSAL: &str = "burn_ddp::Refusal";

pub(super) fn mark<M: Module>(model: M, reason: String) -> M {
    model.apply_reparameterization(Refusal(reason))
}

#[derive(Debug, Clone)]
struct Refusal(String);

impl Reparameterizer for Refusal {
    type Reparam = Self;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Self>) {
        (param, Some(self.clone()))
    }
}

impl Reparameterization for Refusal {
    const NAME: &'static str = "refused";

    fn apply<const D: usize>(&self, _: Tensor<D>) -> Tensor<D> {
        panic!("{}", self.0)
    }
}

impl Module for Refusal {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.enter_module(&self.0, REFUSAL);
        visitor.exit_module(&self.0, REFUSAL);
    }

    stateless_module!(marker);
}
