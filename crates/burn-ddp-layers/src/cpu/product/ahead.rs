//! Memory that the next block will need, fetched a few lines at a time while this one is multiplied.
//!
//! Packing and transposing otherwise wait for memory while the multipliers idle, and the other way round.

use crate::cpu::buffer::{LINE, Target};
use crate::cpu::matrix::{Mat, MatMut};
use crate::cpu::simd::Vector;

/// The inner loop fetches after this many steps, a number that the length of every run of steps divides.
pub(super) const STEPS_PER_FETCH: usize = 24;
/// The multiplications in that many steps of a usual tile.
const WORK_PER_FETCH: usize = STEPS_PER_FETCH * 16 * 20;
/// More lines at once would stall the loop.
const MOST_AT_ONCE: usize = 12;

const LINE_BYTES: usize = LINE * size_of::<f32>();

/// It only ever prefetches, so its addresses need not be valid.
#[derive(Default)]
pub(in crate::cpu) struct Ahead {
    /// What is still to be fetched. The last region is fetched first.
    regions: Vec<Region>,
    at_once: usize,
}

/// Rows of cache lines. Distances are in bytes.
struct Region {
    /// The next line, and the end of its row.
    at: usize,
    end: usize,
    /// The rows after this one.
    rows: usize,
    len: usize,
    stride: usize,
}

impl Ahead {
    pub(in crate::cpu) fn clear(&mut self) {
        self.regions.clear();
    }

    /// Only for a matrix whose columns are adjacent.
    pub(in crate::cpu) fn add<T>(&mut self, matrix: Mat<T>) {
        self.add_rows(matrix.values.as_ptr(), [matrix.rows, matrix.cols], matrix.row_stride);
    }

    pub(in crate::cpu) fn add_mut(&mut self, mut matrix: MatMut<impl Target>) {
        let (start, stride) = matrix.raw();
        self.add_rows(start, matrix.shape(), stride);
    }

    /// Moves everything so far one block to the right, as from one attention head to the next.
    pub(in crate::cpu) fn shift_right(&mut self) {
        for region in &mut self.regions {
            region.at = region.end / LINE_BYTES * LINE_BYTES;
            region.end += region.len;
        }
    }

    fn add_rows<T>(&mut self, start: *const T, [rows, cols]: [usize; 2], stride: usize) {
        let (rows, cols) = if cols == stride { (rows.min(1), rows * cols) } else { (rows, cols) };
        let [len, stride] = [cols, stride].map(|values| values * size_of::<T>());
        if let Some(rows) = rows.checked_sub(1) {
            let at = start.addr() / LINE_BYTES * LINE_BYTES;
            let end = start.addr() + len;
            self.regions.push(Region { at, end, rows, len, stride });
        }
    }

    /// Spreads what was added, in that order, over this many multiplications.
    pub(in crate::cpu) fn pace(&mut self, work: usize) {
        self.regions.reverse();
        let lines: usize =
            self.regions.iter().map(|region| (region.rows + 1) * (region.len / LINE_BYTES + 1)).sum();
        self.at_once = (lines * WORK_PER_FETCH).div_ceil(work.max(1)).min(MOST_AT_ONCE);
    }

    #[inline(always)]
    pub(super) fn fetch<V: Vector>(&mut self) {
        let Some(region) = self.regions.last_mut() else { return };
        for _ in 0..self.at_once {
            V::prefetch_far(std::ptr::without_provenance(region.at));
            region.at += LINE_BYTES;
            if region.at >= region.end {
                if region.rows == 0 {
                    self.regions.pop();
                    return;
                }
                region.rows -= 1;
                region.end += region.stride;
                region.at = (region.end - region.len) / LINE_BYTES * LINE_BYTES;
            }
        }
    }
}
