//! The sum that the forward pass and the input's gradient have in common.

use std::ops::Range;

use super::padding::Trimmed;
use super::source::Source;
use super::window::{Patch, Phase, Windows};
use super::winograd::{self, KERNEL, Mixture, PLAIN_POINT, POINTS, STRIP, from_points, panels_to_points};
use super::{Sizes, multiply};
use crate::cpu::buffer::{Scratch, Slot, Unwritten};
use crate::cpu::float::Float;
use crate::cpu::matrix::{Mat, MatMut, copy, ranges};
use crate::cpu::product::{Ahead, Gathered, Onto, Panels, WIDEST_PANEL};
use crate::cpu::simd::{self, Isa, Vector, vectorized};
use crate::cpu::threads::{self, Chore};

pub(super) struct Correlation {
    isa: Isa,
    batch: usize,
    /// The target's channels.
    channels: usize,
    windows: Windows,
    phases: Vec<Phase>,
    /// Each phase's product without the padding, if that pays.
    trimmed: Vec<Option<Trimmed>>,
    /// For each block of target channels, each phase's weights. In strips, they hold one point after another.
    weights: Vec<Vec<Panels>>,
}

/// What a thread works in.
struct Workspace {
    planes: Scratch,
    /// A row for each pixel, with a block of channels.
    sums: Scratch,
    /// Partial sums in the same layout, for one phase or for all of Winograd's points.
    parts: Scratch,
    ahead: Ahead,
}

impl Correlation {
    /// `pack` writes the given taps of every source channel, for some target channels.
    pub(super) fn new(
        isa: Isa,
        sizes: Sizes,
        windows: Windows,
        channels: usize,
        pack: impl Fn(&[usize], Range<usize>, &mut Panels) + Sync,
        mixture: impl Mixture<KERNEL, POINTS> + Sync,
    ) -> Self {
        let kernel_width = sizes.extents[1].kernel;
        let phases = windows.phases(kernel_width);
        let all_taps = Vec::from_iter(0..sizes.taps());
        let weights_of = |phase: &Phase, block: Range<usize>| {
            let taps = if windows.in_strips { &all_taps } else { &phase.taps };
            let mut panels = Panels::new(isa, [windows.channels * taps.len(), block.len()]);
            pack(taps, block, &mut panels);
            if !windows.in_strips {
                return panels;
            }
            let mut points = Panels::new(isa, [0, 0]);
            vectorized!(isa, panels_to_points::<KERNEL>(&mixture, &mut panels, kernel_width, &mut points));
            points
        };
        let mut weights: Vec<_> = ranges(channels, WIDEST_PANEL).map(|_| Vec::new()).collect();
        threads::for_each(ranges(channels, WIDEST_PANEL).zip(&mut weights), |(block, weights)| {
            weights.extend(phases.iter().map(|phase| weights_of(phase, block.clone())));
        });
        let trim = |phase| {
            let [pixels, steps] = windows.tables(phase, channels)?;
            Trimmed::new(&windows, pixels, steps)
        };
        let trimmed = phases.iter().map(trim).collect();
        Self { isa, batch: sizes.batch, channels, windows, phases, trimmed, weights }
    }

    pub(super) fn run<T: Float>(&self, source: Source, onto: Onto, chores: Vec<Chore>) -> Vec<T> {
        let windows = &self.windows;
        let channels = self.channels;
        let area = windows.down.target * windows.across.target;
        let mut target = Unwritten::<T>::of(self.batch * channels * area);
        let patches = windows.patches(self.batch);
        let parts = MatMut::new(&mut target, [self.batch * channels, area], area)
            .into_blocks([windows.images * channels, windows.rows * windows.across.target]);
        let terms: usize = self.phases.iter().map(|phase| phase.pixels.len() * phase.steps.len()).sum();
        let len = windows.patch_pixels() * channels.min(WIDEST_PANEL);
        let space = || Workspace {
            planes: windows.planes(),
            sums: Scratch::stale(len),
            parts: Scratch::stale(len.div_ceil(STRIP) * POINTS),
            ahead: Ahead::default(),
        };
        threads::for_each_after(chores, threads::in_lots(patches.iter().zip(parts)), space, |space, lot| {
            let mut lot = lot.into_iter().peekable();
            while let Some((patch, (_, pixels, mut target))) = lot.next() {
                windows.stage(self.isa, source, patch, &mut space.planes);
                space.ahead.clear();
                space.ahead.add_mut(target.block(0..patch.images.len() * channels, 0..pixels.len()));
                if let Some((next, _)) = lot.peek() {
                    source.prefetch(windows.region_of(next), &mut space.ahead);
                }
                space.ahead.pace(windows.points() * terms * channels);
                self.sum_patch(patch, onto, space, target);
            }
        });
        // SAFETY: the patches cover every image's pixels, and each is written for all channels.
        unsafe { target.assume_written() }
    }

