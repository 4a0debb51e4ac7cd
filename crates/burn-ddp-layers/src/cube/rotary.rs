//! Rotary positions.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::launch::{Work, element, launch};
use crate::rotary::Pairing;

#[cube(launch)]
fn turn_pairs<F: Float>(
    x: &[F],
    table: &[f32],
    y: &mut [F],
    positions: usize,
    heads: usize,
    width: usize,
    stride: usize,
    partner: usize,
    direction: f32,
    #[define(F)] _dtype: ElemType,
) {
    let at = 2 * ABSOLUTE_POS;
    if at < y.len() {
        let angle = 2 * (at / (heads * width) % positions * width + at % width);
        let cosine = table[angle];
        let sine = table[angle + 1] * direction;
        let own = at - at % width + at % width / 2 * stride;
        let first = f32::cast_from(x[own]);
        let second = f32::cast_from(x[own + partner]);
        y[own] = F::cast_from(first * cosine - second * sine);
        y[own + partner] = F::cast_from(second * cosine + first * sine);
    }
}

/// As the CPU's.
pub(crate) fn turn(x: Tensor<4>, table: Tensor<3>, pairing: Pairing, direction: f32) -> Tensor<4> {
    let (shape @ [_, positions, heads, width], dtype) = (x.dims(), x.dtype());
    // The columns from one pair to the next, and between the two of a pair.
    let (stride, partner) = if pairing == Pairing::Halves { (1, width / 2) } else { (2, 1) };
    let work = Work::Items(x.shape().num_elements() / 2);
    let [y] =
        launch("rotary", work, [x.into(), table.into()], [(&shape, dtype)], move |grid, [x, table], [y]| {
            let (client, dtype) = (&grid.client, element(dtype));
            turn_pairs::launch(
                client, grid.count, grid.dim, x, table, y, positions, heads, width, stride, partner,
                direction, dtype,
            );
        });
    y.typed()
}
