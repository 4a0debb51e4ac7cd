//! Puts a gathered weight in the graph so that the graph does not keep it: backward asks for it again.
//!
//! A frozen weight is put in the graph too. Burn recomputes only what it tracks, and would otherwise keep the
//! gathered weight.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn_autodiff::NodeId;
use burn_autodiff::checkpoint::strategy::BalancedCheckpointing;
use burn_autodiff::checkpoint::{base::Checkpointer, retro_forward::RetroForward, state::BackwardStates};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::first_backend;
use burn_ddp_kernels::graph::{Concrete, Tracked};

pub(crate) type Regather = Arc<dyn Fn() -> AnyTensor + Send + Sync>;

/// A node that holds `weight`, deeper than `hint`. `anchor` is any leaf that takes a gradient: Burn
/// recomputes only tracked nodes. With no `regather`, the graph keeps the weight.
pub(crate) fn attach(
    anchor: &DispatchTensor,
    hint: &DispatchTensor,
    weight: AnyTensor,
    regather: Option<Regather>,
) -> DispatchTensor {
    let attached = first_backend!(B::tracked(anchor).zip(B::tracked(hint)).map(|(leaf, hint)| {
        B::from_tracked(node::<B>(leaf, hint, weight.clone(), regather.clone()), anchor.autodiff)
    }));
    attached.expect("start-up checked the backend")
}

fn node<B: Concrete>(
    anchor: &Tracked<B>,
    hint: &Tracked<B>,
    weight: AnyTensor,
    regather: Option<Regather>,
) -> Tracked<B> {
    let prepared = Backward::<B, 2>::prepare::<BalancedCheckpointing>(Gather, [anchor.node(), hint.node()]);
    let prepared = match regather {
        Some(regather) => {
            let again = Again::<B>(regather, std::marker::PhantomData);
            prepared.memory_bound().retro_forward(again).parents([anchor])
        }
        None => prepared.compute_bound(),
    };
    prepared.stateless(B::primitive(weight))
}

#[derive(Debug)]
struct Gather;

impl<B: Concrete> Backward<B, 2> for Gather {
    type State = ();

    /// The tap has already taken this node's gradient.
    fn backward(self, _: Ops<(), 2>, _: &mut Gradients, _: &mut Checkpointer) {}
}

#[derive(derive_more::Debug)]
#[debug("Again")]
struct Again<B>(Regather, std::marker::PhantomData<B>);

impl<B: Concrete> RetroForward for Again<B> {
    fn forward(&self, states: &mut BackwardStates, node: NodeId) {
        states.save(node, B::primitive(self.0()));
    }
}
