//! The way from Burn's run-time tensors to the autodiff graph of their backend.

use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Backend, BackendTensor, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind, Flex,
};
use burn_autodiff::Autodiff;

use crate::AnyTensor;

/// A tensor in the graph of `B`.
pub type Tracked<B> = FloatTensor<Autodiff<B>>;

/// A backend whose graph can be reached from Burn's run-time tensors.
pub trait Concrete: Backend {
    /// Its variant of the run-time tensor.
    fn wrap(tensor: BackendTensor<Self>) -> DispatchTensorKind;

    /// `None` for another backend's tensor, and for one in a graph.
    fn unwrap(kind: &DispatchTensorKind) -> Option<&BackendTensor<Self>>;

    /// `None` for another backend's tensor, and for one outside any graph.
    fn tracked(tensor: &DispatchTensor) -> Option<&Tracked<Self>> {
        let DispatchTensorKind::Autodiff(kind) = &tensor.kind else { return None };
        Self::unwrap(kind).map(BackendTensor::as_autodiff)
    }

    /// The reverse of `tracked`.
    fn from_tracked(tensor: Tracked<Self>, autodiff: DispatchAutodiffContext) -> DispatchTensor {
        let kind = DispatchTensorKind::Autodiff(Box::new(Self::wrap(BackendTensor::Autodiff(tensor))));
        DispatchTensor { kind, autodiff }
    }

    /// The tensor must be this backend's.
    fn primitive(tensor: AnyTensor) -> FloatTensor<Self> {
        Self::unwrap(&tensor.into_dispatch().kind).expect("a rank has one backend").as_float().clone()
    }

    /// The reverse of `primitive`.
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
#[cfg(feature = "cube")]
concrete!(burn::backend::Cube, Cube);

/// Evaluates `$body`, an `Option`, with each concrete backend as `B` until one gives `Some`.
#[macro_export]
macro_rules! first_backend {
    ($body:expr) => {{
        let found = {
            type B = burn::backend::Flex;
            $body
        };
        $crate::or_on_cube!(found, $body)
    }};
}

// A `cfg` inside `first_backend!` would ask about the features of the crate that uses it.
/// Part of `first_backend!`.
#[cfg(feature = "cube")]
#[macro_export]
macro_rules! or_on_cube {
    ($found:expr, $body:expr) => {
        $found.or_else(|| {
            type B = burn::backend::Cube;
            $body
        })
    };
}

/// Part of `first_backend!`.
#[cfg(not(feature = "cube"))]
#[macro_export]
macro_rules! or_on_cube {
    ($found:expr, $body:expr) => {
        $found
    };
}
