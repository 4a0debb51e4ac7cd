//! Reads and writes tensors a head at a time. They lie as `[batch, positions, heads, width]`, which is how projections
//! leave them.

use burn::tensor::Tensor;

use crate::cpu::buffer::{Scratch, Unwritten};
use crate::cpu::host::{self, Host};
use crate::cpu::matmul::Rounding;
use crate::cpu::matrix::{Mat, MatMut};
use crate::mask::QueryGroup;

/// A tensor of `[batch, heads, positions, width]`.
pub(super) struct Heads {
    values: Host,
    pub(super) shape: [usize; 4],
}

impl Heads {
    pub(super) fn new(tensor: Tensor<4>) -> Self {
        Self { shape: tensor.dims(), values: Host::new(tensor.swap_dims(1, 2)) }
    }

    pub(super) fn head(&self, sample: usize, head: usize) -> Mat<'_> {
        let [_, heads, positions, width] = self.shape;
        Mat::new(
            &self.values[(sample * positions * heads + head) * width..],
            [positions, width],
            heads * width,
        )
    }

    /// The keys of each of `groups`, less that group's first. That changes no softmax, and avoids the rounding error
    /// of a large mean. The other positions are not written.
    pub(super) fn centered<'a>(
        &self,
        sample: usize,
        head: usize,
        groups: &[QueryGroup],
        into: &'a mut [f32],
    ) -> Mat<'a> {
        let head = self.head(sample, head);
        for QueryGroup { keys, .. } in groups {
            for (position, to) in keys.clone().zip(into[keys.start * head.cols..].chunks_mut(head.cols)) {
                for ((to, value), first) in to.iter_mut().zip(head.row(position)).zip(head.row(keys.start)) {
                    *to = value - first;
                }
            }
        }
        Mat::new(into, [head.rows, head.cols], head.cols)
    }

    pub(super) fn scratch(&self) -> Scratch {
        Scratch::stale(self.shape[2] * self.shape[3])
    }
}

/// A result of `[batch, heads, positions, width]`, to be written a few heads at a time.
pub(super) struct Output {
    values: Unwritten,
    shape: [usize; 4],
}

impl Output {
    pub(super) fn new(shape: [usize; 4]) -> Self {
        Self { values: Unwritten::new(shape.iter().product()), shape }
    }

    /// Each sample's heads in groups of `size`.
    pub(super) fn groups(&mut self, size: usize) -> impl Iterator<Item = MatMut<'_>> {
        let [batch, heads, positions, width] = self.shape;
        let all = MatMut::new(&mut self.values, [batch * positions, heads * width], heads * width);
        all.into_blocks([positions, size * width]).map(|(_, _, group)| group)
    }

    /// # Safety
    /// Every head must have been written.
    pub(super) unsafe fn into_tensor(self) -> Tensor<4> {
        let [batch, heads, positions, width] = self.shape;
        // SAFETY: the caller vouches for it.
        let values = unsafe { self.values.assume_written() };
        host::tensor(values, &[batch, positions, heads, width]).typed().swap_dims(1, 2)
    }
}

/// A head is a short piece of each of many rows, which no hardware prefetcher follows. Only a short one
/// fits in the cache beside the current head, and a long one has enough arithmetic not to care.
pub(super) fn fetch_next_head(
    products: &mut Rounding,
    inputs: &[Mat],
    outputs: &mut [&mut MatMut],
    work: usize,
) {
    const SHORT: usize = 1 << 15;
    let ahead = &mut products.multiplier.ahead;
    ahead.clear();
    if inputs[0].rows * inputs[0].cols <= SHORT {
        inputs.iter().for_each(|input| ahead.add(*input));
        for output in outputs {
            let [rows, cols] = output.shape();
            ahead.add_mut(output.block(0..rows, 0..cols));
        }
        ahead.shift_right();
        ahead.pace(work);
    }
}
