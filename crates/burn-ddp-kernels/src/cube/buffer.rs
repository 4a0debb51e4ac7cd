//! Device buffers inside an operation: new ones, views of them, and how widely a kernel can read them.

use burn::tensor::{DType, Shape};
pub use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use cubecl::prelude::*;
use cubecl::zspace::metadata::Metadata;

use super::CubeTensor;

/// The widest load that a GPU's unit has.
const VECTOR_BYTES: usize = 16;

/// An uninitialised flat buffer on the device of `beside`.
pub fn allocate(beside: &CubeTensor, len: usize, dtype: DType) -> CubeTensor {
    allocate_shaped(beside, &[len], dtype)
}

/// The same in row-major order, with no padding after its rows.
pub fn allocate_shaped(beside: &CubeTensor, shape: &[usize], dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(beside.client.clone(), beside.device.clone(), Shape::from(shape), dtype)
}

/// A buffer that a kernel may overwrite.
pub fn exclusive(tensor: CubeTensor) -> CubeTensor {
    if tensor.can_mut() { tensor } else { into_contiguous(tensor.copy()) }
}

/// Copies between two tensors of one shape, whatever their strides.
pub fn copy(source: &CubeTensor, target: &CubeTensor) {
    let [from, to] = [source, target].map(|tensor| tensor.clone().binding());
    cubecl::std::tensor::copy_into(&source.client, from, to, super::element(source.dtype));
}

/// A tensor's memory as a flat kernel argument, from its first element to its last.
pub fn flat_arg(tensor: &CubeTensor) -> BufferArg {
    let len = span(tensor.meta.shape(), tensor.meta.strides());
    assert!(u32::try_from(len).is_ok(), "a tensor of {len} elements is past the kernels' limit of 2^32");
    let binding = TensorBinding {
        handle: tensor.handle.clone().binding(),
        strides: [1].into(),
        shape: [len].into(),
        tiling: Default::default(),
    };
    binding.into_buffer_arg()
}

fn span(shape: &[usize], strides: &[usize]) -> usize {
    if shape.contains(&0) {
        return 0;
    }
    1 + shape.iter().zip(strides).map(|(len, stride)| (len - 1) * stride).sum::<usize>()
}

/// The memory of `tensor` from element `offset` on, under another shape and other strides.
pub fn view(tensor: &CubeTensor, offset: usize, shape: &[usize], strides: &[usize]) -> CubeTensor {
    let [start, len] = [offset, span(shape, strides)].map(|len| (len * tensor.dtype.size()) as u64);
    let spare = tensor.handle.size_in_used().checked_sub(start + len).expect("a view lies within its buffer");
    let handle = tensor.handle.clone().offset_start(start).offset_end(spare);
    let meta = Metadata::new(Shape::from(shape), strides);
    CubeTensor::new(tensor.client.clone(), handle, meta, tensor.device.clone(), tensor.dtype)
}

/// The strides of row-major order.
pub fn row_major(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// The same memory, with its dimensions in this `order`.
pub fn permuted(tensor: CubeTensor, order: &[usize]) -> CubeTensor {
    burn_cubecl::ops::permute(tensor, order)
}

/// Sizes with their strides, outermost first. Dimensions that are adjacent in memory are joined, and those of size
/// 1 are left out.
pub fn runs(shape: &[usize], strides: &[usize]) -> Vec<(usize, usize)> {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for (&len, &stride) in shape.iter().zip(strides).filter(|(len, _)| **len != 1) {
        match runs.last_mut() {
            Some(outer) if outer.1 == len * stride => *outer = (outer.0 * len, stride),
            _ => runs.push((len, stride)),
        }
    }
    runs
}

/// A tensor's offset in its allocation, in elements. The allocation itself is aligned for any load.
pub fn start(tensor: &CubeTensor) -> usize {
    tensor.handle.offset_start.unwrap_or(0) as usize / tensor.dtype.size()
}

/// The most elements in a vector that divides all of `counts`.
pub fn widest_vector(dtype: DType, counts: impl IntoIterator<Item = usize>) -> usize {
    let bits = counts.into_iter().fold(VECTOR_BYTES / dtype.size(), |bits, count| bits | count);
    1 << bits.trailing_zeros()
}

/// The most elements in a vector of the device's compiler, as a power of two.
pub fn longest_vector(client: &Client) -> usize {
    1 << client.properties().hardware.max_vector_size.ilog2()
}

/// The most elements that a kernel can take at once along the last dimension of all `tensors`.
/// The first one's dtype sets the limit.
pub fn vector_size<'a>(tensors: impl IntoIterator<Item = &'a CubeTensor>) -> usize {
    let mut tensors = tensors.into_iter().peekable();
    let first = tensors.peek().expect("there is a tensor");
    let dtype = first.dtype;
    let mut counts = vec![longest_vector(&first.client)];
    for tensor in tensors {
        let mut dimensions = tensor.meta.shape().iter().zip(tensor.meta.strides().iter()).rev();
        let (&width, &step) = dimensions.next().expect("a tensor has a dimension");
        counts.extend([start(tensor), if step == 1 { width } else { 1 }]);
        counts.extend(dimensions.filter(|(len, _)| **len > 1).map(|(_, stride)| *stride));
    }
    widest_vector(dtype, counts)
}
