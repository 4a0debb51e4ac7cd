//! A weight that a model does not hold. The replica attaches these, and the layers look inside them.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::{
    Devices, LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization,
};
use burn::tensor::{Device, Int, Tensor};

const ADVICE: &str = "is sharded: save `replica.whole_model()`, or call `replica.export`";

/// Supplies a weight when the model asks for it.
pub trait Provider: Send + Sync + 'static {
    /// The weight. If `stand_in` takes no gradient, the result may still be in the graph, but its gradient is not
    /// used.
    fn provide(&self, stand_in: DispatchTensor) -> DispatchTensor;

    /// The provider for a model that has passed through a mapper.
    fn mapped(&self) -> Arc<dyn Provider>;
}

/// A parameter has room for one reparameterization, so this one carries the LoRA adapter too.
///
/// Its name is part of the adapter's paths, and is a constant, which is why there are two types.
#[derive(Clone, derive_more::Debug)]
#[debug("Provided")]
pub struct Provided<const IS_ADAPTED: bool> {
    /// The source of the base.
    pub provider: Arc<dyn Provider>,
    /// Present if `IS_ADAPTED`.
    pub adapter: Option<LoraAdapter>,
}

/// The provider and the adapter of `param`, where it has them.
pub(crate) fn parts<const D: usize>(
    param: &Param<Tensor<D>>,
) -> (Option<&dyn Provider>, Option<&LoraAdapter>) {
    match (param.reparameterization::<Provided<false>>(), param.reparameterization::<Provided<true>>()) {
        (Some(plain), _) => (Some(&*plain.provider), None),
        (_, Some(adapted)) => (Some(&*adapted.provider), adapted.adapter.as_ref()),
        (None, None) => (None, param.adapter()),
    }
}

/// Burn's writer refuses a name that comes twice, and quotes it. That turns an ordinary save into an error
/// with the name of the reparameterization, which says what to do.
pub fn refuse_saving(visitor: &mut impl ModuleVisitor) {
    let marker = Param::initialized(ParamId::from(0), Tensor::<1, Int>::empty([0], &Device::flex()));
    visitor.visit_int(&marker);
    visitor.visit_int(&marker);
}

impl<const IS_ADAPTED: bool> Reparameterization for Provided<IS_ADAPTED> {
    const NAME: &'static str = if IS_ADAPTED { LoraAdapter::NAME } else { ADVICE };

    fn apply<const D: usize>(&self, stand_in: Tensor<D>) -> Tensor<D> {
        let base = Tensor::from_dispatch(self.provider.provide(stand_in.into_dispatch()));
        match &self.adapter {
            Some(adapter) => adapter.apply(base),
            None => base,
        }
    }
}

impl<const IS_ADAPTED: bool> Module for Provided<IS_ADAPTED> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let Some(adapter) = &self.adapter else { return refuse_saving(visitor) };
        adapter.visit(visitor);
        visitor.enter_module(ADVICE, "Provided");
        refuse_saving(visitor);
        visitor.exit_module(ADVICE, "Provided");
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self { provider: self.provider.mapped(), adapter: Module::map(self.adapter, mapper) }
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.adapter.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self { adapter: self.adapter.fork(device), ..self }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { adapter: self.adapter.to_device(device), ..self }
    }

    fn train(self) -> Self {
        Self { adapter: self.adapter.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { provider: self.provider.clone(), adapter: self.adapter.valid() }
    }

    fn materialize(self) -> Self {
        self
    }
}
