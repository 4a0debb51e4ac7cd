//! An operation of one input, with a rule of the caller's for its gradient.

use crate::graph::Concrete;
use crate::{AnyTensor, first_backend};
use burn::backend::DispatchTensor;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, unary};

/// `output`, in the graph of `input`. `None` if that graph cannot be reached.
pub fn with_rule(
    input: &DispatchTensor,
    output: AnyTensor,
    rule: impl FnOnce(AnyTensor) -> AnyTensor + Send + 'static,
) -> Option<DispatchTensor> {
    let mut parts = Some((output, Rule(Box::new(rule))));
    first_backend!(B::tracked(input).and_then(|tracked| {
        let (output, rule) = parts.take()?;
        let prepared = Backward::<B, 1>::prepare::<NoCheckpointing>(rule, [tracked.node()]);
        Some(B::from_tracked(prepared.compute_bound().stateless(B::primitive(output)), input.autodiff))
    }))
}

#[derive(derive_more::Debug)]
#[debug("Rule")]
struct Rule(Box<dyn FnOnce(AnyTensor) -> AnyTensor + Send>);

impl<B: Concrete> Backward<B, 1> for Rule {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        unary::<B, _>(ops.parents, ops.node, gradients, |gradient| B::primitive(self.0(B::any(gradient))));
    }
}
