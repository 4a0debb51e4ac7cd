//! Rotary positions.

use burn::tensor::Tensor;

use super::buffer::{Slot, Target, Unwritten};
use super::host::{self, Host};
use super::simd::{Isa, Vector, vectorized};
use super::threads;
use crate::arguments::Pairing;

/// Turns the pairs of `x`, `[batch, positions, heads, width]`, by `direction` times the table's angles.
/// The table is Burn's, `[positions, width, 2]`: a cosine and a sine for each column.
pub(crate) fn turn(isa: Isa, x: Tensor<4>, table: Tensor<3>, pairing: Pairing, direction: f32) -> Tensor<4> {
    let shape = x.dims();
    let x = Host::new(x);
    let table = Host::new(table);
    let [_, positions, heads, width] = shape;
    assert!(width.is_multiple_of(2), "rotary: the width must be even");
    let mut y = Unwritten::new(x.len());
    let tokens = threads::items_per_task(heads * width);
    let task = tokens * heads * width;
    threads::for_each(x.chunks(task).zip(y.chunks_mut(task)).enumerate(), |(index, (x, y))| {
        for (token, (x, y)) in x.chunks(heads * width).zip(y.chunks_mut(heads * width)).enumerate() {
            let angles = &table[(index * tokens + token) % positions * 2 * width..][..2 * width];
            match pairing {
                Pairing::Neighbours => vectorized!(isa, turn_neighbours(x, angles, direction, y)),
                Pairing::Halves => vectorized!(isa, turn_halves(x, angles, direction, y)),
            }
        }
    });
    // SAFETY: the tasks cover every token, and a token's pairs all its columns.
    host::tensor(unsafe { y.assume_written() }, &shape).typed()
}

/// The compiler vectorises this loop and the next by itself, once it may use the instruction set.
#[inline(always)]
#[allow(clippy::extra_unused_type_parameters)]
fn turn_neighbours<V: Vector>(x: &[f32], angles: &[f32], direction: f32, y: &mut [Slot]) {
    let angles = angles.as_chunks::<4>().0;
    let heads =
        x.as_chunks::<2>().0.chunks(angles.len()).zip(y.as_chunks_mut::<2>().0.chunks_mut(angles.len()));
    for (x, y) in heads {
        for (([even, odd], [cosine, sine, ..]), y) in x.iter().zip(angles).zip(y) {
            let sine = sine * direction;
            y[0].set(even.mul_add(*cosine, -odd * sine));
            y[1].set(odd.mul_add(*cosine, even * sine));
        }
    }
}

#[inline(always)]
#[allow(clippy::extra_unused_type_parameters)]
fn turn_halves<V: Vector>(x: &[f32], angles: &[f32], direction: f32, y: &mut [Slot]) {
    let angles = angles.as_chunks::<4>().0;
    let half = angles.len();
    for (x, y) in x.chunks(2 * half).zip(y.chunks_mut(2 * half)) {
        let (first, second) = x.split_at(half);
        let (new_first, new_second) = y.split_at_mut(half);
        let pairs = first.iter().zip(second).zip(new_first.iter_mut().zip(new_second));
        for (((first, second), (new_first, new_second)), [cosine, sine, ..]) in pairs.zip(angles) {
            let sine = sine * direction;
            new_first.set(first.mul_add(*cosine, -second * sine));
            new_second.set(second.mul_add(*cosine, first * sine));
        }
    }
}
