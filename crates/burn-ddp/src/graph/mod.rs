//! The operations that this crate adds to Burn's autodiff graph. They need a concrete backend.

pub(crate) mod gather;
mod ladder;
mod rows;
pub(crate) mod tap;

use burn::backend::DispatchTensor;
use burn_autodiff::NodeId;
use burn_ddp_support::first_backend;
use burn_ddp_support::graph::{Concrete, Tracked};

pub(crate) use self::ladder::Ladder;
pub(crate) use self::rows::{gather_rows, sum_gradients};

/// `None` outside autodiff, and on a backend whose graph cannot be reached.
pub(crate) fn node_id(tensor: &DispatchTensor) -> Option<NodeId> {
    first_backend!(B::tracked(tensor).map(|tensor| tensor.id()))
}

pub(crate) fn takes_gradient(tensor: &DispatchTensor) -> bool {
    use burn::backend::ops::FloatTensorOps;
    burn::backend::Dispatch::float_is_require_grad(tensor)
}
