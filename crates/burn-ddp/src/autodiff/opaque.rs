//! A node that stands for a whole computation, and gives gradients to any nodes that it names.

use burn::backend::DispatchTensor;
use burn_autodiff::NodeId;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};
use burn_ddp_kernels::graph::Concrete;
use burn_ddp_kernels::{AnyTensor, first_backend};

/// Gradients, with the nodes of the outer graph that they are for.
pub(crate) type Found = Vec<(NodeId, AnyTensor)>;

/// Puts `output` in the graph, deeper than all `inputs`. `anchor` is a leaf that takes a gradient, so that the node
/// is tracked.
pub(crate) fn attach(
    anchor: DispatchTensor,
    inputs: &[DispatchTensor],
    output: AnyTensor,
    rule: Box<dyn FnOnce(AnyTensor) -> Found + Send>,
) -> DispatchTensor {
    let mut parts = Some((output, Step(rule)));
    let attached = first_backend!(B::tracked(&anchor).and_then(|leaf| {
        let (output, step) = parts.take()?;
        // A node's number of parents is a constant, so they are joined one by one.
        let joined = inputs.iter().filter_map(B::tracked).fold(leaf.clone(), |joined, input| {
            let prepared = Backward::<B, 2>::prepare::<NoCheckpointing>(Join, [joined.node(), input.node()]);
            prepared.compute_bound().stateless(leaf.primitive().clone())
        });
        let prepared = Backward::<B, 1>::prepare::<NoCheckpointing>(step, [joined.node()]);
        Some(B::from_tracked(prepared.compute_bound().stateless(B::primitive(output)), anchor.autodiff))
    }));
    attached.expect("the graph was reached before")
}

#[derive(Debug)]
struct Join;

impl<B: Concrete> Backward<B, 2> for Join {
    type State = ();

    /// The node's own rule has given the inputs their gradients.
    fn backward(self, _: Ops<(), 2>, _: &mut Gradients, _: &mut Checkpointer) {}
}

#[derive(derive_more::Debug)]
#[debug("Opaque")]
struct Step(Box<dyn FnOnce(AnyTensor) -> Found + Send>);

impl<B: Concrete> Backward<B, 1> for Step {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        for (target, gradient) in self.0(B::any(gradients.consume::<B>(&ops.node))) {
            gradients.register::<B>(target, B::primitive(gradient));
        }
    }
}
