//! The tensors that a replayed loss takes.

use burn::backend::DispatchTensor;
use burn::tensor::{Int, Tensor};

/// What a [`Replay`](crate::Replay)'s loss takes: a float or int tensor, or a tuple or an array of such.
pub trait ReplayInputs: Clone {
    /// Passes each tensor in turn through `change`, which must keep its kind and rank.
    #[doc(hidden)]
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self;
}

impl<const D: usize> ReplayInputs for Tensor<D> {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        Self::from_dispatch(change(self.into_dispatch()))
    }
}

impl<const D: usize> ReplayInputs for Tensor<D, Int> {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        Self::from_dispatch(change(self.into_dispatch()))
    }
}

impl<T: ReplayInputs, const N: usize> ReplayInputs for [T; N] {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        self.map(|part| part.map_tensors(change))
    }
}

impl<A: ReplayInputs, B: ReplayInputs> ReplayInputs for (A, B) {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        (self.0.map_tensors(change), self.1.map_tensors(change))
    }
}

impl<A: ReplayInputs, B: ReplayInputs, C: ReplayInputs> ReplayInputs for (A, B, C) {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        (self.0.map_tensors(change), self.1.map_tensors(change), self.2.map_tensors(change))
    }
}
