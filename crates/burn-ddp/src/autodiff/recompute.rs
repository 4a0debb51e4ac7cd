//! Trades a block's activations for a second forward pass.
//!
//! The first pass builds no graph, and becomes one node. That node's backward runs the block again on new
//! leaves, in a graph of its own, since Burn holds the outer graph's lock by then. It then enters the leaves'
//! gradients under the nodes that they stand for.
//!
//! Both passes must draw the same random numbers. Burn's generator cannot be saved, so each block draws a seed.

use std::cell::Cell;
use std::panic::Location;

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Device, Tensor};
use burn_autodiff::NodeId;
use burn_ddp_kernels::AnyTensor;

use super::opaque::{Found, attach};
use super::{node_id, stall, takes_gradient, with_rule};
use crate::params::buffers_among;
use crate::params::walk::{self, AnyModel, Install, lift};
use crate::seed;

/// Which pass this thread is in. A weight's `val()` has no other way to know.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Ordinary,
    /// The first run of a recomputed block, in the forward pass.
    Untracked,
    /// The block's second run, during backward.
    Replay,
}

thread_local!(static PHASE: Cell<Phase> = const { Cell::new(Phase::Ordinary) });

impl Phase {
    pub(super) fn current() -> Self {
        PHASE.get()
    }

    fn during<T>(self, work: impl FnOnce() -> T) -> T {
        struct Back(Phase);
        impl Drop for Back {
            fn drop(&mut self) {
                PHASE.set(self.0);
            }
        }
        let _back = Back(PHASE.replace(self));
        work()
    }
}

/// `forward(block, inputs)`, which keeps only `inputs` for backward, and runs again there.
///
/// ```
/// # use burn::{nn::LinearConfig, tensor::{Device, Tensor}};
/// # let device = Device::flex().autodiff();
/// let blocks = [(); 3].map(|()| LinearConfig::new(4, 4).init(&device));
/// let mut x = Tensor::<2>::ones([8, 4], &device);
/// for block in &blocks {
///     x = burn_ddp::recompute(block, [x], |block, [x]| block.forward(x).tanh());
/// }
/// assert!(blocks[0].weight.grad(&x.sum().backward()).is_some());
/// ```
///
/// It works at every stage, and without a replica. Both runs draw the same random numbers and read the same
/// buffers, and buffers such as batch norm's move once. Outside autodiff it only calls `forward`.
///
/// # Panics
///
/// If the result depends on a tracked tensor that is neither in `block` nor among `inputs`. `forward` must not
/// compute with one at all: if it does so on the side, backward ends the process with an error.
#[track_caller]
#[doc(alias("checkpoint"))]
pub fn recompute<M: Module + 'static, const D: usize, const N: usize, const E: usize>(
    block: &M,
    inputs: [Tensor<D>; N],
    forward: impl Fn(&M, [Tensor<D>; N]) -> Tensor<E> + Send + 'static,
) -> Tensor<E> {
    let weights = block.tracked();
    let all = || inputs.iter().map(|input| input.clone().into_dispatch()).chain(weights.iter().cloned());
    let Some(any) = all().find(|tensor| node_id(tensor).is_some()) else { return forward(block, inputs) };
    let device = AnyTensor::new(any.clone()).device().without_autodiff();
    let tracked_inputs = inputs.iter().filter(|input| input.is_tracked());
    let tracked_inputs: Vec<_> = tracked_inputs.map(|input| input.clone().into_dispatch()).collect();
    let is_tracked = !tracked_inputs.is_empty() || weights.iter().any(takes_gradient);

    let replay = Replay {
        caller: Location::caller(),
        block: block.clone(),
        inputs: inputs.map(|input| (target_of(&input), input.set_require_grad(false))),
        buffers: buffers_of(block),
        // The generator's state cannot be saved, so both runs start a stream of their own.
        seed: seed::draw(&device),
    };
    device.seed(replay.seed);
    let untracked = block.clone().map(&mut NewLeaves(None));
    let phase = if Phase::current() == Phase::Replay { Phase::Replay } else { Phase::Untracked };
    let output = phase.during(|| forward(&untracked, replay.inputs.clone().map(|(_, input)| input)));
    assert!(
        !output.is_tracked(),
        "recompute: the result depends on a tracked tensor from outside the block: pass it among the inputs"
    );
    if !is_tracked {
        return output;
    }
    let anchor = lift(Tensor::<1>::empty([1], &device), any.autodiff).require_grad().into_dispatch();
    let rule = Box::new(move |gradient| replay.run(forward, gradient));
    Tensor::from_dispatch(attach(anchor, &tracked_inputs, output.into(), rule))
}

