//! Memory that the next block will need, fetched a few lines at a time while this one is multiplied.
//!
//! Packing and transposing otherwise wait for memory while the multipliers idle, and the other way round.

use crate::cpu::buffer::LINE;
use crate::cpu::matrix::{Mat, MatMut};
use crate::cpu::simd::Vector;

/// The inner loop fetches after this many steps, which every run of steps divides.
pub(super) const STEPS_PER_FETCH: usize = 24;
/// The multiplications in that many steps of a usual tile.
const WORK_PER_FETCH: usize = STEPS_PER_FETCH * 16 * 16;
/// More lines at once would stall the loop.
const MOST_AT_ONCE: usize = 12;

/// It only ever prefetches, so its addresses need not be valid.
#[derive(Default)]
pub(in crate::cpu) struct Ahead {
    lines: Vec<usize>,
    next: usize,
    at_once: usize,
}

impl Ahead {
    pub(in crate::cpu) fn clear(&mut self) {
        self.lines.clear();
        self.next = 0;
    }

    /// Only for a matrix that is stored by rows or by columns.
    pub(in crate::cpu) fn add(&mut self, matrix: Mat) {
        let stored = matrix.as_stored();
        self.add_rows(stored.values.as_ptr(), [stored.rows, stored.cols], stored.row_stride);
    }

    pub(in crate::cpu) fn add_mut(&mut self, mut matrix: MatMut) {
        let (start, stride) = matrix.raw();
        self.add_rows(start, matrix.shape(), stride);
    }

    fn add_rows(&mut self, start: *const f32, [rows, cols]: [usize; 2], stride: usize) {
        const BYTES: usize = LINE * size_of::<f32>();
        let (rows, cols) = if cols == stride { (1, rows * cols) } else { (rows, cols) };
        for row in 0..rows {
            let [first, end] = [0, cols].map(|col| start.wrapping_add(row * stride + col).addr());
            self.lines.extend((first / BYTES..end.div_ceil(BYTES)).map(|line| line * BYTES));
        }
    }

    /// Spreads what was added over this many multiplications.
    pub(in crate::cpu) fn pace(&mut self, work: usize) {
        self.at_once = (self.lines.len() * WORK_PER_FETCH).div_ceil(work.max(1)).min(MOST_AT_ONCE);
    }

    #[inline(always)]
    pub(super) fn fetch<V: Vector>(&mut self) {
        let end = self.lines.len().min(self.next + self.at_once);
        for line in self.lines.get(self.next..end).unwrap_or_default() {
            V::prefetch_far(std::ptr::without_provenance(*line));
        }
        self.next = end;
    }
}
