//! The forward product with its tables exchanged: a row is a channel's tap, and the sum runs over pixels.
//!
//! The patches are cut into *lots*, whose sums are added pairwise. The sizes alone fix the lots, and a thread takes a
//! whole subtree of them, so any number of threads gives the same bits.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::padding::Trimmed;
use super::source::{Region, Source};
use super::window::{Patch, Phase, Windows};
use super::winograd::{self, KERNEL, STRIP, Transposed, from_points, panels_to_points};
use super::{Sizes, multiply};
use crate::cpu::buffer::{Scratch, Slot, Unwritten};
use crate::cpu::float::Float;
use crate::cpu::matrix::{Mat, MatMut, copy, ranges};
use crate::cpu::product::{Ahead, Gathered, Onto, Panels, WIDEST_PANEL};
use crate::cpu::simd::{Isa, Vector, vectorized};
use crate::cpu::threads::{self, Chore};

/// Lots times blocks of output channels. Further threads have the input's gradient to work on.
const MOST_CHORES: usize = 32;
/// This many sums stay in the second-level cache, where adding two lots costs little beside one patch's product.
const CACHED_SUMS: usize = 1 << 17;
/// The patches in a lot that repay adding more sums than that.
const PATCHES_PER_LARGE_LOT: usize = 4;

/// For each block of output channels, each point's sums, with a row for each of the phase's steps.
type Sums = Vec<Scratch>;

/// `run` must run all the chores that it is given, or this panics.
pub(super) fn weight_gradient<T: Float>(
    isa: Isa,
    sizes: Sizes,
    x: Source,
    dy: Source,
    run: impl FnOnce(Vec<Chore>),
) -> Vec<T> {
    let sum = &Sum::new(isa, sizes, x, dy);
    let depth = sizes.inputs * sizes.taps();
    let mut gradient = Unwritten::<T>::of(sizes.outputs * depth);

    // Threads take different output channels. Any that are left over split the lots.
    let share = sizes.outputs.div_ceil(threads::count()).next_multiple_of(WIDEST_PANEL);
    let subtrees = (threads::count() / sizes.outputs.div_ceil(share)).next_power_of_two().min(sum.lots);
    let shares = ranges(sizes.outputs, share).zip(gradient.chunks_mut(share * depth));
    let shares = Vec::from_iter(shares.map(|(outputs, gradient)| {
        (outputs, Mutex::new((Vec::from_iter((0..subtrees).map(|_| None)), gradient)))
    }));
    let unwritten = &AtomicUsize::new(shares.len());
    let chores = shares.iter().flat_map(|(outputs, results)| {
        ranges(sum.lots, sum.lots / subtrees).enumerate().map(move |(subtree, lots)| -> Chore {
            Box::new(move || {
                let own = sum.over(lots, outputs.clone());
                let (parts, gradient) = &mut *results.lock().unwrap_or_else(PoisonError::into_inner);
                parts[subtree] = Some(own);
                // The last chore of a share finishes it, while other threads are on the input's gradient.
                if parts.iter().all(Option::is_some) {
                    let sums = pairwise(isa, 0..subtrees, &mut |at| parts[at].take().expect("all are there"));
                    for (sums, gradient) in sums.into_iter().zip(gradient.chunks_mut(WIDEST_PANEL * depth)) {
                        let shape = [gradient.len() / depth, depth];
                        sum.write(sums, MatMut::new(gradient, shape, depth));
                    }
                    unwritten.fetch_sub(1, Ordering::Release);
                }
            })
        })
    });
    run(chores.collect());
    assert_eq!(unwritten.load(Ordering::Acquire), 0);
    // SAFETY: every share is written, and the shares cover the output channels.
    unsafe { gradient.assume_written() }
}

/// Adds the sums of the first half of `leaves` to those of the second. It asks for the leaves in order.
fn pairwise(isa: Isa, leaves: Range<usize>, leaf: &mut impl FnMut(usize) -> Sums) -> Sums {
    if leaves.len() == 1 {
        return leaf(leaves.start);
    }
    let middle = leaves.start.midpoint(leaves.end);
    let mut totals = pairwise(isa, leaves.start..middle, leaf);
    for (totals, terms) in totals.iter_mut().zip(pairwise(isa, middle..leaves.end, leaf)) {
        vectorized!(isa, add(totals, &terms));
    }
    totals
}

/// The compiler vectorises this loop by itself, once it may use the instruction set.
#[inline(always)]
#[allow(clippy::extra_unused_type_parameters)]
fn add<V: Vector>(totals: &mut [f32], terms: &[f32]) {
    for (total, term) in totals.iter_mut().zip(terms) {
        *total += term;
    }
}

struct Sum<'a> {
    isa: Isa,
    sizes: Sizes,
    windows: Windows,
    phase: Phase,
    trimmed: Option<Trimmed>,
    patches: Vec<Patch>,
    /// A power of two, and no more than the patches.
    lots: usize,
    x: Source<'a>,
    dy: Source<'a>,
}