/// The node that takes the tensor's gradient, if any does.
fn target_of<const D: usize>(tensor: &Tensor<D>) -> Option<NodeId> {
    if tensor.is_tracked() { node_id(&tensor.clone().into_dispatch()) } else { None }
}

/// The buffers' values by position, with `None` for weights. Empty if there are no buffers.
fn buffers_of<M: Module>(block: &M) -> Vec<Option<AnyTensor>> {
    let are_buffers = buffers_among(block);
    if !are_buffers.contains(&true) {
        return Vec::new();
    }
    block.values().into_iter().zip(are_buffers).map(|(value, is_buffer)| is_buffer.then_some(value)).collect()
}

/// What the second run needs.
struct Replay<M, const D: usize, const N: usize> {
    caller: &'static Location<'static>,
    block: M,
    inputs: [(Option<NodeId>, Tensor<D>); N],
    /// The block's buffers as they were before its first run.
    buffers: Vec<Option<AnyTensor>>,
    seed: u64,
}

impl<M: Module, const D: usize, const N: usize> Replay<M, D, N> {
    fn run<const E: usize>(
        self,
        forward: impl Fn(&M, [Tensor<D>; N]) -> Tensor<E>,
        of_output: AnyTensor,
    ) -> Found {
        let device = of_output.device();
        let present = buffers_of(&self.block);
        let mut leaves = Vec::new();
        let block = self.block.clone().map(&mut NewLeaves(Some(&mut leaves)));
        let inputs = self.inputs.clone().map(|(target, input)| match target {
            Some(target) => (Some(target), input.require_grad()),
            None => (None, input),
        });

        self.write_buffers(&self.buffers);
        device.seed(self.seed);
        let again = || Phase::Replay.during(|| forward(&block, inputs.clone().map(|(_, input)| input)));
        let output = stall::watch(self.caller, device == Device::flex(), again);
        // Going on from here would repeat the numbers that followed the first run.
        device.seed(seed::scramble(self.seed));
        self.write_buffers(&present);

        let mut gradients = output.is_tracked().then(|| {
            let scalar = Tensor::<1>::zeros([1], &device).into();
            let root = with_rule(&output.into_dispatch(), scalar, move |_| of_output);
            Tensor::<1>::from_dispatch(root.expect("the first run reached this graph")).backward()
        });
        let mut found = Found::new();
        for (target, take) in leaves.into_iter().rev() {
            found.extend(gradients.as_mut().and_then(take).map(|gradient| (target, gradient)));
        }
        for (target, input) in inputs.into_iter().filter_map(|(target, input)| Some((target?, input))) {
            // Burn expects a gradient for every parent.
            let gradient = gradients.as_mut().and_then(|gradients| input.grad_remove(gradients));
            found.push((target, gradient.unwrap_or_else(|| input.without_autodiff().zeros_like()).into()));
        }
        found
    }

    fn write_buffers(&self, values: &[Option<AnyTensor>]) {
        if !values.is_empty() {
            // An update that Burn still holds back would later overwrite what is written here.
            self.block.valid();
            walk::replace(self.block.clone(), Install::AsBefore, values);
        }
    }
}

/// Removes a leaf's gradient.
type Take = Box<dyn FnOnce(&mut burn::tensor::Gradients) -> Option<AnyTensor>>;

/// Detaches a block's weights from the graph. If it has a list, each trainable weight becomes a new leaf and is
/// added to the list.
struct NewLeaves<'a>(Option<&'a mut Vec<(NodeId, Take)>>);

impl ModuleMapper for NewLeaves<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(target) = target_of(&param.base()).filter(|_| param.is_require_grad()) else { return param };
        param.map(|weight| {
            let constant = weight.set_require_grad(false);
            let Some(leaves) = &mut self.0 else { return constant };
            let leaf = constant.require_grad();
            let own = leaf.clone();
            leaves.push((target, Box::new(move |gradients| own.grad_remove(gradients).map(AnyTensor::from))));
            leaf
        })
    }
}
