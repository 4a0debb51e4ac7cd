//! Many tensors as one flat buffer for each dtype, so that a few launches carry them into a graph and out of it.

use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::{Pack, Piece};

use crate::params::layout::CUBE_ALIGNMENT;

/// Where each tensor is.
#[derive(Clone, PartialEq)]
pub(super) struct Places {
    len: usize,
    /// For each buffer, its tensors' positions in the list, with their offsets and shapes.
    buffers: Vec<Vec<(usize, (usize, Shape))>>,
}

impl Places {
    pub(super) fn pack(tensors: &[Option<AnyTensor>]) -> (Self, Vec<Tensor<1>>) {
        let mut dtypes: Vec<DType> = Vec::new();
        for tensor in tensors.iter().flatten() {
            if !dtypes.contains(&tensor.dtype()) {
                dtypes.push(tensor.dtype());
            }
        }
        let pack = |dtype: DType| {
            let mut pack = Pack { sources: Vec::new(), pieces: Vec::new(), keep: 0.0, scale: 1.0 };
            let mut places = Vec::new();
            let mut end = 0;
            for (index, tensor) in tensors.iter().enumerate() {
                let Some(tensor) = tensor.as_ref().filter(|tensor| tensor.dtype() == dtype) else { continue };
                let len = tensor.elements();
                let room = len.max(1).next_multiple_of(CUBE_ALIGNMENT);
                pack.pieces.push(Piece { from: Some((pack.sources.len(), 0)), len });
                pack.pieces.push(Piece { from: None, len: room - len });
                pack.sources.push(tensor.clone());
                places.push((index, (end, tensor.shape())));
                end += room;
            }
            let device = pack.sources[0].device();
            (places, pack.run(None, dtype, &device).0)
        };
        let (buffers, flats) = dtypes.into_iter().map(pack).unzip();
        (Self { len: tensors.len(), buffers }, flats)
    }

    /// The number of buffers.
    pub(super) fn count(&self) -> usize {
        self.buffers.len()
    }

    /// The reverse of [`pack`](Self::pack), without a copy.
    pub(super) fn unpack(&self, flats: &[Tensor<1>]) -> Vec<Option<AnyTensor>> {
        let mut tensors = vec![None; self.len];
        for (places, flat) in self.buffers.iter().zip(flats) {
            let (indices, views): (Vec<_>, Vec<_>) = places.iter().cloned().unzip();
            for (index, view) in indices.into_iter().zip(AnyTensor::views(flat, views)) {
                tensors[index] = Some(view);
            }
        }
        tensors
    }
}
