//! Batch norm, a channel at a time, so that every pass over it but the first finds it in cache.

use std::ops::Range;

use burn::tensor::Tensor;
use burn_ddp_kernels::AnyTensor;

use super::buffer::{Slot, Target, Unwritten};
use super::float::{Float, with_float};
use super::host::{self, Host};
use super::matrix::{Mat, MatMut, ranges};
use super::simd::math::F32_TERMS;
use super::simd::{Isa, Vector, vectorized};
use super::threads;
use crate::arguments::{Backward, Forward, Gradients, Normalized};

/// How a tensor of `[batch, channels, ..]` is read as `[batch, channels, area]`.
struct Planes {
    shape: Vec<usize>,
    batch: usize,
    channels: usize,
    area: usize,
    /// Planes of one value would fill one lane, so such a tensor is read as `[1, channels, batch]`.
    is_transposed: bool,
}

impl Planes {
    fn of(x: &AnyTensor) -> Self {
        let shape = x.shape().to_vec();
        let batch = shape[0];
        let channels = shape[1];
        let area = shape[2..].iter().product();
        let is_transposed = area == 1;
        let (batch, area) = if is_transposed { (1, batch) } else { (batch, area) };
        Self { shape, batch, channels, area, is_transposed }
    }

    fn read<T: Float>(&self, tensor: AnyTensor) -> Host<T> {
        if self.is_transposed {
            Host::of(tensor.reshape(&self.shape[..2]).typed::<2>().transpose())
        } else {
            Host::of(tensor)
        }
    }

    fn restore<T: Float>(&self, tensor: AnyTensor) -> AnyTensor {
        if self.is_transposed {
            let transposed = tensor.reshape(&[self.channels, self.area]).typed::<2>().transpose();
            Host::<T>::of(transposed).into_tensor().reshape(&self.shape)
        } else {
            tensor.reshape(&self.shape)
        }
    }

    /// A row for each sample.
    fn channel<'a, T>(&self, values: &'a [T], channel: usize) -> Mat<'a, T> {
        Mat::new(&values[channel * self.area..], [self.batch, self.area], self.channels * self.area)
    }

    fn channels_per_task(&self) -> usize {
        threads::items_per_task(self.batch * self.area)
    }

    fn tasks(&self) -> impl Iterator<Item = Range<usize>> {
        ranges(self.channels, self.channels_per_task())
    }

    /// The part of `values` that each task writes.
    fn parts<'a, T: Target>(&self, values: &'a mut [T]) -> impl Iterator<Item = MatMut<'a, T>> {
        let width = self.channels * self.area;
        let all = MatMut::of(values, [self.batch, width], width);
        all.into_blocks([self.batch, self.channels_per_task() * self.area]).map(|(_, _, part)| part)
    }

    /// A part's `index`th channel.
    fn channel_mut<'a, T: Target>(&self, part: &'a mut MatMut<T>, index: usize) -> MatMut<'a, T> {
        part.block(0..self.batch, index * self.area..(index + 1) * self.area)
    }

    /// Cuts a slice that has one value for each channel into the tasks' shares.
    fn shares<'a, T>(&self, values: &'a mut [T]) -> impl Iterator<Item = &'a mut [T]> {
        values.chunks_mut(self.channels_per_task())
    }
}

/// A channel's origin, offset and variance, as [`Forward::moments`] has them.
type Moments = [f32; 3];

fn table<const N: usize>(rows: Vec<[f32; N]>) -> Tensor<2> {
    let shape = [rows.len(), N];
    host::tensor(rows.into_flattened(), &shape).typed()
}

fn rows<const N: usize>(table: Tensor<2>) -> Vec<[f32; N]> {
    Host::new(table).as_chunks().0.to_vec()
}

pub(crate) fn moments(isa: Isa, x: AnyTensor) -> Tensor<2> {
    with_float!(x.dtype(), |T| moments_in::<T>(isa, x))
}

