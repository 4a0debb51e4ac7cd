//! Shows loose tensors to a Burn optimizer as a module, under their parameters' ids and paths.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;
use burn_ddp_kernels::AnyTensor;

use crate::params::{Catalog, stateless_module};

/// Evaluates `$body` with the tensor's number of dimensions as the constant `D`.
macro_rules! with_dimensions {
    ($tensor:expr, $body:expr) => { with_dimensions!($tensor, $body, 1 2 3 4 5 6 7 8) };
    ($tensor:expr, $body:expr, $($count:literal)*) => {
        match $tensor.shape().num_dims() {
            $($count => {
                const D: usize = $count;
                $body
            })*
            other => unreachable!("Burn's optimizers have no tensors of {other} dimensions"),
        }
    };
}

pub(crate) fn register(gradients: &mut GradientsParams, id: ParamId, gradient: AnyTensor) {
    with_dimensions!(gradient, gradients.register(id, gradient.typed::<D>()))
}

/// One step on `weights`. Those without a gradient come back unchanged.
pub(super) fn step(
    optimizer: &mut ModuleOptimizer,
    catalog: &Catalog,
    lr: ModuleLearningRate,
    weights: Vec<(usize, AnyTensor)>,
    gradients: Vec<(usize, AnyTensor)>,
) -> Vec<(usize, AnyTensor)> {
    let mut params = GradientsParams::new();
    gradients.into_iter().for_each(|(index, gradient)| register(&mut params, catalog[index].id, gradient));
    optimizer.step(lr, Parts { catalog, weights }, params).weights
}

#[derive(Debug, Clone)]
struct Parts<'a> {
    catalog: &'a Catalog,
    weights: Vec<(usize, AnyTensor)>,
}

/// An optimizer calls `map` and nothing else.
impl Module for Parts<'_> {
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let map = |(index, weight): (usize, AnyTensor)| {
            let entry = &self.catalog[index];
            mapper.enter_module(&entry.path, "Struct");
            let weight = with_dimensions!(weight, {
                // Optimizers take autodiff tensors only.
                let param = Param::initialized(entry.id, Tensor::from_inner(weight.typed::<D>()));
                AnyTensor::from(mapper.map_float(param).into_value())
            });
            mapper.exit_module(&entry.path, "Struct");
            (index, weight)
        };
        Self { catalog: self.catalog, weights: self.weights.into_iter().map(map).collect() }
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    stateless_module!();
}
