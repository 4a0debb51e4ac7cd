//! Matrix products: the blocking for the caches, and the split over threads.

use super::buffer::{Scratch, spread_stride};
use super::matrix::{self, Mat, MatMut, even_size, ranges};
use super::product::{Ahead, Gathered, Onto, Panels, WIDEST_PANEL};
use super::simd::{Isa, Name, vectorized};
use super::stored::Stored;
use super::threads;

/// A block of the right factor has at most this many values, which stay in the second-level cache.
const BLOCK: usize = DEPTH * 192;
/// Blocks are as deep as possible, because each further block of depth reads and writes the result again.
const DEPTH: usize = 768;
/// The rows of the left factor that meet the whole block before the next ones start.
const HEIGHT: usize = 12;
/// On many processors with only AVX2 a block overflows the second-level cache, so they read it less often.
const AVX2_HEIGHT: usize = 48;
/// The multiplications that are worth a thread.
const TASK_WORK: usize = 1 << 21;

/// Sets `c` to `onto + a · b`.
pub(super) fn matmul<T: Stored>(isa: Isa, a: Mat, b: Mat<T>, onto: Onto, c: MatMut) {
    // Read in place, each step of a transposed factor would touch another page.
    let by_rows = (a.col_stride > 1).then(|| copy_by_rows(isa, a));
    let a = by_rows.as_ref().map_or(a, |values| Mat::new(values, [a.rows, a.cols], spread_stride(a.cols)));

    let threads = threads::count().min(a.rows * a.cols * b.cols / TASK_WORK).max(1);
    let width = b.cols.div_ceil(threads).max(1).next_multiple_of(WIDEST_PANEL);
    let row_blocks = threads.div_ceil(b.cols.div_ceil(width).max(1));
    threads::for_each_with(
        c.into_blocks([a.rows.div_ceil(row_blocks), width]),
        || Multiplier { is_cold: true, ..Multiplier::new(isa) },
        |multiplier, (rows, cols, c)| {
            let onto = onto.columns(cols.clone());
            multiplier.run(a.block(rows, 0..a.cols), b.block(0..b.rows, cols), onto, c);
        },
    );
}

fn copy_by_rows(isa: Isa, from: Mat) -> Scratch {
    use matrix::copy;
    let stride = spread_stride(from.cols);
    let mut values = Scratch::stale(from.rows * stride);
    let blocks = MatMut::new(&mut values, [from.rows, from.cols], stride).into_blocks([1024, 128]);
    threads::for_each(blocks, |(rows, cols, to)| vectorized!(isa, copy(from.block(rows, cols), to)));
    values
}

/// Runs products on one thread, and reuses its packing memory from one to the next.
pub(super) struct Multiplier {
    panels: Panels,
    height: usize,
    rows: Vec<usize>,
    steps: Vec<usize>,
    /// Whether its operands are outside the cache, so that it must fetch them ahead itself.
    is_cold: bool,
    /// What to prefetch if the operands are not cold. The caller fills it.
    pub(super) ahead: Ahead,
}

impl Multiplier {
    /// For operands that are in cache.
    pub(super) fn new(isa: Isa) -> Self {
        Self {
            panels: Panels::new(isa, [0, 0]),
            height: if isa.name() == Name::Avx2 { AVX2_HEIGHT } else { HEIGHT },
            rows: Vec::new(),
            steps: Vec::new(),
            is_cold: false,
            ahead: Ahead::default(),
        }
    }

    /// Sets `c` to `onto + a · b`.
    pub(super) fn run<T: Stored>(&mut self, a: Mat, b: Mat<T>, onto: Onto, mut c: MatMut) {
        assert!(a.cols == b.rows && [a.rows, b.cols] == c.shape());
        self.rows.clear();
        self.rows.extend((0..a.rows).map(|row| row * a.row_stride));
        let depth = even_size(a.cols, DEPTH, 1);
        let width = BLOCK / depth.max(DEPTH / 4) / WIDEST_PANEL * WIDEST_PANEL;
        // A sum with no terms still has to be written.
        let depths = ranges(a.cols, depth).chain((a.cols == 0).then_some(0..0));
        let blocks =
            ranges(b.cols, width).flat_map(|cols| depths.clone().map(move |steps| (steps, cols.clone())));
        for (steps, cols) in blocks {
            self.steps.clear();
            self.steps.extend(steps.clone().map(|step| step * a.col_stride));
            self.panels.reshape([steps.len(), cols.len()]);
            T::pack(b.block(steps.clone(), cols.clone()), &mut self.panels);
            // SAFETY: these columns' depths come in order, and each writes all their rows.
            let onto = unsafe { onto.columns(cols.clone()).at_step(steps.start) };
            for rows in ranges(a.rows, self.height) {
                if self.is_cold {
                    let next_rows = rows.end..a.rows.min(rows.end + self.height);
                    self.ahead.clear();
                    self.ahead.add(a.block(next_rows.clone(), steps.clone()));
                    self.ahead.add_mut(c.block(next_rows, cols.clone()));
                    self.ahead.pace(rows.len() * steps.len() * cols.len());
                }
                let left = Gathered { values: a.values, rows: &self.rows[rows.clone()], steps: &self.steps };
                self.panels.multiply(left, 0, onto, c.block(rows, cols.clone()), &mut self.ahead);
            }
        }
    }
}
