//! A float tensor whose number of dimensions is known only at run time.

use std::ops::Range;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Shape, Tensor, TensorData};

/// A float tensor of any rank, outside the autodiff graph.
#[derive(Debug, Clone)]
pub struct AnyTensor(pub(crate) DispatchTensor);

impl<const D: usize> From<Tensor<D>> for AnyTensor {
    fn from(tensor: Tensor<D>) -> Self {
        Self(tensor.without_autodiff().into_dispatch())
    }
}

impl AnyTensor {
    /// Wraps a backend's float tensor.
    pub fn new(tensor: DispatchTensor) -> Self {
        Self(tensor)
    }

    /// Puts `data` on `device`, keeping its dtype.
    pub fn from_data(data: TensorData, device: &Device) -> Self {
        let (bytes, shape, dtype) = data.into_parts();
        let flat = TensorData::from_bytes(bytes, [shape.num_elements()], dtype);
        Self::from(Tensor::<1>::from_data(flat, (device, dtype))).reshape(&shape)
    }

    /// The backend's tensor.
    pub fn into_dispatch(self) -> DispatchTensor {
        self.0
    }

    /// The tensor with its rank in its type. `D` must be that rank.
    pub fn typed<const D: usize>(self) -> Tensor<D> {
        debug_assert_eq!(self.0.rank(), D);
        Tensor::from_dispatch(self.0)
    }

    /// Its elements in row-major order.
    pub fn flat(self) -> Tensor<1> {
        let len = self.elements();
        self.reshape(&[len]).typed()
    }

    /// The same elements in another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        if *self.0.shape() == *shape {
            return self;
        }
        Self(Dispatch::float_reshape(self.0, Shape::from(shape)))
    }

    /// Broadcasts a tensor of one element to `shape`, without a copy.
    pub fn spread(self, shape: &[usize]) -> Self {
        Self(Dispatch::float_expand(self.reshape(&vec![1; shape.len()]).0, Shape::from(shape)))
    }

    /// Its values as they are now, on the host.
    pub fn into_data(self) -> Result<TensorData, String> {
        let shape = self.shape();
        let (bytes, _, dtype) = crate::reading::now(self.flat())?.into_parts();
        Ok(TensorData::from_bytes(bytes, shape, dtype))
    }

    /// The same values in another dtype.
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self;
        }
        crate::cpu::cast::cast(&self, dtype)
            .unwrap_or_else(|| Self(Dispatch::float_cast(self.0, dtype.into())))
    }

    /// The element-wise sum.
    pub fn plus(self, other: Self) -> Self {
        Self(Dispatch::float_add(self.0, other.0))
    }

    /// Its shape.
    pub fn shape(&self) -> Shape {
        self.0.shape()
    }

    /// Its number of elements.
    pub fn elements(&self) -> usize {
        self.0.shape().num_elements()
    }

    /// Its dtype.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// Its device.
    pub fn device(&self) -> Device {
        Device::new(self.0.device())
    }

    /// A slice of `flat`. `range` may be empty, or cover all of it.
    pub fn section(flat: &Tensor<1>, range: Range<usize>) -> Tensor<1> {
        match range.len() {
            0 => Tensor::empty([0], (&flat.device(), flat.dtype())),
            len if len == flat.dims()[0] => flat.clone(),
            _ => flat.clone().slice(range),
        }
    }

    /// Cuts `flat` into tensors of the given offsets and shapes, which share its memory where the
    /// backend allows.
    pub fn views(flat: &Tensor<1>, views: Vec<(usize, Shape)>) -> Vec<Self> {
        #[cfg(feature = "cube")]
        if crate::has_cube_kernels(&flat.device()) {
            return crate::cube::views::cut(flat, views);
        }
        let view = |(offset, shape): (usize, Shape)| {
            Self::from(Self::section(flat, offset..offset + shape.num_elements())).reshape(&shape)
        };
        views.into_iter().map(view).collect()
    }

    /// Stores the convolution weights among `tensors` with their channels last, where the device's kernels
    /// want that. Their shapes and values stay the same.
    #[cfg_attr(not(feature = "cube"), allow(unused_variables))]
    pub fn store_channels_last(tensors: &mut [Option<Self>]) {
        #[cfg(feature = "cube")]
        crate::cube::views::store_channels_last(tensors);
    }
}

/// Gives each of `targets`, and every clone of it, the values of its source. Only a GPU's tensors can change so.
#[cfg_attr(not(feature = "cube"), expect(unused_variables))]
pub fn overwrite(sources: Vec<AnyTensor>, targets: Vec<AnyTensor>) {
    assert!(targets.iter().all(|target| crate::has_cube_kernels(&target.device())));
    #[cfg(feature = "cube")]
    if !targets.is_empty() {
        let [sources, targets] =
            [sources, targets].map(|all| all.into_iter().map(AnyTensor::into_dispatch).collect());
        crate::cube::overwrite(sources, targets);
    }
}
