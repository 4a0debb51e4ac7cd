//! The inner loop: a tile of the result, whose sums stay in registers.
//!
//! A wide panel does several multiplications for each value that it loads. A narrow one, as a convolution
//! with few channels has, would spend its time loading. But there rows and steps both come in *runs* of
//! adjacent offsets, pixels against taps, and a value then serves every row and step that meet at it.
#![allow(clippy::needless_range_loop, reason = "constant bounds keep the sums in registers")]

use super::ahead::{Ahead, STEPS_PER_FETCH};
use super::{Gathered, Onto, Picks};
use crate::cpu::buffer::Slot;
use crate::cpu::matrix::MatMut;
use crate::cpu::simd::Vector;

/// The rows of a tile on a full panel.
pub(in crate::cpu) const WIDE_TILE_ROWS: usize = 6;

/// Sets `c` to `onto` plus `a` times one panel.
///
/// # Safety
/// Every row's offset plus every step's must lie within `a.values`.
#[inline(always)]
pub(super) unsafe fn multiply<V: Vector, const IS_PAIRED: bool>(
    a: Gathered,
    panel: &[f32],
    onto: Onto,
    c: MatMut,
    ahead: &mut Ahead,
) {
    let vectors = c.shape()[1].div_ceil(V::LANES);
    assert!(panel.len() == a.steps.len() * vectors * V::LANES && c.shape()[0] == a.rows.len());
    let runs = |rows, steps| comes_in_runs(a.rows, rows) && comes_in_runs(a.steps, steps);
    // SAFETY: the caller vouches for the offsets, and the rest was checked here.
    unsafe {
        match (vectors, V::REGISTERS) {
            (4, 32) => on_four_vectors::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead),
            (3, 32) => Tile::<3, 8, 1, 1>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead),
            (2, 32) if runs(4, 3) => {
                Tile::<2, 3, 4, 3>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead)
            }
            (2, 32) if runs(4, -3) => {
                Tile::<2, 3, 4, -3>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead)
            }
            (2, 32) if runs(3, 1) => {
                Tile::<2, 4, 3, 1>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead)
            }
            (2, 32) => Tile::<2, 8, 1, 1>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead),
            (2, _) => Tile::<2, 6, 1, 1>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead),
            (1, 32) if runs(8, 3) => {
                Tile::<1, 2, 8, 3>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead)
            }
            (1, 32) if runs(8, -3) => {
                Tile::<1, 2, 8, -3>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead)
            }
            (1, 32) if runs(3, 8) => {
                Tile::<1, 4, 3, 8>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead)
            }
            (1, 32) if runs(8, 1) => {
                Tile::<1, 2, 8, 1>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead)
            }
            (1, _) => Tile::<1, 8, 1, 1>::run::<V, IS_PAIRED>(a, InOrder(0), panel, onto, c, ahead),
            _ => unreachable!("no panel is that wide"),
        }
    }
}

/// The same for the rows of `c` and of a full panel that `picks` names.
///
/// # Safety
/// As for [`multiply`]. Every row of `a` and every step must have a pick, within `c` and within the panel.
#[inline(always)]
pub(super) unsafe fn multiply_picked<V: Vector, const IS_PAIRED: bool>(
    a: Gathered,
    picks: Picks,
    panel: &[f32],
    onto: Onto,
    c: MatMut,
    ahead: &mut Ahead,
) {
    // SAFETY: the caller vouches for the offsets and the picks.
    unsafe {
        match (c.shape()[1] / V::LANES, V::REGISTERS) {
            (4, 32) => on_four_vectors::<V, IS_PAIRED>(a, picks, panel, onto, c, ahead),
            (2, 16) => Tile::<2, 6, 1, 1>::run::<V, IS_PAIRED>(a, picks, panel, onto, c, ahead),
            _ => unreachable!("the panel is full"),
        }
    }
}

