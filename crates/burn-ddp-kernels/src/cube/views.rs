//! A bucket's parameters as tensors of their own, in the layouts that a GPU's kernels want.

use burn::tensor::{DType, Shape, Tensor};

use super::buffer::{permuted, row_major, view};
use super::pack::{self, Target};
use super::{CubeTensor, allocate, queue, queue_strided};
use crate::AnyTensor;
use crate::arguments::Piece;

/// Burn's `slice` copies unless both ends are aligned. Only the start needs to be, and one launch copies all
/// the views that have no such start.
pub(crate) fn cut(flat: &Tensor<1>, views: Vec<(usize, Shape)>) -> Vec<AnyTensor> {
    if views.is_empty() {
        return Vec::new();
    }
    let outputs = views.iter().map(|(_, shape)| (shape.clone(), flat.dtype())).collect();
    let run = move |inputs: Vec<CubeTensor>| {
        let flat = inputs[0].clone();
        let is_aligned = |offset: usize| offset.is_multiple_of(alignment(&flat));
        let unaligned = views.iter().filter(|(offset, _)| !is_aligned(*offset));
        let parts = unaligned.map(|(offset, shape)| ((0, *offset), shape.clone())).collect();
        let mut copies = copy_aligned(inputs, parts).into_iter();
        let cut = |(offset, shape): &(usize, Shape)| {
            if is_aligned(*offset) {
                view(&flat, *offset, shape, &row_major(shape))
            } else {
                copies.next().expect("it was copied")
            }
        };
        views.iter().map(cut).collect()
    };
    let outputs = queue("burn_ddp_views", vec![flat.clone().into_dispatch()], outputs, run);
    outputs.into_iter().map(AnyTensor).collect()
}

/// Copies all weights of shape `[outputs, inputs, height, width]` in one launch. Otherwise each convolution would
/// copy its own.
pub(crate) fn store_channels_last(tensors: &mut [Option<AnyTensor>]) {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let would_move = |tensor: &&mut AnyTensor| {
            matches!(tensor.shape()[..], [outputs, inputs, height, width] if outputs > 0 && inputs > 1 && height * width > 1)
                && tensor.dtype() == dtype
                && crate::has_cube_kernels(&tensor.device())
        };
        let weights: Vec<_> = tensors.iter_mut().flatten().filter(would_move).collect();
        if weights.is_empty() {
            continue;
        }
        let inputs = weights.iter().map(|weight| weight.0.clone()).collect();
        let outputs = weights.iter().map(|weight| (weight.shape(), dtype)).collect();
        let run = |inputs: Vec<CubeTensor>| {
            let sources: Vec<_> = inputs.into_iter().map(|weight| permuted(weight, &[0, 2, 3, 1])).collect();
            let whole = |(index, source): (usize, &CubeTensor)| ((index, 0), source.meta.shape().clone());
            let parts = sources.iter().enumerate().map(whole).collect();
            copy_aligned(sources, parts).into_iter().map(|copy| permuted(copy, &[0, 3, 1, 2])).collect()
        };
        for (weight, copy) in
            weights.into_iter().zip(queue_strided("burn_ddp_channels_last", inputs, outputs, run))
        {
            weight.0 = copy;
        }
    }
}

/// The alignment that a tensor's start must have, in elements.
fn alignment(tensor: &CubeTensor) -> usize {
    tensor.client.properties().memory.alignment as usize / tensor.dtype.size()
}

/// Copies each part, which is a source with an offset in it and a shape, to an aligned place in one new buffer.
fn copy_aligned(sources: Vec<CubeTensor>, parts: Vec<((usize, usize), Shape)>) -> Vec<CubeTensor> {
    // The pack kernel computes in f32.
    if sources[0].dtype == DType::F64 {
        let copy = |((source, offset), shape): ((usize, usize), Shape)| {
            let range = offset..offset + shape.num_elements();
            let copy = burn_cubecl::kernel::slice(sources[source].clone(), std::slice::from_ref(&range));
            view(&copy, 0, &shape, &row_major(&shape))
        };
        return parts.into_iter().map(copy).collect();
    }
    if parts.is_empty() {
        return Vec::new();
    }
    let mut pieces = Vec::new();
    let mut places = Vec::new();
    let mut end = 0;
    for (from, shape) in &parts {
        let len = shape.num_elements();
        let room = len.max(1).next_multiple_of(alignment(&sources[0]));
        pieces.extend([Piece { from: Some(*from), len }, Piece { from: None, len: room - len }]);
        places.push(end);
        end += room;
    }
    let bucket = allocate(&sources[0], end, sources[0].dtype);
    pack::launch(sources, &pieces, Some(Target { bucket: &bucket, keep: 0.0, scale: 1.0 }));
    parts
        .iter()
        .zip(places)
        .map(|((_, shape), place)| view(&bucket, place, shape, &row_major(shape)))
        .collect()
}
