//! Depthwise convolution, with vectors across channels.
//!
//! A task transposes a few planes of one sample, so that a pixel of them all is one vector. Any kernel, stride and
//! dilation is then a list of offsets, and no lane is wasted on a small image.
#![allow(clippy::needless_range_loop, reason = "constant bounds keep the sums in registers")]

mod geometry;

use self::geometry::{Frame, Sweep, TILE};
use super::buffer::{LINE, Scratch, Slot, Unwritten};
use super::conv::Sizes;
use super::matrix::{Mat, MatMut, copy};
use super::simd::{Isa, Vector, vectorized};
use super::threads;

/// The channels in a task, which no vector is wider than.
const CHANNELS: usize = LINE;
/// The taps whose gradients are summed together.
const TAPS_AT_ONCE: usize = 9;

/// Some channels of one sample.
#[derive(Clone, Copy)]
struct Part {
    channel: usize,
    /// The first plane, counted through all samples.
    plane: usize,
    count: usize,
}

impl Part {
    fn all(sizes: Sizes) -> impl Iterator<Item = Self> {
        let channels = sizes.inputs;
        (0..sizes.batch).flat_map(move |sample| {
            let whole = Self { channel: 0, plane: sample * channels, count: channels };
            whole.split(CHANNELS)
        })
    }

    #[inline(always)]
    fn split(self, size: usize) -> impl Iterator<Item = Self> {
        (0..self.count).step_by(size).map(move |at| Self {
            channel: self.channel + at,
            plane: self.plane + at,
            count: size.min(self.count - at),
        })
    }
}

/// Cuts `len` values for each channel of each sample into those of each part.
fn pieces<T>(sizes: Sizes, values: &mut [T], len: usize) -> impl Iterator<Item = &mut [T]> {
    values.chunks_mut(sizes.inputs * len).flat_map(move |sample| sample.chunks_mut(CHANNELS * len))
}

/// Planes with their channels last, within a margin of zeros.
struct Pixels {
    frame: Frame,
    values: Scratch,
}

impl Pixels {
    fn new(frame: Frame) -> Self {
        Self { frame, values: Scratch::zeros(frame.len * CHANNELS) }
    }

    /// Takes `count` planes from number `first` on.
    #[inline(always)]
    fn read<V: Vector>(&mut self, planes: &[f32], first: usize, count: usize) {
        let [height, width] = self.frame.image;
        let planes = Mat::new(&planes[first * height * width..], [count, height * width], height * width);
        for row in 0..height {
            let to =
                MatMut::new(&mut self.values[self.frame.row(row) * V::LANES..], [width, count], V::LANES);
            copy::<V>(planes.block(0..count, row * width..(row + 1) * width).transposed(), to);
        }
    }

    /// Fills `planes` from the first channels. The frame must have no margin.
    #[inline(always)]
    fn write<V: Vector>(&self, planes: &mut [Slot]) {
        let area = self.frame.len;
        let count = planes.len() / area;
        copy::<V>(
            Mat::new(&self.values, [area, count], V::LANES).transposed(),
            MatMut::new(planes, [count, area], area),
        );
    }
}

pub(crate) fn forward(isa: Isa, sizes: Sizes, x: &[f32], weight: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
    assert_eq!(sizes.inputs, sizes.outputs);
    let (input, sweep) = geometry::forward(sizes);
    let output = Frame::bare(sizes.extents.map(|extent| extent.output));
    let mut y = Unwritten::new(sizes.batch * sizes.outputs * output.len);
    threads::for_each_with(
        Part::all(sizes).zip(pieces(sizes, &mut y, output.len)),
        || [input, Frame::bare([1, sizes.taps()]), output].map(Pixels::new),
        |scratch, (part, y)| vectorized!(isa, convolve(part, &sweep, [x, weight], bias, scratch, y)),
    );
    // SAFETY: the parts cover every plane, and each plane is written whole.
    unsafe { y.assume_written() }
}

