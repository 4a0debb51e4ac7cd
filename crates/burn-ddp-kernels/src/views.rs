//! Cuts a flat bucket into its parameters.

use burn::tensor::{Shape, Tensor};

use crate::AnyTensor;

impl AnyTensor {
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
