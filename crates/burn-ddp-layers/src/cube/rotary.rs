//! Rotary positions.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::launch::{Work, element, launch};

#[cube(launch)]
fn turn_pairs<F: Float>(
    x: &[F],
    table: &[f32],
    y: &mut [F],
    positions: usize,
    heads: usize,
    width: usize,
    direction: f32,
    #[define(F)] _dtype: ElemType,
) {
    let at = 2 * ABSOLUTE_POS;
    if at < y.len() {
        let angle = 2 * (at / (heads * width) % positions * width + at % width);
        let cosine = table[angle];
        let sine = table[angle + 1] * direction;
        let even = f32::cast_from(x[at]);
        let odd = f32::cast_from(x[at + 1]);
        y[at] = F::cast_from(even * cosine - odd * sine);
        y[at + 1] = F::cast_from(odd * cosine + even * sine);
    }
}

/// As the CPU's.
pub(crate) fn turn(x: Tensor<4>, table: Tensor<3>, direction: f32) -> Tensor<4> {
    let (shape @ [_, positions, heads, width], dtype) = (x.dims(), x.dtype());
    let work = Work::Items(x.shape().num_elements() / 2);
    let [y] =
        launch("rotary", work, [x.into(), table.into()], [(&shape, dtype)], move |grid, [x, table], [y]| {
            let (client, dtype) = (&grid.client, element(dtype));
            turn_pairs::launch(
                client, grid.count, grid.dim, x, table, y, positions, heads, width, direction, dtype,
            );
        });
    y.typed()
}
