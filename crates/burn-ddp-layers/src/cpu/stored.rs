//! The types that a product's right factor can be stored in. One in half precision is widened a block at a time, so
//! no f32 copy of a whole weight is ever made.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::buffer::Scratch;
use super::matrix::Mat;
use super::product::Panels;

pub(super) trait Widen: Copy + Sync {
    fn widen(self) -> f32;
}

impl Widen for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Widen for bf16 {
    /// Unlike the crate's conversion, this one has no branch for NaN.
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

pub(super) trait Stored: Copy + Sync {
    /// Fills `panels`, which have the shape of `block`.
    fn pack(block: Mat<Self>, panels: &mut Panels);
}

impl Stored for f32 {
    fn pack(block: Mat, panels: &mut Panels) {
        panels.put(0, block);
    }
}

impl Stored for bf16 {
    fn pack(block: Mat<Self>, panels: &mut Panels) {
        pack_widened(block, panels, |from, to| {
            to.iter_mut().zip(from).for_each(|(to, from)| *to = from.widen())
        });
    }
}

impl Stored for f16 {
    fn pack(block: Mat<Self>, panels: &mut Panels) {
        pack_widened(block, panels, <[f16]>::convert_to_f32_slice);
    }
}

/// `block` must be stored by rows or by columns.
fn pack_widened<T: Copy>(block: Mat<T>, panels: &mut Panels, widen: impl Fn(&[T], &mut [f32])) {
    if block.rows == 0 || block.cols == 0 {
        return;
    }
    let is_transposed = block.col_stride != 1;
    let stored = if is_transposed { block.transposed() } else { block };
    let mut values = Scratch::stale(stored.rows * stored.cols);
    for (row, to) in values.chunks_mut(stored.cols).enumerate() {
        widen(stored.row(row), to);
    }
    let widened = Mat::new(&values, [stored.rows, stored.cols], stored.cols);
    panels.put(0, if is_transposed { widened.transposed() } else { widened });
}