/// One or two last rows get a lower tile, as the 32 samples of a recurrent step would waste four.
///
/// # Safety
/// As for [`Tile::run`].
#[inline(always)]
unsafe fn on_four_vectors<V: Vector, const IS_PAIRED: bool>(
    a: Gathered,
    places: impl Places,
    panel: &[f32],
    onto: Onto,
    mut c: MatMut,
    ahead: &mut Ahead,
) {
    let rest = a.rows.len() % WIDE_TILE_ROWS;
    let split = a.rows.len() - if rest <= 2 { rest } else { 0 };
    let [upper, lower] = [&a.rows[..split], &a.rows[split..]].map(|rows| Gathered { rows, ..a });
    let [height, cols] = c.shape();
    // SAFETY: the caller vouches for all rows.
    unsafe {
        Tile::<4, WIDE_TILE_ROWS, 1, 1>::run::<V, IS_PAIRED>(
            upper,
            places,
            panel,
            onto,
            c.block(0..height, 0..cols),
            ahead,
        );
        Tile::<4, 2, 1, 1>::run::<V, IS_PAIRED>(lower, places.skip_rows(split), panel, onto, c, ahead);
    }
}

/// Where the left factor's rows lie in the result, and its steps in the panel. It is a type, so that the inner loop has no branch.
trait Places: Copy {
    /// Rows past the last may be asked for, to be prefetched.
    fn row(self, row: usize) -> usize;

    fn skip_rows(self, rows: usize) -> Self;

    /// `None` is the row that follows the last step's.
    ///
    /// # Safety
    /// The left factor must have that step.
    unsafe fn term(self, step: usize) -> Option<usize>;
}

/// From this row of the result on.
#[derive(Clone, Copy)]
struct InOrder(usize);

impl Places for InOrder {
    #[inline(always)]
    fn row(self, row: usize) -> usize {
        self.0 + row
    }

    #[inline(always)]
    fn skip_rows(self, rows: usize) -> Self {
        Self(self.0 + rows)
    }

    #[inline(always)]
    unsafe fn term(self, _: usize) -> Option<usize> {
        None
    }
}

impl Places for Picks<'_> {
    #[inline(always)]
    fn row(self, row: usize) -> usize {
        self.rows[row.min(self.rows.len() - 1)]
    }

    #[inline(always)]
    fn skip_rows(self, rows: usize) -> Self {
        Self { rows: &self.rows[rows..], ..self }
    }

    #[inline(always)]
    unsafe fn term(self, step: usize) -> Option<usize> {
        // SAFETY: the caller vouches for the step, and each step has a term.
        Some(unsafe { *self.terms.get_unchecked(step) })
    }
}

/// A run of negative length descends.
#[inline(always)]
fn comes_in_runs(offsets: &[usize], run: isize) -> bool {
    let len = run.unsigned_abs();
    let is_run = |offsets: &[usize]| {
        (1..len).all(|index| offsets[index] == offsets[index - 1].wrapping_add_signed(run.signum()))
    };
    len == 1 || offsets.len().is_multiple_of(len) && offsets.chunks_exact(len).all(is_run)
}

/// `VECTORS` wide and `RUNS` runs of `ROWS` rows high, over steps that come in runs of `STEPS`.
struct Tile<const VECTORS: usize, const RUNS: usize, const ROWS: usize, const STEPS: isize>;

