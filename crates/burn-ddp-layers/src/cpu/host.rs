//! Flex's tensors as slices of f32, and back.

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Element, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::graph::Concrete;
use bytemuck::Pod;

use super::float::Float;
use super::matrix::Mat;

/// A tensor's values in row-major order. It copies only what is not of that type and contiguous already.
pub(crate) struct Host<T = f32>(FlexTensor, PhantomData<T>);

impl Host {
    pub(crate) fn new(tensor: impl Into<AnyTensor>) -> Self {
        Self::of(tensor)
    }
}

impl<T: Float> Host<T> {
    pub(crate) fn of(tensor: impl Into<AnyTensor>) -> Self {
        Self(packed(Flex::primitive(tensor.into().cast(T::dtype()))), PhantomData)
    }

    /// Its values to overwrite, which are copied first if another tensor shares them.
    pub(super) fn make_mut(&mut self) -> &mut [T] {
        if !self.0.is_unique() {
            self.0 = FlexTensor::from_data(TensorData::new(self.to_vec(), self.0.layout().shape().clone()));
        }
        let range = range(&self.0);
        &mut self.0.storage_mut()[range]
    }

    pub(super) fn into_tensor(self) -> AnyTensor {
        Flex::any(self.0)
    }
}

impl<T: Element + Pod> Deref for Host<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        values(&self.0)
    }
}

/// A matrix on the host. It is not copied if it is stored by rows or by columns.
pub(super) struct HostMatrix {
    stored: FlexTensor,
    pub(super) is_transposed: bool,
}

impl HostMatrix {
    /// In f32.
    pub(super) fn new(tensor: Tensor<2>) -> Self {
        Self::as_stored(AnyTensor::from(tensor).cast(DType::F32).typed())
    }

    /// In the type that it has.
    pub(super) fn as_stored(tensor: Tensor<2>) -> Self {
        let tensor = Flex::primitive(tensor.into());
        let transposed = tensor.transpose(0, 1);
        let is_transposed = !tensor.is_contiguous() && transposed.is_contiguous();
        Self { stored: packed(if is_transposed { transposed } else { tensor }), is_transposed }
    }

    pub(super) fn into_tensor(self) -> Tensor<2> {
        let stored = Flex::any(self.stored).typed();
        if self.is_transposed { stored.transpose() } else { stored }
    }

    /// As it lies in memory.
    pub(super) fn storage(&self) -> AnyTensor {
        Flex::any(self.stored.clone())
    }

    /// `T` must be its type.
    pub(super) fn view<T: Element + Pod>(&self) -> Mat<'_, T> {
        let shape: [usize; 2] = self.stored.layout().shape().dims();
        let stored = Mat::new(values(&self.stored), shape, shape[1]);
        if self.is_transposed { stored.transposed() } else { stored }
    }
}

fn packed(tensor: FlexTensor) -> FlexTensor {
    if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() }
}

fn range(tensor: &FlexTensor) -> Range<usize> {
    let layout = tensor.layout();
    layout.start_offset()..layout.start_offset() + layout.num_elements()
}

fn values<T: Element + Pod>(tensor: &FlexTensor) -> &[T] {
    if range(tensor).is_empty() { &[] } else { &tensor.storage()[range(tensor)] }
}

pub(crate) fn tensor(values: Vec<impl Float>, shape: &[usize]) -> AnyTensor {
    Flex::any(FlexTensor::from_data(TensorData::new(values, shape.to_vec())))
}

/// For a gradient, which takes its input's shape anyway.
pub(crate) fn flat(values: Vec<impl Float>) -> AnyTensor {
    let len = values.len();
    tensor(values, &[len])
}
