//! Collectives on tensors: their arguments and shapes. The transports move flat buffers.

use std::any::Any;

use burn::tensor::kind::{Autodiff, Numeric};
use burn::tensor::{Shape, Tensor};
use burn_ddp_launch::internal::{Call, Merger};

use crate::context::Count;
use crate::dead_end::DeadEnd;
use crate::op::{Op, even_cuts, part};
use crate::trace::Lane;
use crate::{Group, GroupError, Pending, Reduce};

const NO_GRADIENT: &str = "the loss depends on the result of one of `Group`'s collectives, through which no gradient \
    flows: call its form in `burn_ddp::differentiable`, or detach the tensor";

/// Each call returns at once. Results are on the input's device. No gradient flows through them, so a backward pass
/// that reaches the result for a tracked tensor is an error.
/// A tensor that nothing else refers to is reused for the result.
impl Group {
    /// Combines every rank's tensor, and gives all ranks the same bits.
    pub fn all_reduce<const D: usize, K: Numeric + Autodiff + 'static>(
        &self,
        tensor: Tensor<D, K>,
        reduce: Reduce,
    ) -> Pending<Tensor<D, K>> {
        let shape = tensor.shape();
        self.start(Op::AllReduce(reduce), tensor, &shape).map(|flat| flat.reshape(shape))
    }

    /// Gives every rank the tensor of `root`. The others pass one of the same shape and dtype.
    pub fn broadcast<const D: usize, K: Numeric + Autodiff + 'static>(
        &self,
        tensor: Tensor<D, K>,
        root: usize,
    ) -> Pending<Tensor<D, K>> {
        let shape = tensor.shape();
        let size = self.world_size();
        if root >= size {
            return refuse(format!("broadcast from rank {root}, but the world size is {size}"));
        }
        self.start(Op::Broadcast(root), tensor, &shape).map(|flat| flat.reshape(shape))
    }

    /// Joins the ranks' tensors, which have one shape, along the first dimension in rank order.
    pub fn all_gather<const D: usize, K: Numeric + Autodiff + 'static>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Pending<Tensor<D, K>> {
        let mut shape = tensor.shape();
        shape[0] *= self.world_size();
        let cuts = even_cuts(shape.num_elements(), self.world_size());
        self.start(Op::AllGather(cuts), tensor, &shape).map(|flat| flat.reshape(shape))
    }

    /// An [`all_gather`](Self::all_gather) of tensors whose first dimensions differ, and may be 0. It waits for the result.
    #[doc(alias = "gather_for_metrics")]
    pub fn all_gather_uneven<const D: usize, K: Numeric + Autodiff + 'static>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>, GroupError> {
        let mut shape = tensor.shape();
        let row: usize = shape[1..].iter().product();
        let mut cuts = vec![0];
        let mut rows = 0;
        for ranks_rows in self.exchange(&shape[0])? {
            rows += ranks_rows;
            cuts.push(rows * row);
        }
        shape[0] = rows;
        if shape.num_elements() == 0 {
            return Ok(Tensor::empty(shape, (&tensor.device(), tensor.dtype())));
        }
        self.start(Op::AllGather(cuts), tensor, &shape).map(|flat| flat.reshape(shape)).wait()
    }

    /// Combines every rank's tensor, cuts the result evenly along the first dimension, and gives
    /// each rank its part.
    pub fn reduce_scatter<const D: usize, K: Numeric + Autodiff + 'static>(
        &self,
        tensor: Tensor<D, K>,
        reduce: Reduce,
    ) -> Pending<Tensor<D, K>> {
        let mut shape = tensor.shape();
        let size = self.world_size();
        if !shape[0].is_multiple_of(size) {
            return refuse(format!("reduce_scatter cannot cut {} rows evenly among {size} ranks", shape[0]));
        }
        let cuts = even_cuts(shape.num_elements(), size);
        let own = part(&cuts, self.rank());
        let pending = self.start(Op::ReduceScatter(reduce, cuts), tensor, &shape);
        shape[0] /= size;
        pending.map(|flat| if own.is_empty() { flat } else { flat.slice(own) }.reshape(shape))
    }

    /// Sums `flat` so that its part between this rank's `cuts` holds the result.
    #[doc(hidden)]
    pub fn reduce_parts<K: Numeric + Autodiff + 'static>(
        &self,
        flat: Tensor<1, K>,
        cuts: Vec<usize>,
    ) -> Pending<Tensor<1, K>> {
        let shape = flat.shape();
        self.start(Op::ReduceScatter(Reduce::Sum, cuts), flat, &shape)
    }

    /// Joins parts of unequal sizes.
    #[doc(hidden)]
    pub fn gather_parts(&self, own: Tensor<1>, cuts: Vec<usize>) -> Pending<Tensor<1>> {
        assert_eq!(own.dims(), [part(&cuts, self.rank()).len()]);
        let shape = Shape::new([cuts[self.world_size()]]);
        self.start(Op::AllGather(cuts), own, &shape)
    }

    /// Gives `to` the tensor of `from`, over the link between them. Other ranks' results are undefined.
    #[doc(hidden)]
    pub fn send(&self, flat: Tensor<1>, from: usize, to: usize) -> Pending<Tensor<1>> {
        assert!(from != to && from.max(to) < self.world_size());
        let shape = flat.shape();
        self.start(Op::Send { from, to }, flat, &shape)
    }

    /// `shape` is the whole buffer's, which all ranks must agree on.
    fn start<const D: usize, K: Numeric + Autodiff + 'static>(
        &self,
        op: Op,
        tensor: Tensor<D, K>,
        shape: &Shape,
    ) -> Pending<Tensor<1, K>> {
        let tracked = (&tensor as &dyn Any).downcast_ref::<Tensor<D>>().filter(|float| float.is_tracked());
        let Some(dead_end) = tracked.map(DeadEnd::like) else {
            return self.start_untracked(op, tensor, shape);
        };
        self.start_untracked(op, tensor, shape).map(|mut result| {
            let float: &mut Tensor<1> =
                (&mut result as &mut dyn Any).downcast_mut().expect("it is of its input's kind");
            if let Some(marked) = dead_end.attach(float.clone(), NO_GRADIENT) {
                *float = marked;
            }
            result
        })
    }

    fn start_untracked<const D: usize, K: Numeric + Autodiff + 'static>(
        &self,
        op: Op,
        tensor: Tensor<D, K>,
        shape: &Shape,
    ) -> Pending<Tensor<1, K>> {
        let dtype = tensor.dtype();
        if !(dtype.is_float() || dtype.is_int() || dtype.is_uint()) {
            return refuse(format!("collectives take float and integer tensors, not {}", dtype.name()));
        }
        // Burn lets a program make such a tensor, and then leaves the result of an operation on it unwritten.
        if burn_ddp_kernels::lacks_dtype(&tensor.device(), dtype) {
            return refuse(format!(
                "this wgpu device has no {}: make the tensor in another dtype",
                dtype.name()
            ));
        }
        self.inner.context.count(Count::Collectives, 1);
        let len = tensor.shape().num_elements();
        let flat = tensor.without_autodiff().reshape(Shape::new([len]));
        let Some(session) = &self.inner.context.session else {
            return Pending::ready(Ok(flat));
        };
        if let Err(fault) = session.check() {
            return Pending::ready(Err(fault.into()));
        }
        let description = self.describe(op.describe(shape, dtype));
        let link = &self.inner.link;
        let needs_match = !link.compares_calls() && !self.is_vouched_for;
        let call = if needs_match {
            session.post(description, Vec::new(), Merger::CONCAT, self.timeout())
        } else {
            session.begin(description, self.timeout())
        };
        let unmatched = needs_match.then(|| call.clone());
        let started = Started { result: link.start(call, op, flat), unmatched, group: self.clone() };
        Pending::new(move || started.wait())
    }
}

/// A collective that keeps its group, and so its transport, alive.
struct Started<T> {
    result: Pending<T>,
    /// The call, if its result must wait until all ranks are known to have made it.
    unmatched: Option<Call>,
    group: Group,
}

impl<T: Send + 'static> Started<T> {
    fn wait(self) -> Result<T, GroupError> {
        let context = &self.group.inner.context;
        if let Some(call) = &self.unmatched {
            context.collect(call)?;
        }
        self.group.span(Lane::Waiting, "wait", || context.wait(|| self.result.wait()))
    }
}

fn refuse<T: Send + 'static>(reason: String) -> Pending<T> {
    Pending::ready(Err(GroupError::Argument(reason)))
}
