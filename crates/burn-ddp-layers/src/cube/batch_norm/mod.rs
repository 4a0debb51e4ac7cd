//! Batch norm with the channels last in memory, as convolutions take and leave them.
//!
//! Each pass is two launches. The first leaves each lot's sums. In the second, every team joins those of its own
//! channels, which costs less than a launch in between would.

mod backward;
mod forward;

use cubecl::prelude::*;

pub(crate) use self::backward::backward;
pub(crate) use self::forward::{forward, moments};

/// A vector of channels' statistics. The mean is an origin plus an offset.
#[derive(CubeType, Clone, Copy)]
struct Moments<N: Size> {
    origin: Vector<f32, N>,
    offset: Vector<f32, N>,
    variance: Vector<f32, N>,
}

/// One of the `fields` that a table has for each channel, for a vector of channels.
#[cube]
fn read_field<N: Size>(
    table: &[f32],
    column: usize,
    #[comptime] field: usize,
    #[comptime] fields: usize,
) -> Vector<f32, N> {
    let mut values = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..N::value() {
        values.insert(index, table[(column * N::value() + index) * fields + field]);
    }
    values
}

#[cube]
fn write_field<N: Size>(
    table: &mut [f32],
    column: usize,
    #[comptime] field: usize,
    #[comptime] fields: usize,
    values: Vector<f32, N>,
) {
    #[unroll]
    for index in 0..N::value() {
        table[(column * N::value() + index) * fields + field] = values.extract(index);
    }
}

#[cube]
impl<N: Size> Moments<N> {
    fn read(table: &[f32], column: usize) -> Moments<N> {
        Moments::<N> {
            origin: read_field::<N>(table, column, 0usize, 3usize),
            offset: read_field::<N>(table, column, 1usize, 3usize),
            variance: read_field::<N>(table, column, 2usize, 3usize),
        }
    }

    fn write(&self, table: &mut [f32], column: usize) {
        write_field::<N>(table, column, 0usize, 3usize, self.origin);
        write_field::<N>(table, column, 1usize, 3usize, self.offset);
        write_field::<N>(table, column, 2usize, 3usize, self.variance);
    }

    /// The inverse of the deviation.
    fn inverse(&self, epsilon: f32) -> Vector<f32, N> {
        Vector::new(1.0f32) / (self.variance + Vector::new(epsilon)).sqrt()
    }

    /// The distance from the mean.
    fn center(&self, value: Vector<f32, N>) -> Vector<f32, N> {
        value - self.origin - self.offset
    }
}
