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

/// The graph's nodes whose gradients are wanted, with their positions in the catalog.
pub(crate) type Nodes = HashMap<NodeId, usize>;

/// A model whose gradients are wanted.
pub(crate) struct Target<'a> {
    pub(crate) model: &'a dyn AnyModel,
    pub(crate) nodes: Nodes,
}

/// A model's gradients, in the order of their arrival.
pub(crate) type Kept = Vec<(usize, AnyTensor)>;

/// A target's number, and a position in its catalog.
pub(crate) type Place = (usize, usize);

/// Returns `sink` once every gradient of the targets has been passed to `arrive`. On a backend whose graph cannot be
/// reached, they arrive after backward.
pub(crate) fn backward<S: Send + 'static>(
    loss: Tensor<1>,
    targets: &[Target],
    sink: S,
    arrive: fn(&mut S, Place, AnyTensor),
) -> S {
    if !loss.is_tracked() {
        return sink;
    }
    let mut nodes = HashMap::new();
    for (number, target) in targets.iter().enumerate() {
        nodes.extend(target.nodes.iter().map(|(node, index)| (*node, (number, *index))));
    }
    // Burn's graph must own what it is given, so the sink is shared with it and taken back afterwards.
    let sink = Arc::new(Mutex::new(sink));
    let mut tap = || {
        let sink = sink.clone();
        Tap {
            nodes: std::mem::take(&mut nodes),
            arrive: Box::new(move |at, gradient| arrive(&mut lock(&sink), at, gradient)),
        }
    };
    let dispatch = loss.clone().into_dispatch();
    if first_backend!(B::tracked(&dispatch).map(|loss| run::<B>(loss, tap()))).is_none() {
        let mut all = loss.backward();
        for (number, target) in targets.iter().enumerate() {
            for (index, gradient) in target.model.take_gradients(&mut all).into_iter().enumerate().rev() {
                gradient.into_iter().for_each(|gradient| arrive(&mut lock(&sink), (number, index), gradient));
            }
        }
    }
    let sink = Arc::into_inner(sink).expect("the graph has dropped the tap");
    sink.into_inner().unwrap_or_else(PoisonError::into_inner)
}

fn run<B: Concrete>(loss: &Tracked<B>, tap: Tap) {
    let prepared = Backward::<B, 1>::prepare::<NoCheckpointing>(tap, [loss.node()]);
    prepared.compute_bound().stateless(loss.primitive().clone()).backward();
}

#[derive(derive_more::Debug)]
#[debug("Tap")]
struct Tap {
    nodes: HashMap<NodeId, Place>,
    arrive: Box<dyn Fn(Place, AnyTensor) + Send + Sync>,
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
        if let Some(place) = self.0.nodes.get(id)
            && let Some(gradient) = container.remove::<TensorPrimitive<B>>(&id.value)
        {
            (self.0.arrive)(*place, B::any(gradient.tensor()));
        }
    }
}
