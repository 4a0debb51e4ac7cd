//! Makes `val()` gather, on a model that knows nothing of sharding.

use std::sync::Arc;

use burn::module::{
    Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization, Reparameterizer,
};
use burn::tensor::{Device, Int, Tensor};

use super::gatherer::Phase;
use super::{Gatherer, is_gathered};
use crate::graph::{self, Ladder, gather};
use crate::model::walk::lift;
use crate::model::{Catalog, Role, stateless_module};

pub(crate) fn check_model(catalog: &Catalog) -> Result<(), String> {
    let probe = lift(Tensor::<1>::empty([1], &catalog.device), catalog.autodiff);
    if graph::node_id(&probe.into_dispatch()).is_none() {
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
    gatherer: &Gatherer,
    ladder: &Arc<Ladder>,
    keep: bool,
) -> M {
    model.apply_reparameterization(Attach { next: 0, catalog, gatherer, ladder, keep })
}

struct Attach<'a> {
    next: usize,
    catalog: &'a Catalog,
    gatherer: &'a Gatherer,
    ladder: &'a Arc<Ladder>,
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
        if !is_gathered(entry) {
            return (param, None);
        }
        let gathered = Gathered {
            gatherer: self.gatherer.clone(),
            ladder: self.ladder.clone(),
            index,
            keep: self.keep,
            frozen: entry.role == Role::Frozen,
        };
        // A record of this model then has the wrong shapes, and costs no memory.
        (param.save_mapper(|stand_in| Tensor::zeros([1; D], &stand_in.device())), Some(gathered))
    }
}

#[derive(Clone)]
struct Gathered {
    gatherer: Gatherer,
    ladder: Arc<Ladder>,
    index: usize,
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
        let (device, index) = (stand_in.device(), self.index);
        if !device.is_autodiff() {
            return self.gatherer.gather(index, Phase::Evaluation).typed();
        }
        let weight = self.gatherer.gather(index, Phase::Forward);
        let anchor = Tensor::<1>::empty([1], &device).require_grad().into_dispatch();
        if self.frozen && self.keep {
            return lift(weight.typed(), anchor.autodiff);
        }
        // A frozen weight is tracked too, or the graph would keep it. The tap drops its gradient.
        let gatherer = self.gatherer.clone();
        let regather: gather::Regather = Arc::new(move || gatherer.gather(index, Phase::Backward));
        let node =
            gather::attach(&anchor, self.ladder.rung(index, D), weight, (!self.keep).then_some(regather));
        self.gatherer.note_node(graph::node_id(&node).expect("it was just attached"), index);
        Tensor::from_dispatch(node)
    }
}

impl Module for Gathered {
    /// Burn's writer refuses a name that comes twice, and quotes it. That turns an ordinary save of
    /// a sharded model into an error that says what to do.
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let marker = Param::initialized(ParamId::from(0), Tensor::<1, Int>::empty([0], &Device::flex()));
        visitor.visit_int(&marker);
        visitor.visit_int(&marker);
    }

    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        self
    }

    stateless_module!();
}
