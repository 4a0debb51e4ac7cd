//! Marks a model whose update broke off, so that it cannot be saved as if it had weights.

use burn::module::{Module, ModuleVisitor, Param, Reparameterization, Reparameterizer};
use burn::tensor::Tensor;
use burn_ddp_layers::internal::refuse_saving;

use super::stand_in::unsaveable;
use crate::params::stateless_module;

pub(crate) fn mark<M: Module>(model: M) -> M {
    model.apply_reparameterization(Lost)
}

#[derive(Debug, Clone)]
struct Lost;

impl Reparameterizer for Lost {
    type Reparam = Self;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Self>) {
        (unsaveable(param), Some(Self))
    }
}

impl Reparameterization for Lost {
    const NAME: &'static str = "was lost when the job failed in mid-update: resume from a checkpoint";

    /// A forward pass still runs, so that the next step can return the job's error.
    fn apply<const D: usize>(&self, stand_in: Tensor<D>) -> Tensor<D> {
        Tensor::full(stand_in.shape(), f32::NAN, (&stand_in.device(), stand_in.dtype()))
    }
}

impl Module for Lost {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        refuse_saving(visitor);
    }

    stateless_module!(marker);
}
