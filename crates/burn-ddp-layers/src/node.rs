//! Puts a fused layer into Burn's autodiff graph, as one node.
//!
//! Inputs that backward needs are checkpointed, never held. So the graph can drop a gathered weight, or
//! an activation on a checkpointing device, and make it again when it is asked for.

use burn::backend::{DispatchAutodiffContext, DispatchTensor};
use burn::module::Param;
use burn::tensor::{DType, Shape, Tensor};
use burn_autodiff::NodeId;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, OpsKind};
use burn_ddp_kernels::graph::{Concrete, Tracked};
use burn_ddp_kernels::{AnyTensor, first_backend};

use crate::provided;

/// One operand of a layer.
pub(crate) struct Input {
    tensor: DispatchTensor,
    /// The same, outside the graph.
    value: AnyTensor,
    wants_gradient: bool,
}

impl Input {
    pub(crate) fn new<const D: usize>(tensor: Tensor<D>) -> Self {
        Self {
            wants_gradient: tensor.is_tracked(),
            value: tensor.clone().into(),
            tensor: tensor.into_dispatch(),
        }
    }

    /// A parameter's value, apart from any LoRA adapter. A frozen one that the model does not hold is in the
    /// graph only so that it can be dropped, and wants no gradient.
    pub(crate) fn without_adapter<const D: usize>(param: &Param<Tensor<D>>) -> Self {
        match provided::parts(param) {
            (Some(provider), _) => {
                let weight = Tensor::<D>::from_dispatch(provider.provide(param.base().into_dispatch()));
                let input = Self::new(weight);
                Self { wants_gradient: input.wants_gradient && param.is_require_grad(), ..input }
            }
            (None, Some(_)) => Self::new(param.base()),
            (None, None) => Self::new(param.val()),
        }
    }

    pub(crate) fn value(&self) -> AnyTensor {
        self.value.clone()
    }

    pub(crate) fn typed<const D: usize>(&self) -> Tensor<D> {
        self.value().typed()
    }
}

/// Whether the graph of this tensor's backend can be reached.
pub(crate) fn can_attach<const D: usize>(tensor: &Tensor<D>) -> bool {
    let value = AnyTensor::from(tensor.clone()).into_dispatch();
    first_backend!(B::unwrap(&value.kind).map(drop)).is_some()
}

/// A layer's backward pass. It must give a gradient for at least each input that wants one.
type Rule<const N: usize> = Box<dyn FnOnce(AnyTensor, &mut Pass<N>) + Send>;

/// What a rule works with, besides the output's gradient. Inputs go by their positions.
pub(crate) struct Pass<'a, const N: usize> {
    kept: [Option<AnyTensor>; N],
    register: &'a mut dyn FnMut(usize, AnyTensor),
}

impl<const N: usize> Pass<'_, N> {
    pub(crate) fn optional(&mut self, index: usize) -> Option<AnyTensor> {
        self.kept[index].take()
    }

    pub(crate) fn take(&mut self, index: usize) -> AnyTensor {
        self.optional(index).expect("the forward pass kept this input")
    }

    /// Hands over an input's gradient, in any shape and dtype. A weight's can start to travel at once.
    pub(crate) fn give(&mut self, index: usize, gradient: impl Into<AnyTensor>) {
        (self.register)(index, gradient.into());
    }

    pub(crate) fn give_all<T: Into<AnyTensor>>(&mut self, gradients: [Option<T>; N]) {
        for (index, gradient) in gradients.into_iter().enumerate() {
            if let Some(gradient) = gradient {
                self.give(index, gradient);
            }
        }
    }
}

/// A layer's operands. The first is always there, and gives the output its dtype.
pub(crate) struct Node<const N: usize>([Option<Input>; N]);

impl<const N: usize> Node<N> {
    pub(crate) fn new(inputs: [Option<Input>; N]) -> Self {
        Self(inputs)
    }

    pub(crate) fn input(&self, index: usize) -> &Input {
        self.optional(index).expect("this operand is not optional")
    }

    pub(crate) fn optional(&self, index: usize) -> Option<&Input> {
        self.0[index].as_ref()
    }

    /// Which inputs take a gradient.
    pub(crate) fn wanted(&self) -> [bool; N] {
        self.0.each_ref().map(|input| input.as_ref().is_some_and(|input| input.wants_gradient))
    }

    /// The layer's result. `keep` says which inputs `rule` needs.
    pub(crate) fn finish<const D: usize>(
        self,
        output: impl Into<AnyTensor>,
        keep: [bool; N],
        rule: impl FnOnce(AnyTensor, &mut Pass<N>) + Send + 'static,
    ) -> Tensor<D> {
        let dtype = self.input(0).value.dtype();
        self.finish_as(output.into().cast(dtype), keep, rule)
    }