impl<'a> Sum<'a> {
    fn new(isa: Isa, sizes: Sizes, x: Source<'a>, dy: Source<'a>) -> Self {
        let windows = sizes.forward_windows(isa);
        let phase = windows.phases(sizes.extents[1].kernel).remove(0);
        let patches = windows.patches(sizes.batch);
        let is_cached = windows.points() * phase.steps.len() * sizes.outputs <= CACHED_SUMS;
        let affordable = if is_cached { patches.len() } else { patches.len() / PATCHES_PER_LARGE_LOT };
        let useful = MOST_CHORES / sizes.outputs.div_ceil(WIDEST_PANEL);
        let lots = 1 << affordable.min(useful).max(1).ilog2();
        let trimmed = windows
            .tables(&phase, sizes.outputs)
            .and_then(|[pixels, steps]| Trimmed::new(&windows, steps, pixels));
        Self { isa, sizes, windows, phase, trimmed, patches, lots, x, dy }
    }

    /// The sums of a subtree's `lots`.
    fn over(&self, lots: Range<usize>, outputs: Range<usize>) -> Sums {
        let Self { isa, windows, phase, patches, .. } = self;
        let depth = phase.steps.len();
        let mut planes = windows.planes();
        let mut ahead = Ahead::default();
        let mut panels = [(); 2].map(|()| Panels::new(*isa, [0, 0]));
        let blocks = ranges(outputs.len(), WIDEST_PANEL)
            .map(|block| outputs.start + block.start..outputs.start + block.end);
        let first_of = |lot: usize| lot * patches.len() / self.lots;
        let own_patches = &patches[..first_of(lots.end)];
        pairwise(*isa, lots, &mut |lot| {
            let mut sums: Sums =
                blocks.clone().map(|block| Scratch::stale(windows.points() * depth * block.len())).collect();
            for (done, index) in (first_of(lot)..first_of(lot + 1)).enumerate() {
                let patch = &patches[index];
                windows.stage(*isa, self.x, patch, &mut planes);
                let pixels = patch.images.len() * windows.summed_pixels(patch.rows.len());
                let count = if windows.in_strips { pixels / STRIP } else { pixels };
                ahead.clear();
                if let Some(next) = own_patches.get(index + 1) {
                    self.x.prefetch(windows.region_of(next), &mut ahead);
                    for image in next.images.clone() {
                        self.dy.prefetch(self.region_of_dy(next, image, outputs.clone()), &mut ahead);
                    }
                }
                ahead.pace(windows.points() * count * depth * outputs.len());
                for (block, sums) in blocks.clone().zip(&mut sums) {
                    let cols = block.len();
                    let right = self.pack(patch, block, &mut panels);
                    let points = planes.chunks(windows.point_size()).zip(sums.chunks_mut(depth * cols));
                    for (point, (values, sums)) in points.enumerate() {
                        let left = Gathered { values, rows: &phase.steps, steps: &phase.pixels[..count] };
                        let sums = MatMut::new(sums, [depth, cols], cols);
                        // SAFETY: scratch memory can always be read.
                        let onto = unsafe { Onto::Zero.at_step(done) };
                        multiply(left, self.trimmed.as_ref(), right, point * count, onto, sums, &mut ahead);
                    }
                }
            }
            sums
        })
    }

    fn region_of_dy(&self, patch: &Patch, image: usize, outputs: Range<usize>) -> Region {
        let first = image * self.sizes.outputs;
        let width = self.windows.across.target;
        (first + outputs.start..first + outputs.end, patch.rows.start * width..patch.rows.end * width)
    }

    /// The patch's `dy` as a right factor, with a row for each pixel, or for each point of each.
    fn pack<'p>(
        &self,
        patch: &Patch,
        block: Range<usize>,
        [rows, points]: &'p mut [Panels; 2],
    ) -> &'p Panels {
        let summed = self.windows.summed_pixels(patch.rows.len());
        rows.reshape([patch.images.len() * summed, block.len()]);
        let mut scratch = Scratch::stale(0);
        for (place, image) in patch.images.clone().enumerate() {
            let dy = self.dy.read(self.isa, self.region_of_dy(patch, image, block.clone()), &mut scratch);
            rows.put(place * summed, dy.transposed());
            let rest_of_strip = Mat::new(&[0.0; WIDEST_PANEL], [summed - dy.cols, block.len()], 0);
            rows.put(place * summed + dy.cols, rest_of_strip);
        }
        if !self.windows.in_strips {
            return rows;
        }
        let mixture = Transposed(winograd::Target);
        let width = self.windows.across.target;
        vectorized!(self.isa, panels_to_points::<STRIP>(&mixture, rows, width, points));
        points
    }

    /// Turns one block's sums into its part of the gradient.
    fn write(&self, mut sums: Scratch, gradient: MatMut<Slot<impl Float>>) {
        let [cols, depth] = gradient.shape();
        if self.windows.in_strips {
            let points = std::mem::replace(&mut sums, Scratch::stale(depth * cols));
            let mixture = Transposed(winograd::Kernel);
            let row = self.sizes.extents[1].kernel * cols;
            vectorized!(self.isa, from_points::<KERNEL>(&mixture, &points, row, &mut sums));
        }
        vectorized!(self.isa, copy(Mat::new(&sums, [depth, cols], cols).transposed(), gradient));
    }
}
