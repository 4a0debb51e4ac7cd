//! Direct convolution of `[batch, channels, height, width]`, with vectors across channels.
//!
//! No window is ever copied out: all three passes are [`product`](super::product)s that read padded
//! planes through tables. Only results are transposed, a cache-sized patch at a time.

mod window;

use std::ops::Range;

pub(crate) use self::window::Extent;
use self::window::{Axis, Patch, Phase, Windows, stage};
use super::buffer::{LINE, Scratch, unwritten};
use super::matrix::{Mat, MatMut, copy, even_size, ranges};
use super::product::{Ahead, Gathered, Onto, Panels, WIDEST_PANEL};
use super::simd::{Isa, vectorized};
use super::threads;

/// The terms that are summed in one go, so that their weights stay in cache.
const DEPTH: usize = 576;

/// The sizes of a convolution, of which none is zero.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) batch: usize,
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    /// Down, then across.
    pub(crate) extents: [Extent; 2],
}

impl Sizes {
    fn taps(&self) -> usize {
        self.extents[0].kernel * self.extents[1].kernel
    }
}

pub(crate) fn forward(isa: Isa, sizes: Sizes, x: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
    let windows = Windows::new(sizes.batch, sizes.inputs, sizes.extents.map(Axis::forward));
    let depth = sizes.inputs * sizes.taps();
    let weight = Mat::new(weight, [sizes.outputs, depth], depth).transposed();
    let pack = |_: &Phase, outputs, panels: &mut Panels| panels.put(0, weight.block(0..depth, outputs));
    Correlation::new(isa, sizes, windows, sizes.outputs, pack).run(x, bias.map_or(Onto::Zero, Onto::Bias))
}

pub(crate) fn input_gradient(isa: Isa, sizes: Sizes, dy: &[f32], weight: &[f32]) -> Vec<f32> {
    let windows = Windows::new(sizes.batch, sizes.outputs, sizes.extents.map(Axis::backward));
    let taps = sizes.taps();
    let pack = |phase: &Phase, inputs: Range<usize>, panels: &mut Panels| {
        for (output, filter) in weight.chunks(sizes.inputs * taps).enumerate() {
            let filter = Mat::new(filter, [sizes.inputs, taps], taps).transposed();
            if phase.taps.len() == taps {
                panels.put(output * taps, filter.block(0..taps, inputs.clone()));
                continue;
            }
            for (row, tap) in phase.taps.iter().enumerate() {
                panels.put(output * phase.taps.len() + row, filter.block(*tap..tap + 1, inputs.clone()));
            }
        }
    };
    Correlation::new(isa, sizes, windows, sizes.inputs, pack).run(dy, Onto::Zero)
}

/// The sum that the forward pass and the input's gradient have in common.
struct Correlation {
    isa: Isa,
    batch: usize,
    /// Of the target.
    channels: usize,
    windows: Windows,
    phases: Vec<Phase>,
    /// For each block of target channels, each phase's weights.
    weights: Vec<Vec<Panels>>,
}

impl Correlation {
    fn new(
        isa: Isa,
        sizes: Sizes,
        windows: Windows,
        channels: usize,
        pack: impl Fn(&Phase, Range<usize>, &mut Panels) + Sync,
    ) -> Self {
        let (phases, blocks) = (windows.phases(sizes.extents[1].kernel), ranges(channels, WIDEST_PANEL));
        let allocate = |block: Range<usize>| {
            phases.iter().map(|phase| Panels::new(isa, [phase.steps.len(), block.len()])).collect()
        };
        let mut weights: Vec<Vec<_>> = blocks.clone().map(allocate).collect();
        threads::for_each(blocks.zip(&mut weights), |(block, weights)| {
            phases.iter().zip(weights).for_each(|(phase, panels)| pack(phase, block.clone(), panels));
        });
        Self { isa, batch: sizes.batch, channels, windows, phases, weights }
    }

    fn run(&self, source: &[f32], onto: Onto) -> Vec<f32> {
        let (windows, channels) = (&self.windows, self.channels);
        let area = windows.down.target * windows.across.target;
        let mut target = unwritten(self.batch * channels * area);
        let patches = windows.patches(self.batch);
        let parts = MatMut::new(&mut target, [self.batch * channels, area], area)
            .into_blocks([windows.images * channels, windows.rows * windows.across.target]);
        let depth: usize = self.phases.iter().map(|phase| phase.pixels.len() * phase.steps.len()).sum();
        let sums = || Scratch::unwritten(windows.patch_pixels() * self.stride());
        threads::for_each_with(
            threads::in_lots(patches.iter().zip(parts)),
            || (windows.planes(), [sums(), sums()], Ahead::default()),
            |(planes, sums, ahead), lot| {
                let mut lot = lot.into_iter().peekable();
                while let Some((patch, (_, pixels, mut target))) = lot.next() {
                    vectorized!(self.isa, stage(windows, source, patch, planes));
                    ahead.clear();
                    ahead.add_mut(target.block(0..patch.images.len() * channels, 0..pixels.len()));
                    if let Some((next, _)) = lot.peek() {
                        ahead.add(windows.source_of(next, source));
                    }
                    ahead.pace(depth * channels);
                    self.sum_patch(planes, onto, sums, target, ahead);
                }
            },
        );
        target
    }

    /// The distance between two pixels' sums.
    fn stride(&self) -> usize {
        self.channels.min(WIDEST_PANEL).next_multiple_of(LINE)
    }