    /// As `finish`, but the output keeps its own dtype.
    pub(crate) fn finish_as<const D: usize>(
        self,
        output: AnyTensor,
        keep: [bool; N],
        rule: impl FnOnce(AnyTensor, &mut Pass<N>) + Send + 'static,
    ) -> Tensor<D> {
        Tensor::from_dispatch(self.attach(output, keep, Box::new(rule)))
    }

    /// A result of zeros that depends on no input, for a layer that has nothing to sum.
    pub(crate) fn zeros<const D: usize>(self, shape: &[usize], dtype: DType) -> Tensor<D> {
        let device = self.input(0).value.device();
        let zeros =
            move |len: usize, dtype: DType| AnyTensor::from(Tensor::<1>::zeros([len], (&device, dtype)));
        let inputs = self.0.each_ref().map(|input| input.as_ref().map(|input| input.value.elements()));
        let output = zeros(shape.iter().product(), dtype).reshape(shape);
        self.finish_as(output, [false; N], move |_, pass| {
            pass.give_all(inputs.map(|len| Some(zeros(len?, dtype))))
        })
    }

    /// As `finish_as`, for an output of any rank.
    pub(crate) fn attach(self, output: AnyTensor, keep: [bool; N], rule: Rule<N>) -> DispatchTensor {
        let contexts = self.0.iter().flatten().map(|input| input.tensor.autodiff);
        let context = contexts.fold(DispatchAutodiffContext::Disabled, DispatchAutodiffContext::merge);
        if context == DispatchAutodiffContext::Disabled {
            return output.into_dispatch();
        }
        let mut parts = Some((output, rule));
        let first = self.input(0).value().into_dispatch();
        let attached = first_backend!(
            B::unwrap(&first.kind)
                .and_then(|_| parts.take())
                .map(|(output, rule)| { B::from_tracked(self.register::<B>(output, keep, rule), context) })
        );
        attached.expect("an engine was chosen for this backend")
    }

    fn register<B: Concrete>(&self, output: AnyTensor, keep: [bool; N], rule: Rule<N>) -> Tracked<B> {
        // An operand from outside the graph is a constant, and so are all if none wants a gradient.
        let is_wanted = self.wanted().contains(&true);
        let track = |input: &Input| match B::tracked(&input.tensor) {
            Some(tracked) if is_wanted => tracked.clone(),
            _ => Tracked::<B>::new(B::primitive(input.value())),
        };
        let inputs = self.0.each_ref().map(|input| input.as_ref().map(track));
        // Burn wants a parent in every place, so the first stands in for a missing one.
        let parents = inputs
            .each_ref()
            .map(|input| input.as_ref().or(inputs[0].as_ref()).expect("a first input").node());
        let describe = |input: &Input| (input.value.shape(), input.value.dtype());
        let step = Step { rule, inputs: self.0.each_ref().map(|input| input.as_ref().map(describe)) };
        match Backward::<B, N>::prepare::<NoCheckpointing>(step, parents).compute_bound().stateful() {
            OpsKind::Tracked(mut prepared) => {
                let kept = std::array::from_fn(|index| {
                    if keep[index] { Some(prepared.checkpoint(inputs[index].as_ref()?)) } else { None }
                });
                prepared.finish(kept, B::primitive(output))
            }
            OpsKind::UnTracked(prepared) => prepared.finish(B::primitive(output)),
        }
    }
}

#[derive(derive_more::Debug)]
#[debug("FusedLayer")]
struct Step<const N: usize> {
    rule: Rule<N>,
    inputs: [Option<(Shape, DType)>; N],
}

impl<B: Concrete, const N: usize> Backward<B, N> for Step<N> {
    type State = [Option<NodeId>; N];

    fn backward(self, ops: Ops<Self::State, N>, gradients: &mut Gradients, checkpointer: &mut Checkpointer) {
        let gradient = B::any(gradients.consume::<B>(&ops.node));
        let kept = ops.state.map(|id| Some(B::any(checkpointer.retrieve_node_output(id?))));
        let mut register = |index: usize, gradient: AnyTensor| {
            if let (Some(parent), Some((shape, dtype))) = (&ops.parents[index], &self.inputs[index]) {
                gradients.register::<B>(parent.id, B::primitive(gradient.reshape(shape).cast(*dtype)));
            }
        };
        (self.rule)(gradient, &mut Pass { kept, register: &mut register });
    }
}
