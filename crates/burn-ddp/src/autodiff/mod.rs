//! The operations that this crate adds to Burn's autodiff graph. They need a concrete backend.

mod depth;
mod gather;
pub(crate) mod lost;
pub(crate) mod opaque;
pub(crate) mod recompute;
mod stall;
pub(crate) mod stand_in;
pub(crate) mod tap;

use burn::backend::DispatchTensor;
use burn_autodiff::NodeId;
use burn_ddp_kernels::first_backend;
use burn_ddp_kernels::graph::Concrete;

pub(crate) use self::depth::DepthHints;
pub(crate) use burn_ddp_kernels::rule::with_rule;

/// `None` outside autodiff, and on a backend whose graph cannot be reached.
pub(crate) fn node_id(tensor: &DispatchTensor) -> Option<NodeId> {
    first_backend!(B::tracked(tensor).map(|tensor| tensor.id()))
}

/// Whether a gradient would flow to `tensor`, or through it.
#[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
pub(crate) fn is_tracked(tensor: &DispatchTensor) -> bool {
    first_backend!(B::tracked(tensor).map(|tensor| tensor.is_tracked())).unwrap_or(false)
}

pub(crate) fn takes_gradient(tensor: &DispatchTensor) -> bool {
    use burn::backend::ops::FloatTensorOps;
    burn::backend::Dispatch::float_is_require_grad(tensor)
}