    /// `target` has a row for each of the patch's planes.
    fn sum_patch(
        &self,
        planes: &[f32],
        onto: Onto,
        [sums, spare]: &mut [Scratch; 2],
        mut target: MatMut,
        ahead: &mut Ahead,
    ) {
        let ([target_planes, area], stride) = (target.shape(), self.stride());
        let images = target_planes / self.channels;
        for (block, weights) in ranges(self.channels, WIDEST_PANEL).zip(&self.weights) {
            let onto = onto.columns(block.clone());
            for (phase, weights) in self.phases.iter().zip(weights) {
                let count = phase.places.partition_point(|place| *place < images * area);
                let left = Gathered { values: planes, rows: &phase.pixels[..count], steps: &phase.steps };
                let is_whole = self.phases.len() == 1;
                let result = if is_whole { &mut *sums } else { &mut *spare };
                multiply(left, weights, onto, MatMut::new(result, [count, block.len()], stride), ahead);
                if !is_whole {
                    for (place, row) in phase.places[..count].iter().zip(spare.chunks(stride)) {
                        sums[place * stride..][..block.len()].copy_from_slice(&row[..block.len()]);
                    }
                }
            }
            for image in 0..images {
                let from = Mat::new(&sums[image * area * stride..], [area, block.len()], stride);
                let first = image * self.channels + block.start;
                vectorized!(
                    self.isa,
                    copy(from.transposed(), target.block(first..first + block.len(), 0..area))
                );
            }
        }
    }
}

fn multiply(left: Gathered, right: &Panels, onto: Onto, mut result: MatMut, ahead: &mut Ahead) {
    let ([rows, cols], depth) = (result.shape(), left.steps.len());
    // A phase that no tap reaches still has to be written.
    for steps in ranges(depth, even_size(depth, DEPTH, 1)).chain((depth == 0).then_some(0..0)) {
        let (first, part) = (steps.start, Gathered { steps: &left.steps[steps], ..left });
        right.multiply(part, first, onto.at_step(first), result.block(0..rows, 0..cols), ahead);
    }
}

/// The forward product with its tables exchanged: a row is a channel's tap, and the sum runs over pixels.
pub(crate) fn weight_gradient(isa: Isa, sizes: Sizes, x: &[f32], dy: &[f32]) -> Vec<f32> {
    let windows = Windows::new(sizes.batch, sizes.inputs, sizes.extents.map(Axis::forward));
    let phase = windows.phases(sizes.extents[1].kernel).remove(0);
    let (depth, width) = (phase.steps.len(), windows.across.target);
    let area = windows.down.target * width;
    let dy = Mat::new(dy, [sizes.batch * sizes.outputs, area], area);
    let patches = windows.patches(sizes.batch);

    // Threads take different output channels. Any that are left over split the patches, and their sums
    // are added in order, so that an equal thread count gives an equal result.
    let share = sizes.outputs.div_ceil(threads::count()).next_multiple_of(WIDEST_PANEL);
    let lots = (threads::count() / sizes.outputs.div_ceil(share)).min(patches.len());
    let lots = patches.chunks(patches.len().div_ceil(lots));
    let mut gradients: Vec<_> = lots.clone().map(|_| unwritten(sizes.outputs * depth)).collect();
    let tasks = lots.zip(&mut gradients).flat_map(|(patches, gradient)| {
        let shares = ranges(sizes.outputs, share).zip(gradient.chunks_mut(share * depth));
        shares.map(move |(outputs, gradient)| (patches, outputs, gradient))
    });
    threads::for_each(tasks, |(patches, outputs, gradient)| {
        let (mut planes, mut panels, mut ahead) =
            (windows.planes(), Panels::new(isa, [0, 0]), Ahead::default());
        let pixels_of = |patch: &Patch| patch.rows.start * width..patch.rows.end * width;
        let part_of = |patch: &Patch, image: usize, block: &Range<usize>| {
            let first = image * sizes.outputs + outputs.start;
            dy.block(first + block.start..first + block.end, pixels_of(patch))
        };
        let blocks = ranges(outputs.len(), WIDEST_PANEL);
        let mut sums: Vec<_> = blocks.clone().map(|block| Scratch::unwritten(depth * block.len())).collect();
        for (index, patch) in patches.iter().enumerate() {
            vectorized!(isa, stage(&windows, x, patch, &mut planes));
            let count = patch.images.len() * pixels_of(patch).len();
            ahead.clear();
            if let Some(next) = patches.get(index + 1) {
                ahead.add(windows.source_of(next, x));
                next.images.clone().for_each(|image| ahead.add(part_of(next, image, &(0..outputs.len()))));
            }
            ahead.pace(count * depth * outputs.len());
            let left = Gathered { values: &planes, rows: &phase.steps, steps: &phase.pixels[..count] };
            for (block, sums) in blocks.clone().zip(&mut sums) {
                panels.reshape([count, block.len()]);
                for (place, image) in patch.images.clone().enumerate() {
                    let part = part_of(patch, image, &block);
                    panels.put(place * part.cols, part.transposed());
                }
                let sums = MatMut::new(sums, [depth, block.len()], block.len());
                multiply(left, &panels, Onto::Zero.at_step(index), sums, &mut ahead);
            }
        }
        for (block, sums) in blocks.zip(sums) {
            let from = Mat::new(&sums, [depth, block.len()], block.len()).transposed();
            let to = MatMut::new(&mut gradient[block.start * depth..], [block.len(), depth], depth);
            vectorized!(isa, copy(from, to));
        }
    });
    let add = |mut total: Vec<f32>, lot: Vec<f32>| {
        total.iter_mut().zip(lot).for_each(|(total, value)| *total += value);
        total
    };
    gradients.into_iter().reduce(add).expect("there is at least one patch")
}
