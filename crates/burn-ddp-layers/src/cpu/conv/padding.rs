//! Leaves out the terms that only multiply padding. With a 3 × 3 kernel, they are a third of the work on a 4 × 4 image.
//!
//! A product's rows that meet padding at the same steps form a *block*, which is multiplied over its other steps. The sums
//! keep their order, and so their bits.

use std::collections::BTreeMap;
use std::ops::Range;

use super::window::Windows;
use crate::cpu::matrix::MatMut;
use crate::cpu::product::{Ahead, Gathered, Onto, Panels, Picks, WIDE_TILE_ROWS};

/// If more of the work than this is left, the blocks' tables cost what they save.
const MOST_WORK_LEFT: f64 = 0.94;

/// The offsets of a product's rows or of its steps: pixels, or channels' taps. Within a plane, they repeat after `period`.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub(super) offsets: &'a [usize],
    pub(super) period: usize,
}

/// A product without those terms.
pub(super) struct Trimmed(Vec<Block>);

struct Block {
    rows: Selection,
    steps: Selection,
}

/// Some entries of a table, in its order.
struct Selection {
    positions: Vec<usize>,
    offsets: Vec<usize>,
}

impl Table<'_> {
    /// The entries that are at these ascending `places` in each period.
    fn select(self, places: &[usize]) -> Selection {
        let mut positions = Vec::with_capacity(self.offsets.len() / self.period * places.len());
        for start in (0..self.offsets.len()).step_by(self.period) {
            positions.extend(places.iter().map(|place| start + place));
        }
        Selection { offsets: positions.iter().map(|position| self.offsets[*position]).collect(), positions }
    }
}

impl Selection {
    /// The positions and offsets of those that lie in this part of the table.
    fn within(&self, part: &Range<usize>) -> (&[usize], &[usize]) {
        let [start, end] = [part.start, part.end].map(|end| self.positions.partition_point(|at| *at < end));
        (&self.positions[start..end], &self.offsets[start..end])
    }
}

impl Trimmed {
    /// `None` if it would save too little.
    pub(super) fn new(windows: &Windows, rows: Table, steps: Table) -> Option<Self> {
        let is_padding = windows.padding();
        let pixels = is_padding.iter().filter(|is_padding| !**is_padding).count();
        if rows.period == 0 || steps.period == 0 || pixels as f64 > MOST_WORK_LEFT * is_padding.len() as f64 {
            return None;
        }
        // For each set of steps, the rows that need just those.
        let mut kinds = BTreeMap::<Vec<usize>, Vec<usize>>::new();
        let mut needed = Vec::new();
        for (place, row) in rows.offsets[..rows.period].iter().enumerate() {
            needed.clear();
            needed.extend((0..steps.period).filter(|step| !is_padding[row + steps.offsets[*step]]));
            match kinds.get_mut(&needed) {
                Some(places) => places.push(place),
                None => _ = kinds.insert(needed.clone(), vec![place]),
            }
        }
        let height =
            |places: usize| (rows.offsets.len() / rows.period * places).next_multiple_of(WIDE_TILE_ROWS);
        let work: usize = kinds.iter().map(|(needed, places)| needed.len() * height(places.len())).sum();
        if work as f64 > MOST_WORK_LEFT * (steps.period * height(rows.period)) as f64 {
            return None;
        }
        let block = |(needed, places): (Vec<_>, Vec<_>)| Block {
            rows: rows.select(&places),
            steps: steps.select(&needed),
        };
        Some(Self(kinds.into_iter().map(block).collect()))
    }

    /// Sets `result`, whose rows are the table's first, to `onto` plus the terms of these `steps`. Step 0 has the row `first`
    /// of `right`.
    pub(super) fn multiply(
        &self,
        values: &[f32],
        steps: Range<usize>,
        (right, first): (&Panels, usize),
        onto: Onto,
        mut result: MatMut,
        ahead: &mut Ahead,
    ) {
        let [height, cols] = result.shape();
        for block in &self.0 {
            let (places, rows) = block.rows.within(&(0..height));
            let (terms, steps) = block.steps.within(&steps);
            let picks = Picks { rows: places, terms };
            right.multiply_picked(
                Gathered { values, rows, steps },
                picks,
                first,
                onto,
                result.block(0..height, 0..cols),
                ahead,
            );
        }
    }
}
