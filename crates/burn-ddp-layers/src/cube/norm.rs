//! Layer norm and RMS norm, with a cube for each row.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::launch::{Work, element, launch};
use super::reduce::{add_lots, lots, total};
use crate::norm::RowNorm;

/// A row's origin, its mean's offset from that, and the inverse of its deviation.
#[cube]
fn measure<F: Float>(
    x: &[F],
    start: usize,
    width: usize,
    epsilon: f32,
    #[comptime] centers: bool,
    #[comptime] units: usize,
) -> (f32, f32, f32) {
    let count = f32::cast_from(width);
    let mut origin = 0.0f32;
    let mut offset = 0.0f32;
    if centers {
        origin = f32::cast_from(x[start]);
        let mut sum = 0.0f32;
        for at in range_stepped(UNIT_POS as usize, width, units) {
            sum += f32::cast_from(x[start + at]) - origin;
        }
        offset = total(sum, units) / count;
    }
    let mut square = 0.0f32;
    for at in range_stepped(UNIT_POS as usize, width, units) {
        let distance = f32::cast_from(x[start + at]) - origin - offset;
        square += distance * distance;
    }
    (origin, offset, 1.0f32 / (total(square, units) / count + epsilon).sqrt())
}

#[cube(launch)]
fn normalize<F: Float>(
    x: &[F],
    gamma: &[F],
    beta: &[F],
    y: &mut [F],
    epsilon: f32,
    #[comptime] centers: bool,
    #[comptime] has_beta: bool,
    #[comptime] units: usize,
    #[define(F)] _dtype: ElemType,
) {
    let width = gamma.len();
    if CUBE_POS >= y.len() / width {
        terminate!();
    }
    let start = CUBE_POS * width;
    let (origin, offset, scale) = measure::<F>(x, start, width, epsilon, centers, units);
    for at in range_stepped(UNIT_POS as usize, width, units) {
        let mut value = (f32::cast_from(x[start + at]) - origin - offset) * scale * f32::cast_from(gamma[at]);
        if has_beta {
            value += f32::cast_from(beta[at]);
        }
        y[start + at] = F::cast_from(value);
    }
}

/// It also leaves each row's three moments.
#[cube(launch)]
fn differentiate<F: Float>(
    dy: &[F],
    x: &[F],
    gamma: &[F],
    dx: &mut [F],
    moments: &mut [f32],
    epsilon: f32,
    #[comptime] centers: bool,
    #[comptime] is_degenerate: bool,
    #[comptime] units: usize,
    #[define(F)] _dtype: ElemType,
) {
    let width = gamma.len();
    if CUBE_POS >= dx.len() / width {
        terminate!();
    }
    let start = CUBE_POS * width;
    let (origin, offset, scale) = measure::<F>(x, start, width, epsilon, centers, units);
    if UNIT_POS == 0 {
        moments[3 * CUBE_POS] = origin;
        moments[3 * CUBE_POS + 1] = offset;
        moments[3 * CUBE_POS + 2] = scale;
    }
    let mut sum = 0.0f32;
    let mut dot = 0.0f32;
    for at in range_stepped(UNIT_POS as usize, width, units) {
        let scaled = f32::cast_from(dy[start + at]) * f32::cast_from(gamma[at]);
        sum += scaled;
        dot += scaled * (f32::cast_from(x[start + at]) - origin - offset) * scale;
    }
    let mut mean = 0.0f32;
    if centers {
        mean = total(sum, units) / f32::cast_from(width);
    }
    let mut slope = total(dot, units) / f32::cast_from(width);
    let mut factor = scale;
    if is_degenerate {
        slope = 0.0f32;
        factor *= epsilon * scale * scale;
    }
    // A lone value is its own mean. A fused multiply-add below would leave the rounding of that mean.
    if centers && width == 1 {
        factor = 0.0f32;
    }
    for at in range_stepped(UNIT_POS as usize, width, units) {
        let scaled = f32::cast_from(dy[start + at]) * f32::cast_from(gamma[at]);
        let standard = (f32::cast_from(x[start + at]) - origin - offset) * scale;
        dx[start + at] = F::cast_from((scaled - mean - standard * slope) * factor);
    }
}

/// `parts` is `[lots, 2, width]`: gamma's gradient, then beta's.
#[cube(launch)]
fn sum_columns<F: Float>(
    dy: &[F],
    x: &[F],
    moments: &[f32],
    parts: &mut [f32],
    width: usize,
    lots: usize,
    #[define(F)] _dtype: ElemType,
) {
    let lot = ABSOLUTE_POS / width;
    let column = ABSOLUTE_POS % width;
    if lot < lots {
        let mut dot = 0.0f32;
        let mut sum = 0.0f32;
        for row in range_stepped(lot, x.len() / width, lots) {
            let gradient = f32::cast_from(dy[row * width + column]);
            let distance = f32::cast_from(x[row * width + column]) - moments[3 * row] - moments[3 * row + 1];
            dot += gradient * distance * moments[3 * row + 2];
            sum += gradient;
        }
        parts[2 * lot * width + column] = dot;
        parts[(2 * lot + 1) * width + column] = sum;
    }
}

pub(crate) fn forward(norm: RowNorm, x: Tensor<2>, gamma: Tensor<1>, beta: Option<Tensor<1>>) -> Tensor<2> {
    let (shape @ [rows, width], dtype, has_beta) = (x.dims(), x.dtype(), beta.is_some());
    let inputs = [x.into(), beta.unwrap_or_else(|| gamma.clone()).into(), gamma.into()];
    let [y] = launch(
        "norm",
        Work::Rows { rows, width },
        inputs,
        [(&shape, dtype)],
        move |grid, [x, beta, gamma], [y]| {
            let (client, epsilon, dtype) = (&grid.client, norm.epsilon as f32, element(dtype));
            normalize::launch(
                client,
                grid.count,
                grid.dim,
                x,
                gamma,
                beta,
                y,
                epsilon,
                norm.centers,
                has_beta,
                grid.units,
                dtype,
            );
        },
    );
    y.typed()
}

/// The input's gradient, and gamma's and beta's as two rows.
pub(crate) fn backward(norm: RowNorm, dy: Tensor<2>, x: Tensor<2>, gamma: Tensor<1>) -> [Tensor<2>; 2] {
    let (shape @ [rows, width], dtype) = (x.dims(), x.dtype());
    let inputs = [dy.clone().into(), x.clone().into(), gamma.into()];
    let (work, outputs) = (Work::Rows { rows, width }, [(&shape[..], dtype), (&[rows, 3][..], DType::F32)]);
    let [dx, moments] =
        launch("norm_backward", work, inputs, outputs, move |grid, [dy, x, gamma], [dx, moments]| {
            let (client, epsilon, dtype) = (&grid.client, norm.epsilon as f32, element(dtype));
            differentiate::launch(
                client,
                grid.count,
                grid.dim,
                dy,
                x,
                gamma,
                dx,
                moments,
                epsilon,
                norm.centers,
                norm.is_degenerate(width),
                grid.units,
                dtype,
            );
        });

    let (lots, inputs) = (lots(shape), [dy.into(), x.into(), moments]);
    let (work, outputs) = (Work::Items(lots * width), [(&[lots, 2, width][..], DType::F32)]);
    let [parts] = launch("norm_sums", work, inputs, outputs, move |grid, [dy, x, moments], [parts]| {
        sum_columns::launch(
            &grid.client,
            grid.count,
            grid.dim,
            dy,
            x,
            moments,
            parts,
            width,
            lots,
            element(dtype),
        );
    });
    [dx.typed(), add_lots(parts)]
}
