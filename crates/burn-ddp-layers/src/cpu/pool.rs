//! Max and average pooling, with vectors across planes, so that no lane is wasted on a small image.

use super::buffer::{LINE, Scratch, Slot, Unwritten};
use super::float::Float;
use super::matrix::{Mat, MatMut, copy};
use super::simd::{Isa, Vector, vectorized};
use super::threads;

/// The input pixels of one output pixel, along one axis. There is at least one.
pub(crate) struct Window {
    pub(crate) pixels: Vec<usize>,
    /// What an average divides by. It may count padding.
    pub(crate) count: usize,
}

pub(crate) struct Pooling {
    pub(crate) takes_largest: bool,
    /// The input's height and width.
    pub(crate) image: [usize; 2],
    /// A window for each row of the output, and one for each column.
    pub(crate) windows: [Vec<Window>; 2],
}

impl Pooling {
    /// Those of the input and the output.
    fn areas(&self) -> [usize; 2] {
        [self.image[0] * self.image[1], self.windows[0].len() * self.windows[1].len()]
    }
}

/// The result, and for max pooling each winner's place in its window, in a layout that only [`backward`] reads.
pub(crate) fn forward<T: Float>(isa: Isa, pooling: &Pooling, x: &[T]) -> (Vec<T>, Vec<f32>) {
    let [from, to] = pooling.areas();
    let planes = x.len() / from;
    let mut y = Unwritten::<T>::of(planes * to);
    let mut winners = vec![0.0; if pooling.takes_largest { planes.next_multiple_of(LINE) * to } else { 0 }];
    let mut parts = winners.chunks_mut(LINE * to);
    let tasks = x.chunks(LINE * from).zip(y.chunks_mut(LINE * to));
    threads::for_each_with(
        tasks.map(|task| (task, parts.next().unwrap_or_default())),
        || [from, to].map(|area| Scratch::zeros(LINE * area)),
        |scratch, ((x, y), winners)| vectorized!(isa, pool(pooling, x, y, winners, scratch)),
    );
    // SAFETY: each task has written all of its planes.
    (unsafe { y.assume_written() }, winners)
}

pub(crate) fn backward<T: Float>(isa: Isa, pooling: &Pooling, dy: &[T], winners: &[f32]) -> Vec<T> {
    let [from, to] = pooling.areas();
    let mut dx = Unwritten::<T>::of(dy.len() / to * from);
    let mut parts = winners.chunks(LINE * to);
    let tasks = dy.chunks(LINE * to).zip(dx.chunks_mut(LINE * from));
    threads::for_each_with(
        tasks.map(|task| (task, parts.next().unwrap_or_default())),
        || [from, to].map(|area| Scratch::zeros(LINE * area)),
        |scratch, ((dy, dx), winners)| vectorized!(isa, spread(pooling, dy, dx, winners, scratch)),
    );
    // SAFETY: each task has written all of its planes.
    unsafe { dx.assume_written() }
}

/// Gives `pixels` a line for each pixel, with a value for each of the `planes`.
#[inline(always)]
fn to_pixels<V: Vector>(planes: &[impl Float], pixels: &mut [f32]) {
    let area = pixels.len() / LINE;
    let count = planes.len() / area;
    copy::<V>(Mat::new(planes, [count, area], area).transposed(), MatMut::new(pixels, [area, count], LINE));
}

#[inline(always)]
fn to_planes<V: Vector>(pixels: &[f32], planes: &mut [Slot<impl Float>]) {
    let area = pixels.len() / LINE;
    let count = planes.len() / area;
    copy::<V>(Mat::new(pixels, [area, count], LINE).transposed(), MatMut::new(planes, [count, area], area));
}

/// Calls `visit` with each output vector's offset, its first lane, and its windows down and across.
#[inline(always)]
fn for_each_window<V: Vector>(pooling: &Pooling, mut visit: impl FnMut(usize, usize, &Window, &Window)) {
    let mut line = 0;
    for down in &pooling.windows[0] {
        for across in &pooling.windows[1] {
            for lane in V::starts(LINE) {
                visit(line + lane, lane, down, across);
            }
            line += LINE;
        }
    }
}

/// `then` where `value` is larger than `largest`, or is NaN.
#[inline(always)]
fn if_wins<V: Vector>(value: V, largest: V, then: V, otherwise: V) -> V {
    let of_a_number = largest.if_below(value, then, otherwise);
    value.if_below(V::splat(1.0), of_a_number, V::zero().if_below(value, of_a_number, then))
}

#[inline(always)]
fn pool<V: Vector>(
    pooling: &Pooling,
    x: &[impl Float],
    y: &mut [Slot<impl Float>],
    winners: &mut [f32],
    [inputs, outputs]: &mut [Scratch; 2],
) {
    let (inputs, outputs) = (&mut inputs[..], &mut outputs[..]);
    to_pixels::<V>(x, inputs);
    for_each_window::<V>(
        pooling,
        #[inline(always)]
        |at, lane, down, across| {
            let [mut sum, mut largest, mut winner, mut place] =
                [V::zero(), V::splat(f32::NEG_INFINITY), V::zero(), V::zero()];
            for row in &down.pixels {
                for col in &across.pixels {
                    let value = V::read(&inputs[(row * pooling.image[1] + col) * LINE + lane..]);
                    sum = sum + value;
                    winner = if_wins(value, largest, place, winner);
                    largest = if_wins(value, largest, value, largest);
                    place = place + V::splat(1.0);
                }
            }
            if pooling.takes_largest {
                largest.write(&mut outputs[at..]);
                winner.write(&mut winners[at..]);
            } else {
                (sum / V::splat((down.count * across.count) as f32)).write(&mut outputs[at..]);
            }
        },
    );
    to_planes::<V>(outputs, y);
}

#[inline(always)]
fn spread<V: Vector>(
    pooling: &Pooling,
    dy: &[impl Float],
    dx: &mut [Slot<impl Float>],
    winners: &[f32],
    [inputs, outputs]: &mut [Scratch; 2],
) {
    let (inputs, outputs) = (&mut inputs[..], &mut outputs[..]);
    to_pixels::<V>(dy, outputs);
    inputs.fill(0.0);
    for_each_window::<V>(
        pooling,
        #[inline(always)]
        |at, lane, down, across| {
            let mut share = V::read(&outputs[at..]);
            // How many places the winner is ahead. In an average, every place has won.
            let [mut ahead, mut step] = [V::zero(); 2];
            if pooling.takes_largest {
                [ahead, step] = [V::read(&winners[at..]), V::splat(1.0)];
            } else {
                share = share / V::splat((down.count * across.count) as f32);
            }
            for row in &down.pixels {
                for col in &across.pixels {
                    let total = &mut inputs[(row * pooling.image[1] + col) * LINE + lane..];
                    (V::read(total) + (ahead * ahead).if_below(V::splat(0.5), share, V::zero())).write(total);
                    ahead = ahead - step;
                }
            }
        },
    );
    to_planes::<V>(inputs, dx);
}
