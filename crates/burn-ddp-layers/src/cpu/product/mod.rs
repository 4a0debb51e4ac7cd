//! The one product under matrix products, convolutions and attention.
//!
//! It computes `c[i][j] = Σₖ values[rows[i] + steps[k]] · b[k][j]`. The left factor is read in place,
//! one value at a time, through two tables of offsets: so it can be a matrix, its transpose, or all the
//! windows of an image. The right factor is packed into *panels*, each a few vectors wide.
//!
//! We do not use the `gemm` crate. It cannot read through tables, and its AVX-512 build is slower than its AVX2 one
//! for few rows.
#![allow(unsafe_code, reason = "a bounds check for each value would cost more than its arithmetic")]

mod ahead;
mod tile;

use std::ops::Range;

pub(super) use self::ahead::Ahead;
pub(super) use self::tile::WIDE_TILE_ROWS;
use super::buffer::{Scratch, Slot, fill};
use super::matrix::{self, Mat, MatMut, ranges};
use super::simd::dot::Dot;
use super::simd::{self, Isa, Vector, vectorized};

/// What the factors hold.
const FLOATS: bool = false;
const PAIRS: bool = true;

/// The left factor.
#[derive(Clone, Copy)]
pub(super) struct Gathered<'a> {
    pub(super) values: &'a [f32],
    pub(super) rows: &'a [usize],
    pub(super) steps: &'a [usize],
}

/// Where a part of a product lies in the whole.
#[derive(Clone, Copy)]
pub(super) struct Picks<'a> {
    /// The result's row for each row of the left factor.
    pub(super) rows: &'a [usize],
    /// The right factor's row for each step.
    pub(super) terms: &'a [usize],
}

/// What the product is added to.
#[derive(Clone, Copy)]
pub(super) enum Onto<'a> {
    Zero,
    /// One value for each column.
    Bias(&'a [f32]),
    /// What the result holds already.
    Result(Written),
}

/// The promise that a product's result has been written, and so may be read.
#[derive(Clone, Copy)]
pub(super) struct Written(());

impl Onto<'_> {
    pub(super) fn columns(self, cols: Range<usize>) -> Self {
        if let Self::Bias(bias) = self { Self::Bias(&bias[cols]) } else { self }
    }

    /// # Safety
    /// Every element of the result that it is used for must have been written.
    pub(super) unsafe fn result() -> Self {
        Self::Result(Written(()))
    }

    /// For the part of a sum that starts at `step`.
    ///
    /// # Safety
    /// Unless that is 0, the part before it must have written the result that this is used for.
    pub(super) unsafe fn at_step(self, step: usize) -> Self {
        if step == 0 { self } else { Self::Result(Written(())) }
    }
}

/// A multiple of every instruction set's panel width.
pub(super) const WIDEST_PANEL: usize = 64;

/// Six rows of this many columns take three quarters of the registers.
#[inline(always)]
fn panel_width<V: Vector>() -> usize {
    V::REGISTERS / 8 * V::LANES
}

/// The right factor. Each panel holds all its rows, and the last is padded with zeros to whole vectors.
pub(super) struct Panels {
    isa: Isa,
    values: Scratch,
    depth: usize,
    cols: usize,
}

impl Panels {
    /// Its rows hold old values until they are written.
    pub(super) fn new(isa: Isa, [depth, cols]: [usize; 2]) -> Self {
        Self { isa, values: Scratch::stale(Self::room([depth, cols])), depth, cols }
    }

    fn room([depth, cols]: [usize; 2]) -> usize {
        depth * cols.next_multiple_of(super::buffer::LINE)
    }

    /// Takes another shape, with stale rows, in the same memory if that is enough.
    pub(super) fn reshape(&mut self, shape: [usize; 2]) {
        self.values.room(Self::room(shape));
        [self.depth, self.cols] = shape;
    }

    /// Writes the rows from `first` on.
    pub(super) fn put(&mut self, first: usize, rows: Mat) {
        assert!(rows.cols == self.cols && first + rows.rows <= self.depth);
        vectorized!(self.isa, put(self, first, rows));
    }

    /// Each panel's values, and the length of its rows.
    #[inline(always)]
    pub(super) fn each<V: Vector>(&mut self) -> impl Iterator<Item = (&mut [f32], usize)> {
        let depth = self.depth;
        let len = self.depth * self.cols.next_multiple_of(V::LANES);
        let panels = self.values[..len].chunks_mut(depth * panel_width::<V>());
        panels.map(move |panel| {
            let width = panel.len() / depth;
            (panel, width)
        })
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        [self.depth, self.cols]
    }

    /// Sets `c` to `onto` plus `a` times these panels' rows from `first` on.
    pub(super) fn multiply(&self, a: Gathered, first: usize, onto: Onto, c: MatMut, ahead: &mut Ahead) {
        assert!([a.rows.len(), self.cols] == c.shape() && first + a.steps.len() <= self.depth);
        self.dispatch(a, None, first, onto, c, ahead);
    }

