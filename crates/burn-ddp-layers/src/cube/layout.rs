//! Views of a buffer as the kernels want it. They copy only what no strides can describe.

use burn::tensor::{DType, Shape};
use burn_ddp_kernels::cube::CubeTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, into_contiguous, permuted, runs, start, view};
use cubecl::prelude::*;
use cubecl::zspace::metadata::Metadata;

/// The widest load of a GPU's unit, in bytes. NVIDIA's libraries want addresses and pitches to be multiples of it.
const LOAD: usize = 16;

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

/// A contiguous tensor, or a copy of it, at an address that the widest loads can start from.
pub(super) fn aligned(tensor: CubeTensor) -> CubeTensor {
    if (start(&tensor) * tensor.dtype.size()).is_multiple_of(LOAD) {
        return tensor;
    }
    let len = tensor.meta.num_elements();
    let copy = allocate_like(&tensor);
    let [from, to] = [&tensor, &copy].map(|tensor| view(tensor, 0, &[1, len], &[len, 1]));
    super::join::copy(&[(from, to.clone())], &to);
    copy
}

/// The least pitch at which each row of `width` elements can start with the widest load, in any float type.
pub(super) fn padded_pitch(width: usize) -> usize {
    /// Narrower rows gain too little for what they would grow by.
    const NARROWEST: usize = 256;
    if width < NARROWEST { width } else { width.next_multiple_of(LOAD / 2) }
}

/// An uninitialised matrix with that pitch. Its buffer has the last row's padding too.
pub(super) fn allocate_padded(beside: &CubeTensor, [rows, width]: [usize; 2], dtype: DType) -> CubeTensor {
    let mut matrix = allocate_shaped(beside, &[rows, padded_pitch(width)], dtype);
    *matrix.meta = Metadata::new(Shape::new([rows, width]), [padded_pitch(width), 1]);
    matrix
}

/// A matrix with the padding of its rows as further columns, if it has such padding. Those hold any values.
pub(super) fn with_padding(matrix: &CubeTensor) -> Option<CubeTensor> {
    let [rows, width] = sizes(matrix);
    let pitch = padded_pitch(width);
    let is_padded = matrix.meta.strides()[..] == [pitch, 1]
        && matrix.handle.size_in_used() >= (rows * pitch * matrix.dtype.size()) as u64;
    is_padded.then(|| view(matrix, 0, &[rows, pitch], &[pitch, 1]))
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
