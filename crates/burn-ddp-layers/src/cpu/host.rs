//! Flex's tensors as slices of f32, and back.

use std::ops::{Deref, Range};

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::graph::Concrete;

use super::matrix::Mat;

/// A tensor's values in row-major order. It copies only what is not f32 and contiguous already.
pub(crate) struct Host(FlexTensor);

impl Host {
    pub(crate) fn new(tensor: impl Into<AnyTensor>) -> Self {
        Self::packed(widened(tensor.into()))
    }

    fn packed(tensor: FlexTensor) -> Self {
        Self(if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() })
    }

    fn range(&self) -> Range<usize> {
        let layout = self.0.layout();
        layout.start_offset()..layout.start_offset() + layout.num_elements()
    }

    /// Its values to overwrite, which are copied first if another tensor shares them.
    pub(super) fn make_mut(&mut self) -> &mut [f32] {
        if !self.0.is_unique() {
            self.0 = FlexTensor::from_data(TensorData::new(self.to_vec(), self.0.layout().shape().clone()));
        }
        let range = self.range();
        &mut self.0.storage_mut()[range]
    }

    pub(super) fn into_tensor(self) -> AnyTensor {
        Flex::any(self.0)
    }
}

impl Deref for Host {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        if self.range().is_empty() { &[] } else { &self.0.storage()[self.range()] }
    }
}

/// A matrix on the host. It is not copied if it is stored by rows or by columns.
pub(super) struct HostMatrix {
    values: Host,
    stored: [usize; 2],
    pub(super) is_transposed: bool,
}

impl HostMatrix {
    pub(super) fn new(tensor: impl Into<AnyTensor>) -> Self {
        let tensor = widened(tensor.into());
        let transposed = tensor.transpose(0, 1);
        let is_transposed = !tensor.is_contiguous() && transposed.is_contiguous();
        let stored = if is_transposed { transposed } else { tensor };
        Self { stored: stored.layout().shape().dims(), values: Host::packed(stored), is_transposed }
    }

    pub(super) fn into_tensor(self) -> Tensor<2> {
        let stored = self.values.into_tensor().typed();
        if self.is_transposed { stored.transpose() } else { stored }
    }

    pub(super) fn view(&self) -> Mat<'_> {
        let stored = Mat::new(&self.values, self.stored, self.stored[1]);
        if self.is_transposed { stored.transposed() } else { stored }
    }
}

fn widened(tensor: AnyTensor) -> FlexTensor {
    Flex::primitive(tensor.cast(DType::F32))
}

pub(crate) fn tensor(values: Vec<f32>, shape: &[usize]) -> AnyTensor {
    Flex::any(FlexTensor::from_data(TensorData::new(values, shape.to_vec())))
}