/// It leaves the running statistics to its caller.
pub(crate) fn forward(isa: Isa, pass: Forward) -> Normalized {
    with_float!(pass.x.dtype(), |T| forward_in::<T>(isa, pass))
}

pub(crate) fn backward(isa: Isa, pass: Backward) -> Gradients {
    with_float!(pass.x.dtype(), |T| backward_in::<T>(isa, pass))
}

fn moments_in<T: Float>(isa: Isa, x: AnyTensor) -> Tensor<2> {
    let planes = Planes::of(&x);
    let x = planes.read::<T>(x);
    let mut moments = vec![Moments::default(); planes.channels];
    threads::for_each(planes.tasks().zip(planes.shares(&mut moments)), |(channels, moments)| {
        for (channel, moments) in channels.zip(moments) {
            *moments = vectorized!(isa, measure(planes.channel(&x, channel)));
        }
    });
    table(moments)
}

fn forward_in<T: Float>(isa: Isa, pass: Forward) -> Normalized {
    let planes = Planes::of(&pass.x);
    let x = planes.read::<T>(pass.x);
    let residual = pass.residual.map(|residual| planes.read::<T>(residual));
    let gamma = Host::new(pass.gamma);
    let beta = Host::new(pass.beta);
    let measures = pass.moments.is_none();
    let mut moments = pass.moments.map_or_else(|| vec![Moments::default(); planes.channels], rows);
    let mut y = Unwritten::<T>::of(x.len());
    let tasks = planes.tasks().zip(planes.shares(&mut moments)).zip(planes.parts(&mut y));
    threads::for_each(tasks, |((channels, moments), mut y)| {
        for (index, (channel, moments)) in channels.zip(moments).enumerate() {
            let x = planes.channel(&x, channel);
            if measures {
                *moments = vectorized!(isa, measure(x));
            }
            let [origin, offset, variance] = *moments;
            let scale = f64::from(gamma[channel]) * inverse_deviation(variance, pass.epsilon);
            let shift = f64::from(beta[channel]) - f64::from(offset) * scale;
            let line = Line { origin, slope: scale as f32, intercept: shift as f32 };
            let residual = residual.as_deref().map(|residual| planes.channel(residual, channel));
            vectorized!(isa, normalize(x, line, residual, pass.relu, planes.channel_mut(&mut y, index)));
        }
    });
    // SAFETY: the tasks cover every channel, and each channel is written whole.
    let y = unsafe { y.assume_written() };
    Normalized {
        y: planes.restore::<T>(host::tensor(y, &planes.shape)),
        moments: table(moments),
        running: None,
    }
}

