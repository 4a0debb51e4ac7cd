//! Sums along rows, within a cube, and down columns, in two launches.

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use cubecl::prelude::*;

use super::launch::{Work, launch};

/// Every unit of the cube gets the sum, or the largest, of all their values.
#[cube]
fn across_units(value: f32, #[comptime] units: usize, #[comptime] largest: bool) -> f32 {
    let mut values = Shared::<[f32]>::new_slice(units);
    let unit = UNIT_POS as usize;
    values[unit] = value;
    sync_cube();
    #[unroll]
    for round in 0..comptime![units.ilog2() as usize] {
        let half = comptime![units >> (round + 1)];
        if unit < half {
            if largest {
                values[unit] = max(values[unit], values[unit + half]);
            } else {
                values[unit] += values[unit + half];
            }
        }
        sync_cube();
    }
    let result = values[0];
    // The next use of this memory must not start before everyone has read it.
    sync_cube();
    result
}

#[cube]
pub(super) fn total(value: f32, #[comptime] units: usize) -> f32 {
    across_units(value, units, false)
}

/// The largest of the `len` values from `start` on.
#[cube]
pub(super) fn row_largest<F: Float>(values: &[F], start: usize, len: usize, #[comptime] units: usize) -> f32 {
    let mut largest = f32::cast_from(values[start]);
    for at in range_stepped(UNIT_POS as usize, len, units) {
        largest = max(largest, f32::cast_from(values[start + at]));
    }
    across_units(largest, units, true)
}

/// Into how many *lots* the rows of a matrix are dealt, like cards. One unit sums one lot of one column,
/// so that neighbouring units read neighbouring memory.
pub(super) fn lots([rows, columns]: [usize; 2]) -> usize {
    const FEWEST_ROWS: usize = 16;
    const ENOUGH_UNITS: usize = 1 << 17;
    rows.div_ceil(FEWEST_ROWS).min(ENOUGH_UNITS.div_ceil(columns))
}

#[cube(launch)]
fn add_lots_kernel(parts: &[f32], sums: &mut [f32], lots: usize, #[comptime] units: usize) {
    let column = CUBE_POS;
    if column >= sums.len() {
        terminate!();
    }
    let mut sum = 0.0f32;
    for lot in range_stepped(UNIT_POS as usize, lots, units) {
        sum += parts[lot * sums.len() + column];
    }
    let sum = total(sum, units);
    if UNIT_POS == 0 {
        sums[column] = sum;
    }
}

/// Sums f32 `parts` of three dimensions over the first.
pub(super) fn add_lots(parts: AnyTensor) -> Tensor<2> {
    let [lots, rows, columns] = parts.shape().dims();
    let work = Work::Rows { rows: rows * columns, width: lots };
    let [sums] =
        launch("add_lots", work, [parts], [(&[rows, columns], DType::F32)], move |grid, [parts], [sums]| {
            add_lots_kernel::launch(&grid.client, grid.count, grid.dim, parts, sums, lots, grid.units);
        });
    sums.typed()
}
