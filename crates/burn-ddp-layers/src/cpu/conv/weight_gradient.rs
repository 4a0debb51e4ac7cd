//! The forward product with its tables exchanged: a row is a channel's tap, and the sum runs over pixels.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::window::{Patch, Phase, Windows};
use super::winograd::{self, KERNEL, STRIP, Transposed, from_points, panels_to_points};
use super::{Sizes, multiply};
use crate::cpu::buffer::{Scratch, Unwritten};
use crate::cpu::matrix::{Mat, MatMut, copy, ranges};
use crate::cpu::product::{Ahead, Gathered, Onto, Panels, WIDEST_PANEL};
use crate::cpu::simd::{Isa, vectorized};
use crate::cpu::threads::{self, Chore};

/// `run` must run all the chores that it is given, or this panics.
pub(super) fn weight_gradient(
    isa: Isa,
    sizes: Sizes,
    x: &[f32],
    dy: &[f32],
    run: impl FnOnce(Vec<Chore>),
) -> Vec<f32> {
    let windows = sizes.forward_windows();
    let phase = windows.phases(sizes.extents[1].kernel).remove(0);
    let patches = windows.patches(sizes.batch);
    let depth = sizes.inputs * sizes.taps();
    let area = windows.down.target * windows.across.target;
    let dy = Mat::new(dy, [sizes.batch * sizes.outputs, area], area);
    let sum = &Sum { isa, sizes, windows, phase, x, dy };

    // Threads take different output channels. Any that are left over split the patches, and their sums
    // are added in order, so that an equal thread count gives an equal result.
    let share = sizes.outputs.div_ceil(threads::count()).next_multiple_of(WIDEST_PANEL);
    let lots = (threads::count() / sizes.outputs.div_ceil(share)).min(patches.len());
    let lots = patches.chunks(patches.len().div_ceil(lots));
    let mut gradients: Vec<_> = lots.clone().map(|_| Unwritten::new(sizes.outputs * depth)).collect();
    let tasks = lots.zip(&mut gradients).flat_map(|(patches, gradient)| {
        let shares = ranges(sizes.outputs, share).zip(gradient.chunks_mut(share * depth));
        shares.map(move |(outputs, gradient)| (patches, outputs, gradient))
    });
    let undone = &AtomicUsize::new(0);
    let chores = tasks.map(|(patches, outputs, gradient)| -> Chore {
        undone.fetch_add(1, Ordering::Relaxed);
        Box::new(move || {
            let sums = sum.over(patches, outputs);
            for (sums, gradient) in sums.into_iter().zip(gradient.chunks_mut(WIDEST_PANEL * depth)) {
                let shape = [gradient.len() / depth, depth];
                sum.write(sums, MatMut::new(gradient, shape, depth));
            }
            undone.fetch_sub(1, Ordering::Release);
        })
    });
    run(chores.collect());
    assert_eq!(undone.load(Ordering::Acquire), 0);
    // SAFETY: every chore is done, and a lot's chores cover its output channels.
    let gradients = gradients.into_iter().map(|gradient| unsafe { gradient.assume_written() });
    let add = |mut total: Vec<f32>, lot: Vec<f32>| {
        total.iter_mut().zip(lot).for_each(|(total, value)| *total += value);
        total
    };
    gradients.reduce(add).expect("there is at least one patch")
}

struct Sum<'a> {
    isa: Isa,
    sizes: Sizes,
    windows: Windows,
    phase: Phase,
    x: &'a [f32],
    /// A row for each plane.
    dy: Mat<'a>,
}

impl Sum<'_> {
    /// For each block of `outputs`, each point's sums, with a row for each of the phase's steps.
    fn over(&self, patches: &[Patch], outputs: Range<usize>) -> Vec<Scratch> {
        let Self { isa, windows, phase, .. } = self;
        let depth = phase.steps.len();
        let mut planes = windows.planes();
        let mut ahead = Ahead::default();
        let mut panels = [(); 2].map(|()| Panels::new(*isa, [0, 0]));
        let blocks = ranges(outputs.len(), WIDEST_PANEL)
            .map(|block| outputs.start + block.start..outputs.start + block.end);
        let mut sums: Vec<_> =
            blocks.clone().map(|block| Scratch::stale(windows.points() * depth * block.len())).collect();
        for (index, patch) in patches.iter().enumerate() {
            windows.stage(*isa, self.x, patch, &mut planes);
            let pixels = patch.images.len() * windows.summed_pixels(patch.rows.len());
            let count = if windows.in_strips { pixels / STRIP } else { pixels };
            ahead.clear();
            if let Some(next) = patches.get(index + 1) {
                ahead.add(windows.source_of(next, self.x));
                next.images.clone().for_each(|image| ahead.add(self.dy_of(next, image, outputs.clone())));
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
                    let onto = unsafe { Onto::Zero.at_step(index) };
                    multiply(left, right, point * count, onto, sums, &mut ahead);
                }
            }
        }
        sums
    }

    fn dy_of(&self, patch: &Patch, image: usize, outputs: Range<usize>) -> Mat<'_> {
        let first = image * self.sizes.outputs;
        let width = self.windows.across.target;
        self.dy.block(
            first + outputs.start..first + outputs.end,
            patch.rows.start * width..patch.rows.end * width,
        )
    }

    /// The patch's `dy` as a right factor, with a row for each pixel, or for each point of each.
    fn pack<'a>(
        &self,
        patch: &Patch,
        block: Range<usize>,
        [rows, points]: &'a mut [Panels; 2],
    ) -> &'a Panels {
        let summed = self.windows.summed_pixels(patch.rows.len());
        rows.reshape([patch.images.len() * summed, block.len()]);
        for (place, image) in patch.images.clone().enumerate() {
            let dy = self.dy_of(patch, image, block.clone());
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
    fn write(&self, mut sums: Scratch, gradient: MatMut) {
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