#[inline(always)]
fn convolve<V: Vector>(
    part: Part,
    sweep: &Sweep,
    [x, weight]: [&[f32]; 2],
    bias: Option<&[f32]>,
    [input, filter, output]: &mut [Pixels; 3],
    y: &mut [Slot],
) {
    for (own, y) in part.split(V::LANES).zip(y.chunks_mut(V::LANES * output.frame.len)) {
        input.read::<V>(x, own.plane, own.count);
        filter.read::<V>(weight, own.channel, own.count);
        let start = match bias {
            Some(bias) => V::read(&bias[own.channel..]),
            None => V::zero(),
        };
        correlate::<V>(sweep, &input.values, &filter.values, start, &mut output.values);
        output.write::<V>(y);
    }
}

/// What backward works from. It gives the input's gradient if there is a `weight`, and the weight's if there is an `x`.
struct Backward<'a> {
    dy: &'a [f32],
    x: Option<&'a [f32]>,
    weight: Option<&'a [f32]>,
    forward: Sweep,
    phases: Vec<Sweep>,
}

/// The input's gradient if `weight` is given, and those of the weight and the bias if `x` is.
pub(crate) fn backward(
    isa: Isa,
    sizes: Sizes,
    dy: &[f32],
    x: Option<&[f32]>,
    weight: Option<&[f32]>,
) -> [Option<Vec<f32>>; 3] {
    let (input, forward) = geometry::forward(sizes);
    let (slopes, phases) = geometry::backward(sizes);
    let task = Backward { dy, x, weight, forward, phases };
    let result = Frame::bare(input.image);
    let taps = sizes.taps();
    let planes = sizes.batch * sizes.inputs;
    let mut dx = Unwritten::new(weight.map_or(0, |_| planes * result.len));
    // Each plane has a sum for each tap, and then one for the bias.
    let mut sums = Unwritten::new(x.map_or(0, |_| planes * (taps + 1)));
    let mut results = pieces(sizes, &mut dx, result.len);
    let mut sum_pieces = pieces(sizes, &mut sums, taps + 1);
    threads::for_each_with(
        Part::all(sizes).map(move |part| (part, [results.next(), sum_pieces.next()])),
        || [slopes, input, Frame::bare([1, taps]), Frame::bare([1, taps + 1]), result].map(Pixels::new),
        |scratch, (part, results)| vectorized!(isa, differentiate(part, &task, scratch, results)),
    );
    // SAFETY: each is empty, or the parts have written all of it.
    let [dx, sums] = unsafe { [dx.assume_written(), sums.assume_written()] };
    let mut totals = vec![0.0; sizes.inputs * (taps + 1)];
    for sample in sums.chunks(totals.len()) {
        totals.iter_mut().zip(sample).for_each(|(total, sum)| *total += f64::from(*sum));
    }
    let [of_weight, of_bias] = [0..taps, taps..taps + 1].map(|columns| {
        x.map(|_| {
            totals.chunks(taps + 1).flat_map(|row| &row[columns.clone()]).map(|total| *total as f32).collect()
        })
    });
    [weight.map(|_| dx), of_weight, of_bias]
}

#[inline(always)]
fn differentiate<V: Vector>(
    part: Part,
    task: &Backward,
    [slopes, input, filter, totals, result]: &mut [Pixels; 5],
    [mut dx, mut sums]: [Option<&mut [Slot]>; 2],
) {
    for own in part.split(V::LANES) {
        let done = own.channel - part.channel;
        slopes.read::<V>(task.dy, own.plane, own.count);
        if let Some((weight, dx)) = task.weight.zip(dx.as_deref_mut()) {
            filter.read::<V>(weight, own.channel, own.count);
            for phase in &task.phases {
                correlate::<V>(phase, &slopes.values, &filter.values, V::zero(), &mut result.values);
            }
            result.write::<V>(&mut dx[done * result.frame.len..][..own.count * result.frame.len]);
        }
        if let Some((x, sums)) = task.x.zip(sums.as_deref_mut()) {
            input.read::<V>(x, own.plane, own.count);
            sum_products::<V>(&task.forward, &input.values, slopes, &mut totals.values);
            totals.write::<V>(&mut sums[done * totals.frame.len..][..own.count * totals.frame.len]);
        }
    }
}

