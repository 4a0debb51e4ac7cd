//! Runs backward so that each gradient is handed over the moment it is produced.
//!
//! An operation on each parameter would not do: the tape runs by descending depth, so those would
//! run last. One on the loss runs first, and swaps in a container that reports every registration.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use burn::backend::TensorPrimitive;
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;
use burn_autodiff::NodeId;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::{DistributedRegistration, Gradients};
use burn_autodiff::ops::{Backward, Ops};
use burn_ddp_support::{AnyTensor, lock};
use burn_std::tensor::container::TensorContainer;

use super::{Concrete, Tracked, first_backend};

/// Where gradients go. A parameter that was used twice arrives twice.
pub(crate) trait Sink: Send + 'static {
    fn arrive(&mut self, index: usize, gradient: AnyTensor);
}

/// The graph's nodes whose gradients are wanted, with their positions in the catalog.
pub(crate) type Nodes = HashMap<NodeId, usize>;

/// On a backend whose graph cannot be reached, the gradients arrive after backward.
pub(crate) fn backward<M: Module>(model: &M, loss: Tensor<1>, nodes: Nodes, sink: Arc<Mutex<dyn Sink>>) {
    if !loss.is_tracked() {
        return;
    }
    let (dispatch, nodes) = (loss.clone().into_dispatch(), Arc::new(nodes));
    let tapped = first_backend!(
        B::tracked(&dispatch).map(|loss| run::<B>(loss, Tap { nodes: nodes.clone(), sink: sink.clone() }))
    );
    if tapped.is_none() {
        let mut collect = Collect { gradients: loss.backward(), found: Vec::new() };
        model.visit(&mut collect);
        for (index, gradient) in collect.found.into_iter().enumerate().rev() {
            gradient.into_iter().for_each(|gradient| lock(&sink).arrive(index, gradient));
        }
    }
}

fn run<B: Concrete>(loss: &Tracked<B>, tap: Tap) {
    let prepared = Backward::<B, 1>::prepare::<NoCheckpointing>(tap, [loss.node()]);
    prepared.compute_bound().stateless(loss.primitive().clone()).backward();
}

struct Tap {
    nodes: Arc<Nodes>,
    sink: Arc<Mutex<dyn Sink>>,
}

impl std::fmt::Debug for Tap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Tap")
    }
}

impl<B: Concrete> Backward<B, 1> for Tap {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let seed = gradients.consume::<B>(&ops.node);
        let listener = Box::new(Listener::<B>(self, std::marker::PhantomData));
        *gradients = Gradients::new_distributed::<B>(ops.node, seed.clone(), listener);
        if let [Some(loss)] = ops.parents {
            gradients.register::<B>(loss.id, seed);
        }
    }
}

struct Listener<B>(Tap, std::marker::PhantomData<B>);

impl<B: Concrete> DistributedRegistration for Listener<B> {
    fn on_register(&mut self, id: &NodeId, container: &mut TensorContainer<u64>) {
        if let Some(index) = self.0.nodes.get(id)
            && let Some(gradient) = container.remove::<TensorPrimitive<B>>(&id.value)
        {
            lock(&self.0.sink).arrive(*index, B::any(gradient.tensor()));
        }
    }
}

struct Collect {
    gradients: burn::tensor::Gradients,
    found: Vec<Option<AnyTensor>>,
}

impl ModuleVisitor for Collect {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let gradient = param.is_require_grad().then(|| param.base().grad_remove(&mut self.gradients));
        self.found.push(gradient.flatten().map(AnyTensor::from));
    }
}
