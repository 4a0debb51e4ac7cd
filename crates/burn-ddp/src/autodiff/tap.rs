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

/// A model whose gradients are wanted.
pub(crate) struct Target<'a> {
    pub(crate) model: &'a dyn AnyModel,
    pub(crate) nodes: Nodes,
}

/// A model's gradients, in the order of their arrival.
pub(crate) type Kept = Vec<(usize, AnyTensor)>;

/// Returns `sink` once it has had every gradient of the first target, and those of the others. On a backend
/// whose graph cannot be reached, they arrive after backward.
pub(crate) fn backward<S: Sink>(loss: Tensor<1>, targets: &[Target], sink: S) -> (S, Vec<Kept>) {
    let fork = Fork { first: sink, others: vec![Kept::new(); targets.len() - 1] };
    if !loss.is_tracked() {
        return (fork.first, fork.others);
    }
    let mut nodes = HashMap::new();
    for (number, target) in targets.iter().enumerate() {
        nodes.extend(target.nodes.iter().map(|(node, index)| (*node, (number, *index))));
    }
    // Burn's graph must own what it is given, so the sink is shared with it and taken back afterwards.
    let fork = Arc::new(Mutex::new(fork));
    let dispatch = loss.clone().into_dispatch();
    let nodes = Arc::new(nodes);
    let tapped = first_backend!(
        B::tracked(&dispatch).map(|loss| run::<B>(loss, Tap { nodes: nodes.clone(), sinks: fork.clone() }))
    );
    if tapped.is_none() {
        let mut all = loss.backward();
        for (number, target) in targets.iter().enumerate() {
            for (index, gradient) in target.model.take_gradients(&mut all).into_iter().enumerate().rev() {
                gradient.into_iter().for_each(|gradient| lock(&fork).arrive((number, index), gradient));
            }
        }
    }
    let fork = Arc::into_inner(fork).expect("the graph has dropped the tap");
    let fork = fork.into_inner().unwrap_or_else(PoisonError::into_inner);
    (fork.first, fork.others)
}

/// A target's number, and a position in its catalog.
type Place = (usize, usize);

trait Sinks: Send {
    fn arrive(&mut self, place: Place, gradient: AnyTensor);
}

struct Fork<S> {
    first: S,
    others: Vec<Kept>,
}

impl<S: Sink> Sinks for Fork<S> {
    fn arrive(&mut self, (target, index): Place, gradient: AnyTensor) {
        match target {
            0 => self.first.arrive(index, gradient),
            _ => self.others[target - 1].push((index, gradient)),
        }
    }
}

fn run<B: Concrete>(loss: &Tracked<B>, tap: Tap) {
    let prepared = Backward::<B, 1>::prepare::<NoCheckpointing>(tap, [loss.node()]);
    prepared.compute_bound().stateless(loss.primitive().clone()).backward();
}

struct Tap {
    nodes: Arc<HashMap<NodeId, Place>>,
    sinks: Arc<Mutex<dyn Sinks>>,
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
        if let Some(place) = self.0.nodes.get(id)
            && let Some(gradient) = container.remove::<TensorPrimitive<B>>(&id.value)
        {
            lock(&self.0.sinks).arrive(*place, B::any(gradient.tensor()));
        }
    }
}
