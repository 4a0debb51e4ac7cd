//! Runs backward so that each gradient is handed over the moment it is produced.
//!
//! An operation on each parameter would not do: the tape runs by descending depth, so those would
//! run last. One on the loss runs first, and swaps in a container that reports every registration.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::TensorPrimitive;
use burn::tensor::Tensor;
use burn_autodiff::NodeId;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::{DistributedRegistration, Gradients};
use burn_autodiff::ops::{Backward, Ops};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::first_backend;
use burn_ddp_kernels::graph::{Concrete, Tracked};
use burn_ddp_launch::internal::lock;
use burn_std::tensor::container::TensorContainer;

use crate::params::walk::AnyModel;

/// Where gradients go. A parameter that was used twice arrives twice.
pub(crate) trait Sink: Send + 'static {
    fn arrive(&mut self, index: usize, gradient: AnyTensor);
}

/// The graph's nodes whose gradients are wanted, with their positions in the catalog.
pub(crate) type Nodes = HashMap<NodeId, usize>;

/// Returns `sink` once it has had every gradient. On a backend whose graph cannot be reached, they arrive
/// after backward.
pub(crate) fn backward<S: Sink>(model: &dyn AnyModel, loss: Tensor<1>, nodes: Nodes, sink: S) -> S {
    if !loss.is_tracked() {
        return sink;
    }
    // Burn's graph takes only what it can own.
    let sink = Arc::new(Mutex::new(sink));
    let (dispatch, nodes) = (loss.clone().into_dispatch(), Arc::new(nodes));
    let tapped = first_backend!(
        B::tracked(&dispatch).map(|loss| run::<B>(loss, Tap { nodes: nodes.clone(), sink: sink.clone() }))
    );
    if tapped.is_none() {
        for (index, gradient) in model.take_gradients(&mut loss.backward()).into_iter().enumerate().rev() {
            gradient.into_iter().for_each(|gradient| lock(&sink).arrive(index, gradient));
        }
    }
    let sink = Arc::into_inner(sink).expect("the graph has dropped the tap");
    sink.into_inner().unwrap_or_else(PoisonError::into_inner)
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
