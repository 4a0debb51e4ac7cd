//! Where each pixel of a result finds its inputs.
//!
//! The forward pass and the input's gradient are the same kind of sum: a *target* pixel adds up *source*
//! pixels, one for each channel and kernel tap. Sources are first copied into zero-padded planes, a
//! *patch* at a time, so that every one lies at the pixel's offset plus the tap's.

use std::ops::Range;

use super::padding::Table;
use super::source::{Region, Source};
use super::winograd::{self, POINTS, STRIP, mix_rows};
use crate::cpu::buffer::{LINE, Scratch, spread_stride};
use crate::cpu::float::Float;
use crate::cpu::matrix::{Mat, even_size, ranges};
use crate::cpu::product::WIDEST_PANEL;
use crate::cpu::simd::{self, Isa, Vector, vectorized};

/// The target pixels in a patch: enough to repay reading the weights, and few enough to stay in cache.
const PATCH_PIXELS: usize = 256;

/// A convolution along its height or its width.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) input: usize,
    pub(crate) output: usize,
    pub(crate) kernel: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    /// The padding before the first pixel.
    pub(crate) padding: usize,
}

/// Along one axis, target `phase + i * phases.len()` reads source `first + i * step + offset` for each
/// tap and offset of its phase.
pub(super) struct Axis {
    source: usize,
    pub(super) target: usize,
    phases: Vec<Vec<Tap>>,
    first: isize,
    step: usize,
}

#[derive(Clone, Copy)]
struct Tap {
    index: usize,
    offset: usize,
}

impl Axis {
    pub(super) fn forward(extent: Extent) -> Self {
        let taps = (0..extent.kernel).map(|index| Tap { index, offset: index * extent.dilation });
        let source = extent.input;
        let target = extent.output;
        let first = -(extent.padding as isize);
        Self { source, target, phases: vec![taps.collect()], first, step: extent.stride }
    }

    /// For the input's gradient. With a stride, only some taps touch an input pixel, and the pixel's phase says
    /// which.
    pub(super) fn backward(extent: Extent) -> Self {
        let stride = extent.stride as isize;
        let distance =
            |phase: usize, tap: usize| (phase + extent.padding) as isize - (tap * extent.dilation) as isize;
        let first = distance(0, extent.kernel - 1).div_euclid(stride);
        let taps = |phase| {
            let met = (0..extent.kernel).filter(|index| distance(phase, *index) % stride == 0);
            met.map(|index| Tap { index, offset: (distance(phase, index) / stride - first) as usize })
                .collect()
        };
        let phases = (0..extent.stride).map(taps).collect();
        Self { source: extent.output, target: extent.input, phases, first, step: 1 }
    }

    /// The first source pixel that `target` spans, which is negative within the padding.
    fn start(&self, target: usize) -> isize {
        self.first + (target / self.phases.len() * self.step) as isize
    }

    /// Which of the `len` source pixels from the start of `target` are not padding.
    fn inside(&self, target: usize, len: usize) -> Range<usize> {
        let clamp = |source: usize| (source as isize - self.start(target)).clamp(0, len as isize) as usize;
        clamp(0)..clamp(self.source)
    }

    /// How many source pixels this many targets span.
    fn span(&self, targets: usize) -> usize {
        let reach = self.phases.iter().flatten().map(|tap| tap.offset).max().unwrap_or(0);
        (targets.div_ceil(self.phases.len()) - 1) * self.step + reach + 1
    }
}

/// Some whole images, or some target rows of one.
#[derive(Clone)]
pub(super) struct Patch {
    pub(super) images: Range<usize>,
    pub(super) rows: Range<usize>,
}

/// The target pixels that use the same taps. A smaller patch has the first few of them.
pub(super) struct Phase {
    /// Each pixel's offset in the planes.
    pub(super) pixels: Vec<usize>,
    /// Each pixel's position in the patch.
    pub(super) places: Vec<usize>,
    /// The positions of its taps in the kernel.
    pub(super) taps: Vec<usize>,
    /// An offset for every pair of a channel and a tap.
    pub(super) steps: Vec<usize>,
}

pub(super) struct Windows {
    pub(super) down: Axis,
    pub(super) across: Axis,
    pub(super) channels: usize,
    /// The size of a whole patch.
    pub(super) images: usize,
    pub(super) rows: usize,
    /// The padded source pixels that a patch reads of one channel.
    height: usize,
    width: usize,
    /// The distance between two planes.
    plane: usize,
    /// Whether there are planes for each of [Winograd's](winograd) points, with a row for each strip.
    pub(super) in_strips: bool,
}