/// Sets each pixel of the sweep to `start` plus its taps' sum.
#[inline(always)]
fn correlate<V: Vector>(sweep: &Sweep, source: &[f32], filter: &[f32], start: V, result: &mut [f32]) {
    assert!(sweep.reach() * V::LANES <= source.len());
    let [rows, cols] = sweep.counts;
    let step = sweep.source_steps[1] * V::LANES;
    for row in 0..rows {
        for col in (0..cols).step_by(TILE) {
            let corner = source.as_ptr().wrapping_add(row * sweep.source_steps[0] * V::LANES + col * step);
            let mut sums = [start; TILE];
            for tap in &sweep.taps {
                let factor = V::read(&filter[tap.index * V::LANES..][..V::LANES]);
                let first = corner.wrapping_add(tap.offset * V::LANES);
                for pixel in 0..TILE {
                    // SAFETY: the sweep's reach covers whole tiles, and was checked above.
                    sums[pixel] = unsafe { V::load(first.add(pixel * step)) }.mul_add(factor, sums[pixel]);
                }
            }
            let first = sweep.first + row * sweep.result_steps[0] + col * sweep.result_steps[1];
            for pixel in 0..TILE {
                if col + pixel < cols {
                    let at = (first + pixel * sweep.result_steps[1]) * V::LANES;
                    sums[pixel].write(&mut result[at..at + V::LANES]);
                }
            }
        }
    }
}

/// Sets `totals` to each tap's sum, over the forward sweep, of its input times the output's gradient. The sum of
/// that gradient alone comes last.
#[inline(always)]
fn sum_products<V: Vector>(sweep: &Sweep, input: &[f32], slopes: &Pixels, totals: &mut [f32]) {
    assert!(sweep.reach() * V::LANES <= input.len());
    let [rows, cols] = sweep.counts;
    totals.fill(0.0);
    for row in 0..rows {
        let slopes = &slopes.values[slopes.frame.row(row) * V::LANES..][..cols * V::LANES];
        let of_bias = &mut totals[sweep.taps.len() * V::LANES..][..V::LANES];
        let mut sum = V::zero();
        for slope in slopes.chunks_exact(V::LANES) {
            sum = sum + V::read(slope);
        }
        (V::read(of_bias) + sum).write(of_bias);
        for taps in sweep.taps.chunks(TAPS_AT_ONCE) {
            // The last lot repeats a tap where it has too few, and drops those sums.
            let mut starts = [input.as_ptr(); TAPS_AT_ONCE];
            for at in 0..TAPS_AT_ONCE {
                let offset = row * sweep.source_steps[0] + taps[at.min(taps.len() - 1)].offset;
                starts[at] = starts[at].wrapping_add(offset * V::LANES);
            }
            let mut sums = [V::zero(); TAPS_AT_ONCE];
            let mut offset = 0;
            for slope in slopes.chunks_exact(V::LANES) {
                let slope = V::read(slope);
                for at in 0..TAPS_AT_ONCE {
                    // SAFETY: this is a tap of one of the sweep's pixels, whose reach was checked above.
                    sums[at] = unsafe { V::load(starts[at].add(offset)) }.mul_add(slope, sums[at]);
                }
                offset += sweep.source_steps[1] * V::LANES;
            }
            for at in 0..TAPS_AT_ONCE {
                if let Some(tap) = taps.get(at) {
                    let total = &mut totals[tap.index * V::LANES..][..V::LANES];
                    (V::read(total) + sums[at]).write(total);
                }
            }
        }
    }
}
