//! Views of a buffer as the kernels want it. They copy only what no strides can describe.

use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, into_contiguous, permuted, runs, view};
use cubecl::prelude::*;

/// A matrix with a row for each position in the leading dimensions. A row's elements are next to each other.
pub(super) fn rows(tensor: CubeTensor) -> CubeTensor {
    let shape = tensor.meta.shape();
    let strides = tensor.meta.strides();
    let last = shape.len() - 1;
    let width = shape[last];
    let (count, pitch) = match runs(&shape[..last], &strides[..last])[..] {
        _ if width > 1 && strides[last] != 1 => return rows(into_contiguous(tensor)),
        [] => (1, width),
        [run] => run,
        _ => return rows(into_contiguous(tensor)),
    };
    view(&tensor, 0, &[count, width], &[pitch, 1])
}

/// The rows and the columns of a matrix.
pub(super) fn sizes(matrix: &CubeTensor) -> [usize; 2] {
    matrix.meta.shape().dims()
}

/// The vectors from one row of a matrix to the next.
pub(super) fn pitch(matrix: &CubeTensor, vector: usize) -> usize {
    matrix.meta.strides()[0] / vector
}

/// Where a matrix's vector number `at` lies.
#[cube]
pub(super) fn place(at: usize, vectors: usize, pitch: usize) -> usize {
    at / vectors * pitch + at % vectors
}

/// Some columns of a matrix.
pub(super) fn columns(matrix: &CubeTensor, start: usize, len: usize) -> CubeTensor {
    view(matrix, start, &[sizes(matrix)[0], len], matrix.meta.strides())
}

/// The same memory with its last two dimensions exchanged.
pub(super) fn transposed(tensor: &CubeTensor) -> CubeTensor {
    let rank = tensor.meta.shape().len();
    permuted(tensor.clone(), &Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2])))
}

/// An uninitialised buffer of the shape and dtype of `tensor`.
pub(super) fn allocate_like(tensor: &CubeTensor) -> CubeTensor {
    allocate_shaped(tensor, tensor.meta.shape(), tensor.dtype)
}

/// The same memory with its second dimension last.
pub(super) fn channels_last(tensor: CubeTensor) -> CubeTensor {
    let rank = tensor.meta.shape().len();
    permuted(tensor, &Vec::from_iter([0].into_iter().chain(2..rank).chain([1])))
}

/// The reverse of [`channels_last`].
pub(super) fn channels_second(tensor: CubeTensor) -> CubeTensor {
    let rank = tensor.meta.shape().len();
    permuted(tensor, &Vec::from_iter([0, rank - 1].into_iter().chain(1..rank - 1)))
}