impl<const VECTORS: usize, const RUNS: usize, const ROWS: usize, const STEPS: isize>
    Tile<VECTORS, RUNS, ROWS, STEPS>
{
    /// # Safety
    /// As for [`multiply`]. The runs must be as the tile says, the panel must hold `VECTORS` vectors at
    /// each step's place, and `c` must have each row's place and end within the last vector.
    #[inline(always)]
    unsafe fn run<V: Vector, const IS_PAIRED: bool>(
        a: Gathered,
        places: impl Places,
        panel: &[f32],
        onto: Onto,
        mut c: MatMut,
        ahead: &mut Ahead,
    ) {
        let [height, cols] = [a.rows.len(), c.shape()[1]];
        let (result, stride) = c.raw();
        for top in (0..height).step_by(RUNS * ROWS) {
            let mut starts = [a.values.as_ptr(); RUNS];
            for run in 0..RUNS {
                // The last tile repeats a run where it has too few, and drops those sums.
                starts[run] = starts[run].wrapping_add(a.rows[(top + run * ROWS).min(height - ROWS)]);
            }
            for row in top..top + RUNS * ROWS {
                for vector in 0..VECTORS {
                    V::prefetch(result.wrapping_add(places.row(row) * stride + vector * V::LANES));
                }
            }
            let mut sums = [[[V::zero(); VECTORS]; ROWS]; RUNS];
            let mut next = panel.as_ptr();
            for (done, steps) in a.steps.chunks(STEPS_PER_FETCH).enumerate() {
                ahead.fetch::<V>();
                // SAFETY: the caller vouches for the offsets, the panel and the places.
                next = unsafe {
                    Self::add::<V, IS_PAIRED>(
                        &mut sums,
                        starts,
                        (done * STEPS_PER_FETCH, steps),
                        places,
                        [panel.as_ptr(), next],
                    )
                };
            }
            for (row, sums) in (top..height).zip(sums.as_flattened()) {
                // SAFETY: this is a row of `c`.
                write(sums, onto, unsafe {
                    std::slice::from_raw_parts_mut(result.add(places.row(row) * stride).cast(), cols)
                });
            }
        }
    }

    /// Adds the terms of the `steps` that follow the `first`, and returns the panel's address after them.
    ///
    /// # Safety
    /// Each run's rows must be readable at every step, and so must `VECTORS` vectors of `panel` a step.
    #[inline(always)]
    unsafe fn add<V: Vector, const IS_PAIRED: bool>(
        sums: &mut [[[V; VECTORS]; ROWS]; RUNS],
        starts: [*const f32; RUNS],
        (first, steps): (usize, &[usize]),
        places: impl Places,
        [start, mut panel]: [*const f32; 2],
    ) -> *const f32 {
        const LONGEST_RUN: usize = 8;
        let len = STEPS.unsigned_abs();
        for (done, steps) in steps.chunks_exact(len).enumerate() {
            // SAFETY: this is one of the left factor's steps.
            if let Some(term) = unsafe { places.term(first + done * len) } {
                panel = start.wrapping_add(term * VECTORS * V::LANES);
            }
            // From here on a run's steps ascend.
            let lowest = steps[if STEPS > 0 { 0 } else { len - 1 }];
            let mut right = [[V::zero(); VECTORS]; LONGEST_RUN];
            for step in 0..len {
                for vector in 0..VECTORS {
                    // SAFETY: the caller vouches for the panel.
                    right[if STEPS > 0 { step } else { len - 1 - step }][vector] = unsafe { V::load(panel) };
                    panel = panel.wrapping_add(V::LANES);
                }
            }
            for run in 0..RUNS {
                for row in 0..ROWS {
                    for step in 0..len {
                        // SAFETY: the caller vouches for this row at this step.
                        let left = V::splat(unsafe { *starts[run].add(lowest).add(row + step) });
                        for vector in 0..VECTORS {
                            let (right, sum) = (right[step][vector], &mut sums[run][row][vector]);
                            *sum = if IS_PAIRED {
                                left.dot_pairs(right, *sum)
                            } else {
                                left.mul_add(right, *sum)
                            };
                        }
                    }
                }
            }
        }
        panel
    }
}

#[inline(always)]
fn write<V: Vector, const VECTORS: usize>(sums: &[V; VECTORS], onto: Onto, to: &mut [Slot]) {
    for vector in 0..VECTORS {
        let at = vector * V::LANES;
        let sum = match onto {
            Onto::Zero => sums[vector],
            Onto::Bias(bias) => sums[vector] + V::read(&bias[at..]),
            Onto::Result(_) => {
                // SAFETY: whoever made this `Onto` vouches that the result has been written.
                let earlier = unsafe { std::slice::from_raw_parts(to.as_ptr().cast::<f32>(), to.len()) };
                sums[vector] + V::read(&earlier[at..])
            }
        };
        sum.write(&mut to[at..]);
    }
}
