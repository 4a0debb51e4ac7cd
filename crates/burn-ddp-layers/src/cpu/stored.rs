//! The forms that a product's right factor can have. It is converted a block at a time, so no copy of a whole weight is
//! ever made.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::buffer::Scratch;
use super::float::Float;
use super::matrix::{Mat, ranges};
use super::pairs::RowPairs;
use super::product::Panels;
use super::simd::Isa;

pub(super) trait Factor: Copy + Sync {
    fn shape(self) -> [usize; 2];

    /// Fills `panels`, which have the shape of this block.
    fn pack(self, isa: Isa, rows: Range<usize>, cols: Range<usize>, panels: &mut Panels);
}

impl<T: Stored> Factor for Mat<'_, T> {
    fn shape(self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    fn pack(self, _: Isa, rows: Range<usize>, cols: Range<usize>, panels: &mut Panels) {
        T::pack(self.block(rows, cols), panels);
    }
}

impl Factor for RowPairs<'_> {
    fn shape(self) -> [usize; 2] {
        [self.terms.div_ceil(2), self.rows.cols]
    }

    fn pack(self, isa: Isa, rows: Range<usize>, cols: Range<usize>, panels: &mut Panels) {
        /// So many rows of pairs stay in the first-level cache.
        const AT_ONCE: usize = 8;
        let mut scratch = Scratch::stale(0);
        for part in ranges(rows.len(), AT_ONCE) {
            let own = rows.start + part.start..rows.start + part.end;
            panels.put(part.start, self.block(isa, own, cols.clone(), &mut scratch));
        }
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