    /// The same for the rows of `c` and of these panels that `picks` names. The panels must be full.
    pub(super) fn multiply_picked(
        &self,
        a: Gathered,
        picks: Picks,
        first: usize,
        onto: Onto,
        c: MatMut,
        ahead: &mut Ahead,
    ) {
        assert!(self.are_full() && self.cols == c.shape()[1]);
        assert!([a.rows.len(), a.steps.len()] == [picks.rows.len(), picks.terms.len()]);
        self.dispatch(a, Some(picks), first, onto, c, ahead);
    }

    pub(super) fn are_full(&self) -> bool {
        self.cols.is_multiple_of(WIDEST_PANEL)
    }

    fn dispatch(
        &self,
        a: Gathered,
        picks: Option<Picks>,
        first: usize,
        onto: Onto,
        c: MatMut,
        ahead: &mut Ahead,
    ) {
        match self.isa.dot() {
            None => vectorized!(self.isa, multiply::<FLOATS>(a, picks, self, first, onto, c, ahead)),
            Some(Dot::Software) => {
                vectorized!(self.isa, multiply::<PAIRS>(a, picks, self, first, onto, c, ahead))
            }
            #[cfg(target_arch = "x86_64")]
            Some(Dot::Native) => {
                #[derive(Clone, Copy)]
                struct Proof;
                // SAFETY: an `Isa` has this `Dot` only where the processor has AVX-512 with BF16.
                unsafe impl simd::Detected for Proof {
                    const HAS_BF16: bool = true;
                }
                type V = simd::x86::Avx512<Proof>;
                V::enable(
                    #[inline(always)]
                    || multiply::<V, PAIRS>(a, picks, self, first, onto, c, ahead),
                );
            }
        }
    }

    /// Where the panel of these columns holds its rows from `first` on, and the length of one.
    #[inline(always)]
    fn locate<V: Vector>(&self, cols: &Range<usize>, first: usize) -> (usize, usize) {
        let width = cols.len().next_multiple_of(V::LANES);
        (cols.start * self.depth + first * width, width)
    }
}

#[inline(always)]
fn put<V: Vector>(panels: &mut Panels, first: usize, from: Mat) {
    // Rows that lie whole in memory are read a few at a time, across all panels, as prefetchers like it.
    let height = if from.col_stride == 1 { 8 } else { from.rows };
    for rows in ranges(from.rows, height) {
        for cols in ranges(from.cols, panel_width::<V>()) {
            let (start, width) = panels.locate::<V>(&cols, first + rows.start);
            let panel = &mut panels.values[start..][..rows.len() * width];
            if width > cols.len() {
                panel.fill(0.0);
            }
            let to = MatMut::new(panel, [rows.len(), cols.len()], width);
            matrix::copy::<V>(from.block(rows.clone(), cols), to);
        }
    }
}

#[inline(always)]
fn multiply<V: Vector, const IS_PAIRED: bool>(
    a: Gathered,
    picks: Option<Picks>,
    b: &Panels,
    first: usize,
    onto: Onto,
    mut c: MatMut,
    ahead: &mut Ahead,
) {
    if a.rows.is_empty() || a.steps.is_empty() {
        for row in 0..a.rows.len() {
            write_onto::<V>(onto, c.row(picks.map_or(row, |picks| picks.rows[row])));
        }
        return;
    }
    assert!(largest(a.rows) + largest(a.steps) < a.values.len());
    let height = c.shape()[0];
    assert!(picks.is_none_or(|picks| largest(picks.rows) < height && first + largest(picks.terms) < b.depth));
    for cols in ranges(b.cols, panel_width::<V>()) {
        let (start, width) = b.locate::<V>(&cols, first);
        let panel = &b.values[start..][..(b.depth - first) * width];
        let onto = onto.columns(cols.clone());
        let c = c.block(0..height, cols);
        // SAFETY: every offset into `a` and every pick was checked above.
        unsafe {
            match picks {
                Some(picks) => tile::multiply_picked::<V, IS_PAIRED>(a, picks, panel, onto, c, ahead),
                None => tile::multiply::<V, IS_PAIRED>(a, &panel[..a.steps.len() * width], onto, c, ahead),
            }
        }
    }
}

/// Unlike `Iterator::max`, this vectorises.
#[inline(always)]
fn largest(offsets: &[usize]) -> usize {
    offsets.iter().fold(0, |largest, offset| largest.max(*offset))
}

/// The result of a sum with no terms.
#[inline(always)]
fn write_onto<V: Vector>(onto: Onto, row: &mut [Slot]) {
    match onto {
        Onto::Zero => _ = fill(row, 0.0),
        Onto::Bias(bias) => simd::copy::<V>(bias, row),
        Onto::Result(_) => {}
    }
}
