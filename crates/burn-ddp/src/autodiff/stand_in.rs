//! Makes `val()` gather, on a model that knows nothing of sharding.

use std::sync::Arc;

use burn::module::{
    Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization, Reparameterizer,
};
use burn::tensor::{Device, Int, Tensor};
use burn_autodiff::NodeId;
use burn_ddp_kernels::AnyTensor;

use super::{DepthHints, gather, node_id};
use crate::params::walk::lift;
use crate::params::{Catalog, Role, stateless_module};

/// What a weight is gathered for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    Forward,
    Backward,
    Evaluation,
}

/// Where a stand-in gets its weight.
pub(crate) trait Source: Send + Sync + 'static {
    fn gather(&self, index: usize, version: u64, need: Need) -> AnyTensor;

    /// While the weights are changing, the version that this one will have.
    fn coming_version(&self, index: usize) -> Option<u64>;

    /// The gradient of `node` is that of this weight.
    fn note_node(&self, node: NodeId, index: usize);
}

pub(crate) fn check_model(catalog: &Catalog) -> Result<(), String> {
    let probe = lift(Tensor::<1>::empty([1], &catalog.device), catalog.autodiff);
    if node_id(&probe.into_dispatch()).is_none() {
        return Err(format!(
            "`Sharding::Parameters` needs the Flex or CUDA backend, not {:?}: use `Gradients`",
            catalog.device
        ));
    }
    catalog.entries.iter().find(|entry| entry.reparameterized).map_or(Ok(()), |entry| {
        Err(format!("`{}` already has a reparameterization, such as LoRA, and `Sharding::Parameters` needs its own: use `Gradients`", entry.path))
    })
}

pub(crate) fn attach<M: Module>(
    model: M,
    catalog: &Catalog,
    source: &Arc<dyn Source>,
    hints: &Arc<DepthHints>,
    keep: bool,
) -> M {
    model.apply_reparameterization(Attach { next: 0, catalog, source, hints, keep })
}

struct Attach<'a> {
    next: usize,
    catalog: &'a Catalog,
    source: &'a Arc<dyn Source>,
    hints: &'a Arc<DepthHints>,
    keep: bool,
}

impl Reparameterizer for Attach<'_> {
    type Reparam = Gathered;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Gathered>) {
        let (index, entry) = (self.next, &self.catalog[self.next]);
        self.next += 1;
        if !entry.is_gathered() {
            return (param, None);
        }
        let gathered = Gathered {
            source: self.source.clone(),
            hints: self.hints.clone(),
            index,
            version: 0,
            keep: self.keep,
            frozen: entry.role == Role::Frozen,
        };
        (unsaveable(param), Some(gathered))
    }
}

#[derive(Clone)]
struct Gathered {
    source: Arc<dyn Source>,
    hints: Arc<DepthHints>,
    index: usize,
    /// Of the weight that it stands for. A copy of the model falls behind.
    version: u64,
    keep: bool,
    frozen: bool,
}

impl std::fmt::Debug for Gathered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Gathered")
    }
}

impl Reparameterization for Gathered {
    const NAME: &'static str = "is sharded: save `replica.whole_model()`, or call `replica.export`";

    fn apply<const D: usize>(&self, stand_in: Tensor<D>) -> Tensor<D> {
        let (device, index, version) = (stand_in.device(), self.index, self.version);
        if !device.is_autodiff() {
            return self.source.gather(index, version, Need::Evaluation).typed();
        }
        let weight = self.source.gather(index, version, Need::Forward);
        let anchor = Tensor::<1>::empty([1], &device).require_grad().into_dispatch();
        if self.frozen && self.keep {
            return lift(weight.typed(), anchor.autodiff);
        }
        // A frozen weight is tracked too, or the graph would keep it. The tap drops its gradient.
        let source = self.source.clone();
        let regather: gather::Regather = Arc::new(move || source.gather(index, version, Need::Backward));
        let node =
            gather::attach(&anchor, self.hints.hint(index, D), weight, (!self.keep).then_some(regather));
        self.source.note_node(node_id(&node).expect("it was just attached"), index);
        Tensor::from_dispatch(node)
    }
}

impl Module for Gathered {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        refuse_saving(visitor);
    }

    /// An update maps the replica's own model, and no copy of it.
    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        Self { version: self.source.coming_version(self.index).unwrap_or(self.version), ..self }
    }

    stateless_module!();
}

/// A record of the model then has the wrong shapes, and costs no memory.
pub(super) fn unsaveable<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    param.save_mapper(|stand_in| Tensor::zeros([1; D], &stand_in.device()))
}

/// Burn's writer refuses a name that comes twice, and quotes it. That turns an ordinary save into an error
/// with the name of the reparameterization, which says what to do.
pub(super) fn refuse_saving(visitor: &mut impl ModuleVisitor) {
    let marker = Param::initialized(ParamId::from(0), Tensor::<1, Int>::empty([0], &Device::flex()));
    visitor.visit_int(&marker);
    visitor.visit_int(&marker);
}