impl Windows {
    /// For a target that is not empty, and a source of `channels`.
    pub(super) fn new(
        batch: usize,
        channels: usize,
        [down, across]: [Axis; 2],
        in_strips: bool,
        isa: Isa,
    ) -> Self {
        // A patch's pixels are divided among its products. In pairs they take half the room.
        let shares = if in_strips { 2 } else { down.phases.len() * across.phases.len() };
        let pixels = PATCH_PIXELS * shares * if isa.dot().is_some() { 2 } else { 1 };
        let unit = if in_strips { STRIP } else { down.phases.len() };
        let rows = even_size(down.target, pixels.div_ceil(across.target), unit);
        let images = even_size(batch, pixels / (down.target * across.target), 1);
        let height = down.span(rows);
        let width = across.span(across.target);
        let area = width * if in_strips { rows / STRIP } else { height };
        // Planes that are a power of two apart would compete for the same cache sets.
        let plane = area + if area.is_multiple_of(4 * LINE) { LINE } else { 0 };
        Self { down, across, channels, images, rows, height, width, plane, in_strips }
    }

    /// The pixels that are summed for this many rows of one image. In strips, the rows are rounded up to whole
    /// strips.
    pub(super) fn summed_pixels(&self, rows: usize) -> usize {
        self.across.target * if self.in_strips { rows.next_multiple_of(STRIP) } else { rows }
    }

    pub(super) fn patch_pixels(&self) -> usize {
        self.images * self.summed_pixels(self.rows.min(self.down.target))
    }

    /// In strips there is only one phase, and all points use it.
    pub(super) fn phases(&self, kernel_width: usize) -> Vec<Phase> {
        let down = &self.down;
        let across = &self.across;
        let rows = self.rows.min(down.target);
        let one_row = [vec![Tap { index: 0, offset: 0 }]];
        let (phases_down, every) =
            if self.in_strips { (&one_row[..], STRIP) } else { (&down.phases[..], down.phases.len()) };
        let phase_pixels = self.patch_pixels() / (every * across.phases.len());
        let mut phases = Vec::new();
        for (top, taps_down) in phases_down.iter().enumerate() {
            for (left, taps_across) in across.phases.iter().enumerate() {
                let [mut pixels, mut places] = [(); 2].map(|()| Vec::with_capacity(phase_pixels));
                for image in 0..self.images {
                    for (i, y) in (top..rows).step_by(every).enumerate() {
                        let row = image * self.channels * self.plane + i * down.step * self.width;
                        for (j, x) in (left..across.target).step_by(across.phases.len()).enumerate() {
                            pixels.push(row + j * across.step);
                            places.push((image * rows + y) * across.target + x);
                        }
                    }
                }
                let pairs = taps_down.iter().flat_map(|y| taps_across.iter().map(move |x| (y, x)));
                let (taps, offsets): (Vec<_>, Vec<_>) = pairs
                    .map(|(y, x)| (y.index * kernel_width + x.index, y.offset * self.width + x.offset))
                    .unzip();
                let mut steps = Vec::with_capacity(self.channels * offsets.len());
                for channel in 0..self.channels {
                    steps.extend(offsets.iter().map(|offset| channel * self.plane + offset));
                }
                phases.push(Phase { pixels, places, taps, steps });
            }
        }
        phases
    }