    /// `target` has a row for each of the patch's planes.
    fn sum_patch(
        &self,
        patch: &Patch,
        onto: Onto,
        space: &mut Workspace,
        mut target: MatMut<Slot<impl Float>>,
    ) {
        let area = target.shape()[1];
        let summed = self.windows.summed_pixels(patch.rows.len());
        for (block, weights) in ranges(self.channels, WIDEST_PANEL).zip(&self.weights) {
            let shape = [patch.images.len() * summed, block.len()];
            let onto = onto.columns(block.clone());
            if self.windows.in_strips {
                self.sum_points(shape, &weights[0], onto, space)
            } else {
                self.sum_phases(shape, weights, onto, space)
            }
            for (image, sums) in space.sums.chunks(summed * block.len()).take(patch.images.len()).enumerate()
            {
                let from = Mat::new(sums, [area, block.len()], block.len()).transposed();
                let first = image * self.channels + block.start;
                vectorized!(self.isa, copy(from, target.block(first..first + block.len(), 0..area)));
            }
        }
    }

    fn sum_phases(&self, [pixels, cols]: [usize; 2], weights: &[Panels], onto: Onto, space: &mut Workspace) {
        let Workspace { planes, sums, parts, ahead } = space;
        for ((phase, trimmed), weights) in self.phases.iter().zip(&self.trimmed).zip(weights) {
            let count = phase.places.partition_point(|place| *place < pixels);
            let left = Gathered { values: planes, rows: &phase.pixels[..count], steps: &phase.steps };
            let is_whole = self.phases.len() == 1;
            let result = if is_whole { &mut *sums } else { &mut *parts };
            multiply(
                left,
                trimmed.as_ref(),
                weights,
                0,
                onto,
                MatMut::new(result, [count, cols], cols),
                ahead,
            );
            if !is_whole {
                vectorized!(self.isa, scatter(parts, &phase.places[..count], cols, sums));
            }
        }
    }

    fn sum_points(&self, [pixels, cols]: [usize; 2], weights: &Panels, onto: Onto, space: &mut Workspace) {
        let Workspace { planes, sums, parts, ahead } = space;
        let Phase { pixels: rows, steps, .. } = &self.phases[0];
        let count = pixels / STRIP;
        let points = planes.chunks(self.windows.point_size()).zip(parts.chunks_mut(count * cols));
        for (point, (values, result)) in points.enumerate() {
            let left = Gathered { values, rows: &rows[..count], steps };
            let onto = if point == PLAIN_POINT { onto } else { Onto::Zero };
            multiply(
                left,
                None,
                weights,
                point * steps.len(),
                onto,
                MatMut::new(result, [count, cols], cols),
                ahead,
            );
        }
        let row = self.windows.across.target * cols;
        let sums = &mut sums[..pixels * cols];
        vectorized!(self.isa, from_points::<STRIP>(&winograd::Target, parts, row, sums));
    }
}

/// Moves each row of `len` values to its place.
#[inline(always)]
fn scatter<V: Vector>(rows: &[f32], places: &[usize], len: usize, to: &mut [f32]) {
    for (place, row) in places.iter().zip(rows.chunks(len)) {
        simd::copy::<V>(row, &mut to[place * len..]);
    }
}
