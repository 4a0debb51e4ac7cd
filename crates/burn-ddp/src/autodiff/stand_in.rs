//! Makes `val()` gather, on a model that knows nothing of sharding.
//!
//! The parameter stores a *stand-in* of the full shape, and not the shard, because layers read shapes from it. On
//! Flex, reading a stand-in's values panics, since no result could be right.

use std::sync::Arc;

use burn::backend::{DispatchAutodiffContext, DispatchTensor, TensorMetadata};
use burn::module::{LoraAdapter, Module, Param, Reparameterizer};
use burn::tensor::Tensor;
use burn_autodiff::NodeId;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_layers::internal::{Provided, Provider};

use super::recompute::Phase;
use super::{DepthHints, gather, node_id, takes_gradient, with_rule};
use crate::params::walk::lift;
use crate::params::{Catalog, lora};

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
    let probe = Tensor::<1>::empty([1], &catalog.device.clone().autodiff());
    if node_id(&probe.into_dispatch()).is_none() {
        return Err(format!(
            "`Sharding::Parameters` needs Flex, or the `cuda` or `wgpu` feature, not {:?}: use `Gradients`",
            catalog.device
        ));
    }
    catalog.foreign_reparameterization().map_or(Ok(()), |entry| {
        Err(format!(
            "`{}` has a reparameterization other than LoRA, and `Sharding::Parameters` needs its own: use `Gradients`",
            entry.path
        ))
    })
}

pub(crate) fn attach<M: Module>(
    model: M,
    catalog: &Catalog,
    source: &Arc<dyn Source>,
    hints: &Arc<DepthHints>,
    keep: bool,
) -> M {
    let (model, adapters) = lora::strip(model, catalog);
    let weights = Weights { catalog, source, hints, keep, adapters: &adapters };
    let model = model.apply_reparameterization(Attach::<false> { next: 0, weights });
    model.apply_reparameterization(Attach::<true> { next: 0, weights })
}

#[derive(Clone, Copy)]
struct Weights<'a> {
    catalog: &'a Catalog,
    source: &'a Arc<dyn Source>,
    hints: &'a Arc<DepthHints>,
    keep: bool,
    adapters: &'a [Option<LoraAdapter>],
}

/// Attaches stand-ins either to the weights that have an adapter, or to those that have none. It does not visit the
/// adapters' own factors.
struct Attach<'a, const IS_ADAPTED: bool> {
    next: usize,
    weights: Weights<'a>,
}

impl<const IS_ADAPTED: bool> Reparameterizer for Attach<'_, IS_ADAPTED> {
    type Reparam = Provided<IS_ADAPTED>;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Self::Reparam>) {
        let Weights { catalog, source, hints, keep, adapters } = self.weights;
        let index = self.next;
        let adapter = adapters[self.next].clone();
        self.next += if adapter.is_some() { 3 } else { 1 };
        if !catalog[index].is_gathered() || adapter.is_some() != IS_ADAPTED {
            return (param, None);
        }
        let is_table = catalog[index].is_in("Embedding");
        let gathered =
            Gathered { source: source.clone(), hints: hints.clone(), index, version: 0, keep, is_table };
        (unsaveable(param), Some(Provided { provider: Arc::new(gathered), adapter }))
    }
}

#[derive(Clone)]
struct Gathered {
    source: Arc<dyn Source>,
    hints: Arc<DepthHints>,
    index: usize,
    /// The version of the weight that it stands for. In a kept copy of the model it becomes out of date.
    version: u64,
    keep: bool,
    /// Whether it is an embedding table. Tokens take no gradient, so a lookup in a frozen table keeps nothing for
    /// backward.
    is_table: bool,
}

impl Gathered {
    fn gather(&self, need: Need) -> AnyTensor {
        self.source.gather(self.index, self.version, need)
    }
}

impl Provider for Gathered {
    fn provide(&self, stand_in: DispatchTensor) -> DispatchTensor {
        if stand_in.autodiff == DispatchAutodiffContext::Disabled {
            return self.gather(Need::Evaluation).into_dispatch();
        }
        let in_place_of_stand_in =
            |weight| with_rule(&stand_in, weight, |gradient| gradient).expect("start-up checked the backend");
        match Phase::current() {
            // A recomputed block's graph does not outlive the block, so it may keep its weights.
            Phase::Replay => return in_place_of_stand_in(self.gather(Need::Backward)),
            Phase::Untracked => return in_place_of_stand_in(self.gather(Need::Forward)),
            Phase::Ordinary => {}
        }
        let weight = self.gather(Need::Forward);
        if !takes_gradient(&stand_in) && (self.keep || self.is_table) {
            return in_place_of_stand_in(weight);
        }
        // A frozen weight is tracked too, or the graph would keep it. The tap drops any gradient that it gets.
        let anchor = lift(Tensor::<1>::empty([1], &weight.device()), stand_in.autodiff).require_grad();
        let again = self.clone();
        let regather: gather::Regather = Arc::new(move || again.gather(Need::Backward));
        let hint = self.hints.hint(self.index, stand_in.rank());
        let node = gather::attach(&anchor.into_dispatch(), hint, weight, (!self.keep).then_some(regather));
        self.source.note_node(node_id(&node).expect("it was just attached"), self.index);
        node
    }

    /// An update maps the replica's own model, and no copy of it.
    fn mapped(&self) -> Arc<dyn Provider> {
        let version = self.source.coming_version(self.index).unwrap_or(self.version);
        Arc::new(Self { version, ..self.clone() })
    }
}

/// Makes a parameter save as a tiny tensor. A record of a sharded model then costs no memory, and cannot be loaded
/// by mistake.
pub(super) fn unsaveable<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    param.save_mapper(|stand_in| Tensor::zeros([1; D], &stand_in.device()))
}