    /// A phase's pixels and its steps, if a product of so many columns can leave out their [padding](super::padding).
    ///
    /// That needs full panels, and whole images, whose padding is the same in every patch. In strips it would save only
    /// columns, which does not pay.
    pub(super) fn tables<'a>(&self, phase: &'a Phase, cols: usize) -> Option<[Table<'a>; 2]> {
        let pixels = Table { offsets: &phase.pixels, period: phase.pixels.len() / self.images };
        let steps = Table { offsets: &phase.steps, period: phase.taps.len() };
        (cols >= WIDEST_PANEL && self.rows >= self.down.target && !self.in_strips).then_some([pixels, steps])
    }

    /// For each offset in the plane of a whole image, whether it is padding.
    pub(super) fn padding(&self) -> Vec<bool> {
        let rows = self.down.inside(0, self.height);
        let cols = self.across.inside(0, self.width);
        let mut is_padding = vec![true; self.height * self.width];
        is_padding
            .chunks_mut(self.width)
            .take(rows.end)
            .skip(rows.start)
            .for_each(|row| row[cols.clone()].fill(false));
        is_padding
    }

    /// All of a batch's patches.
    pub(super) fn patches(&self, batch: usize) -> Vec<Patch> {
        let bands = |images: Range<usize>| {
            ranges(self.down.target, self.rows).map(move |rows| Patch { images: images.clone(), rows })
        };
        ranges(batch, self.images).flat_map(bands).collect()
    }

    /// What `patch` reads of the source.
    pub(super) fn region_of(&self, patch: &Patch) -> Region {
        let down = &self.down;
        let width = self.across.source;
        let top = down.start(patch.rows.start).clamp(0, down.source as isize) as usize;
        let rows = down.inside(patch.rows.start, self.height).len();
        let planes = patch.images.start * self.channels..patch.images.end * self.channels;
        (planes, top * width..(top + rows) * width)
    }

    /// Planes for [`Self::stage`], which leaves their side margins at zero.
    pub(super) fn planes(&self) -> Scratch {
        Scratch::zeros(self.point_size() * self.points())
    }

    /// How many sets of planes there are.
    pub(super) fn points(&self) -> usize {
        if self.in_strips { POINTS } else { 1 }
    }

    /// The distance between two points' planes.
    pub(super) fn point_size(&self) -> usize {
        spread_stride(self.images * self.channels * self.plane)
    }

    /// Puts what `patch` reads of `source` into `planes`.
    pub(super) fn stage(&self, isa: Isa, source: Source, patch: &Patch, planes: &mut [f32]) {
        let region = self.region_of(patch);
        match source {
            Source::Halves(values) => self.stage_from(isa, values.block(region.0, region.1), patch, planes),
            _ => self.stage_from(isa, source.read(isa, region, &mut Scratch::stale(0)), patch, planes),
        }
    }

    fn stage_from<T: Float>(&self, isa: Isa, source: Mat<T>, patch: &Patch, planes: &mut [f32]) {
        if self.in_strips {
            vectorized!(isa, mix_strips(self, source, patch, planes))
        } else {
            vectorized!(isa, copy_rows(self, source, patch, planes))
        }
    }
}

#[inline(always)]
fn copy_rows<V: Vector>(windows: &Windows, source: Mat<impl Float>, patch: &Patch, planes: &mut [f32]) {
    let Windows { down, across, height, width, plane, .. } = windows;
    let rows = down.inside(patch.rows.start, *height);
    let cols = across.inside(0, *width);
    if cols.is_empty() {
        return;
    }
    let left = across.first.max(0) as usize;
    let is_banded = windows.rows < down.target;
    for index in 0..source.rows {
        let from = source.row(index);
        let to = &mut planes[index * plane..][..height * width];
        if is_banded {
            // Another band may have had pixels where this one has padding.
            to[..rows.start * width].fill(0.0);
            to[rows.end * width..].fill(0.0);
        }
        for (count, row) in rows.clone().enumerate() {
            let from = &from[count * across.source + left..][..cols.len()];
            simd::copy::<V>(from, &mut to[row * width + cols.start..]);
        }
    }
}

#[inline(always)]
fn mix_strips<V: Vector>(windows: &Windows, source: Mat<impl Float>, patch: &Patch, planes: &mut [f32]) {
    let Windows { down, across, height, width, plane, .. } = windows;
    let inside = down.inside(patch.rows.start, *height);
    let cols = across.inside(0, *width);
    let left = across.first.max(0) as usize;
    let zeros = [Float::narrow(0.0); LINE];
    let padding = Mat::new(&zeros, [source.rows, LINE], 0);
    // One vector's width of a strip goes through all the planes, since a row has few vectors.
    for strip in 0..patch.rows.len().div_ceil(STRIP) {
        for at in V::starts(cols.len()) {
            let mut from = [padding; POINTS];
            for (row, from) in (strip * STRIP..).zip(&mut from).filter(|(row, _)| inside.contains(row)) {
                let start = (row - inside.start) * across.source + left + at;
                *from = source.block(0..source.rows, start..source.cols);
            }
            let to = &mut planes[strip * width + cols.start + at..];
            let lanes = V::LANES.min(cols.len() - at);
            mix_rows::<V, _, _>(&winograd::Source, from, lanes, to, [*plane, windows.point_size()]);
        }
    }
}
