//! The operations that this crate adds to Burn's autodiff graph. They need a concrete backend.

pub(crate) mod gather;
mod ladder;
mod rows;
pub(crate) mod tap;

use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Backend, BackendTensor, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind, Flex,
};
use burn_autodiff::{Autodiff, NodeId};
use burn_ddp_support::AnyTensor;

pub(crate) use self::ladder::Ladder;
pub(crate) use self::rows::gather_rows;

type Tracked<B> = FloatTensor<Autodiff<B>>;

/// A backend whose graph can be reached from Burn's run-time tensors.
trait Concrete: Backend {
    fn wrap(tensor: BackendTensor<Self>) -> DispatchTensorKind;
    fn unwrap(kind: &DispatchTensorKind) -> Option<&BackendTensor<Self>>;

    fn tracked(tensor: &DispatchTensor) -> Option<&Tracked<Self>> {
        let DispatchTensorKind::Autodiff(kind) = &tensor.kind else { return None };
        Self::unwrap(kind).map(BackendTensor::as_autodiff)
    }

    fn from_tracked(tensor: Tracked<Self>, autodiff: DispatchAutodiffContext) -> DispatchTensor {
        let kind = DispatchTensorKind::Autodiff(Box::new(Self::wrap(BackendTensor::Autodiff(tensor))));
        DispatchTensor { kind, autodiff }
    }

    fn primitive(tensor: AnyTensor) -> FloatTensor<Self> {
        Self::unwrap(&tensor.into_dispatch().kind).expect("a rank has one backend").as_float().clone()
    }

    fn any(tensor: FloatTensor<Self>) -> AnyTensor {
        let kind = Self::wrap(BackendTensor::Float(tensor));
        AnyTensor::new(DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled })
    }
}

macro_rules! concrete {
    ($backend:ty, $variant:ident) => {
        impl Concrete for $backend {
            fn wrap(tensor: BackendTensor<Self>) -> DispatchTensorKind {
                DispatchTensorKind::$variant(tensor)
            }

            fn unwrap(kind: &DispatchTensorKind) -> Option<&BackendTensor<Self>> {
                if let DispatchTensorKind::$variant(tensor) = kind { Some(tensor) } else { None }
            }
        }
    };
}
concrete!(Flex, Flex);
#[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
concrete!(burn::backend::Cube, Cube);

/// Evaluates `$body`, an `Option`, with each concrete backend as `B` until one gives `Some`.
macro_rules! first_backend {
    ($body:expr) => {{
        let found = {
            type B = burn::backend::Flex;
            $body
        };
        #[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
        let found = found.or_else(|| {
            type B = burn::backend::Cube;
            $body
        });
        found
    }};
}
use first_backend;

/// `None` outside autodiff, and on a backend whose graph cannot be reached.
pub(crate) fn node_id(tensor: &DispatchTensor) -> Option<NodeId> {
    first_backend!(B::tracked(tensor).map(|tensor| tensor.id()))
}

pub(crate) fn takes_gradient(tensor: &DispatchTensor) -> bool {
    use burn::backend::ops::FloatTensorOps;
    burn::backend::Dispatch::float_is_require_grad(tensor)
}
