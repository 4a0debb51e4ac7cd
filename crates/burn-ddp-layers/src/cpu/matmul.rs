//! Matrix products: the blocking for the caches, and the split over threads.

use std::ops::Range;

use super::buffer::{Scratch, Slot, spread_stride};
use super::float::Float;
use super::matrix::{Mat, MatMut, copy, even_size, ranges};
use super::pairs;
use super::product::{Ahead, Gathered, Onto, Panels, WIDEST_PANEL};
use super::simd::{Isa, Name, vectorized};
use super::stored::Factor;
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
pub(super) fn matmul(isa: Isa, a: Mat, b: impl Factor, onto: Onto, c: MatMut<Slot<impl Float>>) {
    // Read in place, each step of a transposed factor would touch another page.
    let by_rows = (a.col_stride > 1).then(|| copy_by_rows(isa, a));
    let a = by_rows.as_ref().map_or(a, |values| Mat::new(values, [a.rows, a.cols], spread_stride(a.cols)));

    let [_, cols] = b.shape();
    assert_eq!([a.rows, cols], c.shape());
    let threads = threads::count().min(a.rows * a.cols * cols / TASK_WORK).max(1);
    let width = cols.div_ceil(threads).max(1).next_multiple_of(WIDEST_PANEL);
    let row_blocks = threads.div_ceil(cols.div_ceil(width).max(1));
    threads::for_each_with(
        c.into_blocks([a.rows.div_ceil(row_blocks), width]),
        || Multiplier { is_cold: true, ..Multiplier::new(isa) },
        |multiplier, (rows, cols, c)| {
            let onto = onto.columns(cols.clone());
            multiplier.run(a.block(rows, 0..a.cols), b, cols, onto, c);
        },
    );
}

fn copy_by_rows(isa: Isa, from: Mat) -> Scratch {
    let stride = spread_stride(from.cols);
    let mut values = Scratch::stale(from.rows * stride);
    let blocks = MatMut::new(&mut values, [from.rows, from.cols], stride).into_blocks([1024, 128]);
    threads::for_each(blocks, |(rows, cols, to)| vectorized!(isa, copy(from.block(rows, cols), to)));
    values
}

/// Runs products on one thread, and reuses its packing memory from one to the next.
pub(super) struct Multiplier {
    isa: Isa,
    panels: Panels,
    height: usize,
    rows: Vec<usize>,
    steps: Vec<usize>,
    /// The sums of a result in bf16, until they are complete.
    sums: Scratch,
    /// Whether its operands are outside the cache, so that it must fetch them ahead itself.
    is_cold: bool,
    /// What to prefetch if the operands are not cold. The caller fills it.
    pub(super) ahead: Ahead,
}

impl Multiplier {
    /// For operands that are in cache.
    fn new(isa: Isa) -> Self {
        Self {
            isa,
            panels: Panels::new(isa, [0, 0]),
            height: if isa.name() == Name::Avx2 { AVX2_HEIGHT } else { HEIGHT },
            rows: Vec::new(),
            steps: Vec::new(),
            sums: Scratch::stale(0),
            is_cold: false,
            ahead: Ahead::default(),
        }
    }

    /// Sets `c` to `onto` plus `a` times these columns of `b`.
    fn run(
        &mut self,
        a: Mat,
        b: impl Factor,
        of_b: Range<usize>,
        onto: Onto,
        mut c: MatMut<Slot<impl Float>>,
    ) {
        assert!(a.cols == b.shape()[0] && [a.rows, of_b.len()] == c.shape());
        assert!(c.in_f32().is_some() || !matches!(onto, Onto::Result(_)));
        self.rows.clear();
        self.rows.extend((0..a.rows).map(|row| row * a.row_stride));
        let depth = even_size(a.cols, DEPTH, 1);
        let width = BLOCK / depth.max(DEPTH / 4) / WIDEST_PANEL * WIDEST_PANEL;
        // A sum with no terms still has to be written.
        let depths = ranges(a.cols, depth).chain((a.cols == 0).then_some(0..0));
        let blocks =
            ranges(of_b.len(), width).flat_map(|cols| depths.clone().map(move |steps| (steps, cols.clone())));
        for (steps, cols) in blocks {
            self.steps.clear();
            self.steps.extend(steps.clone().map(|step| step * a.col_stride));
            self.panels.reshape([steps.len(), cols.len()]);
            b.pack(self.isa, steps.clone(), of_b.start + cols.start..of_b.start + cols.end, &mut self.panels);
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
                let mut c = c.block(rows.clone(), cols.clone());
                if let Some(c) = c.in_f32() {
                    self.panels.multiply(left, 0, onto, c, &mut self.ahead);
                    continue;
                }
                // Only a sum of several depths needs a place for every row.
                let (first, count) = if depth < a.cols { (rows.start, a.rows) } else { (0, self.height) };
                let sums = &mut self.sums.room(count * cols.len())[first * cols.len()..];
                self.panels.multiply(
                    left,
                    0,
                    onto,
                    MatMut::new(sums, c.shape(), cols.len()),
                    &mut self.ahead,
                );
                if steps.end == a.cols {
                    vectorized!(self.isa, copy(Mat::new(sums, c.shape(), cols.len()), c));
                }
            }
        }
    }
}

/// A [`Multiplier`] for factors in f32, which it rounds to pairs of bf16 if the layer is to use them.
pub(super) struct Rounding {
    pub(super) multiplier: Multiplier,
    pairs: [Scratch; 2],
}

impl Rounding {
    pub(super) fn new(isa: Isa) -> Self {
        Self { multiplier: Multiplier::new(isa.paired().unwrap_or(isa)), pairs: [0; 2].map(Scratch::stale) }
    }

    /// Sets `c` to `onto + a · b`.
    pub(super) fn run(&mut self, a: Mat, b: Mat, onto: Onto, c: MatMut) {
        let Self { multiplier, pairs: [left, right] } = self;
        if multiplier.isa.dot().is_none() || [a.rows, a.cols, b.cols].contains(&0) {
            return multiplier.run(a, b, 0..b.cols, onto, c);
        }
        let a = pairs::of_columns(multiplier.isa, a, left);
        let b = pairs::of_columns(multiplier.isa, b.transposed(), right).transposed();
        multiplier.run(a, b, 0..b.cols, onto, c);
    }
}
