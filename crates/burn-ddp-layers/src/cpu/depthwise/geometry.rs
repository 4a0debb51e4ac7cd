//! Where a depthwise convolution reads and writes, counted in pixels.

use crate::cpu::conv::{Extent, Sizes};

/// The pixels of a row that are computed together. The last tile of a row reads past its end.
pub(super) const TILE: usize = 8;

/// An image within a margin.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) image: [usize; 2],
    /// The margin above the image, and the one to its left.
    margins: [usize; 2],
    pitch: usize,
    pub(super) len: usize,
}

impl Frame {
    pub(super) fn bare(image: [usize; 2]) -> Self {
        Self::new(image, [0, 0], image, 0)
    }

    /// `size` includes the margins, and `slack` follows the last row.
    fn new(image: [usize; 2], margins: [usize; 2], size: [usize; 2], slack: usize) -> Self {
        Self { image, margins, pitch: size[1], len: size[0] * size[1] + slack }
    }

    /// Where a row of the image starts.
    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> usize {
        (self.margins[0] + row) * self.pitch + self.margins[1]
    }
}

/// One of the kernel's values, and how far from a window's corner its pixel lies.
pub(super) struct Tap {
    pub(super) index: usize,
    pub(super) offset: usize,
}

/// A grid of result pixels that all have the same taps.
pub(super) struct Sweep {
    pub(super) taps: Vec<Tap>,
    /// The grid's rows and columns.
    pub(super) counts: [usize; 2],
    /// From one row or column of the grid to the next, in the source and in the result.
    pub(super) source_steps: [usize; 2],
    pub(super) result_steps: [usize; 2],
    /// The grid's first pixel in the result.
    pub(super) first: usize,
}

impl Sweep {
    /// One past the last pixel of the source that its tiles read.
    pub(super) fn reach(&self) -> usize {
        let [rows, cols] = self.counts;
        let corner =
            (rows - 1) * self.source_steps[0] + (cols.next_multiple_of(TILE) - 1) * self.source_steps[1];
        self.taps.iter().map(|tap| corner + tap.offset + 1).max().unwrap_or(0)
    }
}

/// Each pairing of a tap along the height with one along the width. Those are given as an index and an offset.
fn taps(sizes: Sizes, pitch: usize, [down, across]: [Vec<(usize, usize)>; 2]) -> Vec<Tap> {
    let pair = |(row, below): (usize, usize), (col, right): (usize, usize)| Tap {
        index: row * sizes.extents[1].kernel + col,
        offset: below * pitch + right,
    };
    down.iter().flat_map(|row| across.iter().map(|col| pair(*row, *col))).collect()
}

/// The input's frame, and the sweep that gives the output.
pub(super) fn forward(sizes: Sizes) -> (Frame, Sweep) {
    let [down, across] = sizes.extents;
    let size = sizes.extents.map(|Extent { input, output, kernel, stride, dilation, padding }| {
        (padding + input).max((output - 1) * stride + (kernel - 1) * dilation + 1)
    });
    let frame =
        Frame::new([down.input, across.input], [down.padding, across.padding], size, TILE * across.stride);
    let along = |extent: Extent| Vec::from_iter((0..extent.kernel).map(|tap| (tap, tap * extent.dilation)));
    let sweep = Sweep {
        taps: taps(sizes, frame.pitch, sizes.extents.map(along)),
        counts: [down.output, across.output],
        source_steps: [down.stride * frame.pitch, across.stride],
        result_steps: [across.output, 1],
        first: 0,
    };
    (frame, sweep)
}

/// The frame of the output's gradient, and the sweeps that give the input's.
///
/// Pixels that are a whole number of strides apart are reached by the same taps, and make up one sweep.
pub(super) fn backward(sizes: Sizes) -> (Frame, Vec<Sweep>) {
    let [down, across] = sizes.extents;
    let margin = |extent: Extent| ((extent.kernel - 1) * extent.dilation).div_ceil(extent.stride);
    let size = sizes.extents.map(|extent| {
        margin(extent) + extent.output.max((extent.padding + extent.input - 1) / extent.stride + 1)
    });
    let frame = Frame::new([down.output, across.output], sizes.extents.map(margin), size, TILE);
    let along = |extent: Extent, phase: usize| {
        let distance =
            |tap: usize| margin(extent) * extent.stride + extent.padding + phase - tap * extent.dilation;
        let reaching = (0..extent.kernel).filter(|tap| distance(*tap).is_multiple_of(extent.stride));
        Vec::from_iter(reaching.map(|tap| (tap, distance(tap) / extent.stride)))
    };
    let sweep = |row: usize, col: usize| Sweep {
        taps: taps(sizes, frame.pitch, [along(down, row), along(across, col)]),
        counts: [(down.input - row).div_ceil(down.stride), (across.input - col).div_ceil(across.stride)],
        source_steps: [frame.pitch, 1],
        result_steps: [down.stride * across.input, across.stride],
        first: row * across.input + col,
    };
    let [rows, cols] = sizes.extents.map(|extent| extent.stride.min(extent.input));
    (frame, (0..rows * cols).map(|phase| sweep(phase / cols, phase % cols)).collect())
}
