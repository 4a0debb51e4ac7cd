//! Places each weight at the depth of the layer that uses it.
//!
//! The tape runs by descending depth, and weights are leaves. `Linear` reshapes its weight for most
//! inputs of three dimensions, and that reshape then runs at the very end of backward: a transformer's
//! gradients would all arrive too late to overlap, and be held until then. So `val()` passes the
//! weight through an identity with a second, untracked parent: a *hint*, which lends it its depth.
//! Only the order of backward changes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleVisitor, Param, Reparameterization, Reparameterizer};
use burn::tensor::Tensor;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, unary};
use burn_ddp_kernels::first_backend;
use burn_ddp_kernels::graph::{Concrete, Tracked};
use burn_ddp_launch::internal::lock;

use super::recompute::Phase;
use crate::params::walk::lift;
use crate::params::{Catalog, DEPTH_HINT, Entry, Role, stateless_module};

/// The depth between two hints. It is more than the number of operations that usually lie between one weight and the
/// next.
const LEVELS_PER_HINT: usize = 48;
/// The depth is limited, because Burn allocates for every level in every backward pass.
const MOST_LEVELS: usize = 1 << 15;

#[derive(Debug)]
pub(crate) struct DepthHints {
    /// The hints, by rising depth. The first has no depth. It is the only one on a backend whose graph cannot be
    /// reached.
    hints: Vec<DispatchTensor>,
    /// The hint of each weight used in this pass, in the order of first use.
    taken: Mutex<HashMap<usize, usize>>,
}

/// Vectors and tiny weights are too small to matter, and convolutions use their weights directly.
fn needs_hint(entry: &Entry) -> bool {
    entry.shape.len() == 2 && entry.role != Role::Buffer && !entry.is_tiny
}

impl DepthHints {
    pub(crate) fn new(catalog: &Catalog) -> Arc<Self> {
        let count = catalog.entries.iter().filter(|entry| needs_hint(entry)).count();
        let levels = (MOST_LEVELS / count.max(1)).clamp(1, LEVELS_PER_HINT);
        let shallowest = lift(Tensor::<1>::empty([1], &catalog.device), catalog.autodiff).into_dispatch();
        let deepen =
            |hint: &DispatchTensor| (0..levels).try_fold(hint.clone(), |level, _| deeper(&level, &level));
        let hints = std::iter::successors(Some(shallowest), deepen).take(count + 1).collect();
        Arc::new(Self { hints, taken: Mutex::default() })
    }

    /// The hint for this use of a weight, which has no depth if it needs none.
    pub(crate) fn hint(&self, index: usize, dimensions: usize) -> &DispatchTensor {
        let mut taken = lock(&self.taken);
        let next = taken.len() + 1;
        let position = if dimensions == 2 { *taken.entry(index).or_insert(next) } else { 0 };
        &self.hints[position.min(self.hints.len() - 1)]
    }

    /// Starts afresh, so that a pass's order of summation does not depend on earlier passes.
    pub(crate) fn end_pass(&self) {
        lock(&self.taken).clear();
    }

    /// Makes the model's trainable matrices use hints, unless they have a reparameterization.
    pub(crate) fn attach<M: Module>(self: &Arc<Self>, model: M, catalog: &Catalog) -> M {
        model.apply_reparameterization(Attach { next: 0, catalog, hints: self })
    }
}

/// `tensor`, deeper than `hint`.
fn deeper(tensor: &DispatchTensor, hint: &DispatchTensor) -> Option<DispatchTensor> {
    first_backend!(
        B::tracked(tensor)
            .zip(B::tracked(hint))
            .map(|(own, hint)| B::from_tracked(identity::<B>(own, hint), tensor.autodiff))
    )
}

fn identity<B: Concrete>(tensor: &Tracked<B>, hint: &Tracked<B>) -> Tracked<B> {
    let prepared = Backward::<B, 2>::prepare::<NoCheckpointing>(Identity, [tensor.node(), hint.node()]);
    prepared.compute_bound().stateless(tensor.primitive().clone())
}

#[derive(Debug)]
struct Identity;

impl<B: Concrete> Backward<B, 2> for Identity {
    type State = ();

    fn backward(self, ops: Ops<(), 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let [tensor, _] = ops.parents;
        unary::<B, _>([tensor], ops.node, gradients, |gradient| gradient);
    }
}

struct Attach<'a> {
    next: usize,
    catalog: &'a Catalog,
    hints: &'a Arc<DepthHints>,
}

impl Reparameterizer for Attach<'_> {
    type Reparam = Hinted;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Hinted>) {
        let index = self.next;
        let entry = &self.catalog[self.next];
        self.next += 1;
        let attaches = needs_hint(entry) && entry.role == Role::Trainable && !entry.reparameterized;
        (param, attaches.then(|| Hinted { hints: self.hints.clone(), index }))
    }
}

#[derive(Debug, Clone)]
struct Hinted {
    hints: Arc<DepthHints>,
    index: usize,
}

impl Reparameterization for Hinted {
    const NAME: &'static str = DEPTH_HINT;

    fn apply<const D: usize>(&self, weight: Tensor<D>) -> Tensor<D> {
        if !weight.is_require_grad() || Phase::current() == Phase::Replay {
            return weight;
        }
        deeper(&weight.clone().into_dispatch(), self.hints.hint(self.index, D))
            .map_or(weight, Tensor::from_dispatch)
    }
}

impl Module for Hinted {
    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    stateless_module!(marker);
}