fn backward_in<T: Float>(isa: Isa, pass: Backward) -> Gradients {
    let planes = Planes::of(&pass.x);
    let is_degenerate = pass.is_degenerate();
    let mut dy = planes.read::<T>(pass.dy);
    let x = planes.read::<T>(pass.x);
    let y = pass.y.map(|y| planes.read::<T>(y));
    let gamma = Host::new(pass.gamma);
    let moments = rows::<3>(pass.moments);
    let means = pass.means.map(rows::<2>);
    let mut sums = vec![[0.0; 2]; planes.channels];
    // The input's gradient replaces the output's, unless the residual needs that.
    let mut apart = (pass.wants_x && pass.wants_residual).then(|| Unwritten::<T>::of(x.len()));
    let mut parts = apart.iter_mut().flat_map(|dx| planes.parts(dx));
    let tasks = planes.tasks().zip(planes.shares(&mut sums)).zip(planes.parts(dy.make_mut()));
    threads::for_each(tasks.map(move |task| (task, parts.next())), |(((channels, sums), mut dy), mut dx)| {
        for (index, (channel, sums)) in channels.zip(sums).enumerate() {
            let x = planes.channel(&x, channel);
            let y = y.as_deref().map(|y| planes.channel(y, channel));
            let [origin, offset, variance] = moments[channel];
            let offset = f64::from(offset);
            let inverse = inverse_deviation(variance, pass.epsilon);
            let [dot, sum] = vectorized!(isa, mask_and_sum(planes.channel_mut(&mut dy, index), x, y, origin));
            let own = [(dot - offset * sum) * inverse, sum];
            *sums = own.map(|sum| sum as f32);
            if pass.wants_x {
                let own_means = own.map(|sum| sum / (planes.batch * planes.area) as f64);
                let [tilt, mean] = means.as_ref().map_or(own_means, |means| means[channel].map(f64::from));
                let (slope, factor) = if is_degenerate {
                    (0.0, pass.epsilon * inverse.powi(3))
                } else {
                    (-tilt * inverse, inverse)
                };
                let line = Line { origin, slope: slope as f32, intercept: (-mean - offset * slope) as f32 };
                let scale = (f64::from(gamma[channel]) * factor) as f32;
                let dx = dx.as_mut().map(|dx| planes.channel_mut(dx, index));
                vectorized!(isa, differentiate(planes.channel_mut(&mut dy, index), x, line, scale, dx));
            }
        }
    });
    let dy = planes.restore::<T>(dy.into_tensor());
    let (x, residual) = match apart {
        Some(dx) => {
            // SAFETY: the tasks cover every channel, and with `wants_x` each channel is written whole.
            let dx = unsafe { dx.assume_written() };
            (Some(planes.restore::<T>(host::tensor(dx, &planes.shape))), Some(dy))
        }
        None if pass.wants_x => (Some(dy), None),
        None => (None, Some(dy)),
    };
    let field =
        |index: usize| host::tensor(sums.iter().map(|sums| sums[index]).collect(), &[sums.len()]).typed();
    Gradients { x, residual, gamma: field(0), beta: field(1) }
}

fn inverse_deviation(variance: f32, epsilon: f64) -> f64 {
    (f64::from(variance) + epsilon).sqrt().recip()
}

/// `(x - origin) * slope + intercept`.
#[derive(Clone, Copy)]
struct Line {
    origin: f32,
    slope: f32,
    intercept: f32,
}

impl Line {
    #[inline(always)]
    fn at<V: Vector>(self, x: V) -> V {
        (x - V::splat(self.origin)).mul_add(V::splat(self.slope), V::splat(self.intercept))
    }
}

/// How far ahead to prefetch. A channel's planes lie too far apart for the hardware's prefetcher.
#[inline(always)]
fn distance_ahead<T>(channel: Mat<T>) -> usize {
    const PAGE_BYTES: usize = 4096;
    /// Two such channels of each operand fit in the second-level cache.
    const SMALL_BYTES: usize = 128 << 10;
    let to_next_channel = channel.cols;
    let to_next_page = (PAGE_BYTES / size_of::<T>()).div_ceil(channel.cols) * channel.row_stride;
    if channel.rows * channel.cols * size_of::<T>() <= SMALL_BYTES { to_next_channel } else { to_next_page }
}

#[inline(always)]
fn prefetch<V: Vector>(plane: &[impl Target], at: usize) {
    V::prefetch_far(plane.as_ptr().wrapping_add(at).cast());
}

/// Two sums. Each moves from its f32 lanes to an f64 before rounding errors can build up.
struct Sums<V> {
    lanes: [V; 2],
    terms: usize,
    totals: [f64; 2],
}

impl<V: Vector> Sums<V> {
    #[inline(always)]
    fn new() -> Self {
        Self { lanes: [V::zero(); 2], terms: 0, totals: [0.0; 2] }
    }

    /// Adds `value * factor` to the first, and `value` to the second.
    #[inline(always)]
    fn add(&mut self, value: V, factor: V) {
        self.lanes = [value.mul_add(factor, self.lanes[0]), self.lanes[1] + value];
        self.terms += 1;
        if self.terms == F32_TERMS {
            *self = Self { totals: self.totals(), ..Self::new() };
        }
    }

    #[inline(always)]
    fn totals(&self) -> [f64; 2] {
        [self.totals[0] + f64::from(self.lanes[0].sum()), self.totals[1] + f64::from(self.lanes[1].sum())]
    }
}

