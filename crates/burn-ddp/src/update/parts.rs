//! Shows loose tensors to a Burn optimizer or mapper, under their parameters' ids and paths.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn_ddp_kernels::AnyTensor;

use crate::params::walk::lift;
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

/// Shows one tensor to `mapper`, on the training device. Optimizers take autodiff tensors only.
pub(super) fn map(
    mapper: &mut impl ModuleMapper,
    catalog: &Catalog,
    index: usize,
    tensor: AnyTensor,
) -> AnyTensor {
    let entry = &catalog[index];
    mapper.enter_module(&entry.path, "Struct");
    let tensor = with_dimensions!(tensor, {
        let param = Param::initialized(entry.id, lift(tensor.typed::<D>(), catalog.autodiff));
        AnyTensor::from(mapper.map_float(param).into_value())
    });
    mapper.exit_module(&entry.path, "Struct");
    tensor
}

#[derive(Debug, Clone)]
struct Parts<'a> {
    catalog: &'a Catalog,
    weights: Vec<(usize, AnyTensor)>,
}

/// An optimizer calls `map` and nothing else.
impl Module for Parts<'_> {
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let map = |(index, weight)| (index, map(mapper, self.catalog, index, weight));
        Self { catalog: self.catalog, weights: self.weights.into_iter().map(map).collect() }
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    stateless_module!();
}