#[inline(always)]
fn measure<V: Vector>(x: Mat<impl Float>) -> Moments {
    let around = |origin: f32, [square, sum]: [f64; 2]| {
        let count = (x.rows * x.cols) as f64;
        [origin, (sum / count) as f32, (square / count - (sum / count).powi(2)) as f32]
    };
    let first = x.row(0)[0].widen();
    let [_, offset, _] = around(first, sum_around::<V>(x, first));
    around(first + offset, sum_around::<V>(x, first + offset))
}

/// The sums of the squared and the plain distances from `origin`.
#[inline(always)]
fn sum_around<V: Vector>(x: Mat<impl Float>, origin: f32) -> [f64; 2] {
    let mut sums = Sums::<V>::new();
    let ahead = distance_ahead(x);
    for sample in 0..x.rows {
        let x = x.row(sample);
        for at in V::starts(x.len()) {
            prefetch::<V>(x, at + ahead);
            let distance = V::read_or(&x[at..], origin) - V::splat(origin);
            sums.add(distance, distance);
        }
    }
    sums.totals()
}

#[inline(always)]
fn normalize<V: Vector>(
    x: Mat<impl Float>,
    line: Line,
    residual: Option<Mat<impl Float>>,
    relu: bool,
    mut y: MatMut<Slot<impl Float>>,
) {
    let ahead = distance_ahead(x);
    for sample in 0..x.rows {
        let x = x.row(sample);
        let residual = residual.map(|residual| residual.row(sample));
        let y = y.row(sample);
        for at in V::starts(x.len()) {
            prefetch::<V>(y, at + ahead);
            let mut value = line.at(V::read(&x[at..]));
            if let Some(residual) = residual {
                prefetch::<V>(residual, at + ahead);
                value = value + V::read(&residual[at..]);
            }
            if relu {
                value = value.if_below(V::zero(), V::zero(), value);
            }
            value.write(&mut y[at..]);
        }
    }
}

/// Clears the gradient where the ReLU's output `y` was 0. Returns the sums of `dy * (x - origin)` and `dy`.
#[inline(always)]
fn mask_and_sum<V: Vector>(
    mut dy: MatMut<impl Float>,
    x: Mat<impl Float>,
    y: Option<Mat<impl Float>>,
    origin: f32,
) -> [f64; 2] {
    let mut sums = Sums::<V>::new();
    let ahead = distance_ahead(x);
    for sample in 0..x.rows {
        let dy = dy.row(sample);
        let x = x.row(sample);
        let y = y.map(|y| y.row(sample));
        for at in V::starts(x.len()) {
            prefetch::<V>(dy, at + ahead);
            prefetch::<V>(x, at + ahead);
            let mut gradient = V::read(&dy[at..]);
            if let Some(y) = y {
                prefetch::<V>(y, at + ahead);
                gradient = V::zero().if_below(V::read(&y[at..]), gradient, V::zero());
                gradient.write(&mut dy[at..]);
            }
            sums.add(gradient, V::read_or(&x[at..], origin) - V::splat(origin));
        }
    }
    sums.totals()
}

/// Writes `(dy + line(x)) * scale` to `dx`, or else over `dy`.
#[inline(always)]
fn differentiate<V: Vector>(
    mut dy: MatMut<impl Float>,
    x: Mat<impl Float>,
    line: Line,
    scale: f32,
    mut dx: Option<MatMut<Slot<impl Float>>>,
) {
    let ahead = distance_ahead(x);
    for sample in 0..x.rows {
        let dy = dy.row(sample);
        let x = x.row(sample);
        let mut dx = dx.as_mut().map(|dx| dx.row(sample));
        for at in V::starts(x.len()) {
            let value = (V::read(&dy[at..]) + line.at(V::read(&x[at..]))) * V::splat(scale);
            if let Some(dx) = &mut dx {
                prefetch::<V>(dx, at + ahead);
                value.write(&mut dx[at..]);
            } else {
                prefetch::<V>(dy, at + ahead);
                value.write(&mut dy[at..]);
            }
        }
    }
}
