//! Batch norm with the channels last in memory, as CubeCL's convolutions take and leave them.

use burn::backend::Dispatch;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use cubecl::prelude::*;

use super::launch::{Work, element, launch};
use super::reduce::{add_lots, lots, total};
use crate::batch_norm::{Backward, Forward, Gradients};

/// `parts` is `[lots, channels, 2]`: a lot's mean offset from the first row, and its squares about that.
#[cube(launch)]
fn measure_lots<F: Float>(
    x: &[F],
    parts: &mut [f32],
    channels: usize,
    lots: usize,
    #[define(F)] _dtype: ElemType,
) {
    let channel = ABSOLUTE_POS % channels;
    if ABSOLUTE_POS < lots * channels {
        let origin = f32::cast_from(x[channel]);
        let mut count = 0.0f32;
        let mut mean = 0.0f32;
        let mut squares = 0.0f32;
        for at in range_stepped(ABSOLUTE_POS, x.len(), lots * channels) {
            let value = f32::cast_from(x[at]) - origin;
            let distance = value - mean;
            count += 1.0f32;
            mean += distance / count;
            squares += distance * (value - mean);
        }
        parts[2 * ABSOLUTE_POS] = mean;
        parts[2 * ABSOLUTE_POS + 1] = squares;
    }
}

#[cube(launch)]
fn join_lots<F: Float>(
    x: &[F],
    parts: &[f32],
    moments: &mut [f32],
    channels: usize,
    lots: usize,
    #[comptime] units: usize,
    #[define(F)] _dtype: ElemType,
) {
    let channel = CUBE_POS;
    if channel >= channels {
        terminate!();
    }
    let rows = x.len() / channels;
    let mut sum = 0.0f32;
    for lot in range_stepped(UNIT_POS as usize, lots, units) {
        sum += rows_in(lot, lots, rows) * parts[2 * (lot * channels + channel)];
    }
    let offset = total(sum, units) / f32::cast_from(rows);
    let mut squares = 0.0f32;
    for lot in range_stepped(UNIT_POS as usize, lots, units) {
        let at = 2 * (lot * channels + channel);
        let distance = parts[at] - offset;
        squares += parts[at + 1] + rows_in(lot, lots, rows) * distance * distance;
    }
    let variance = total(squares, units) / f32::cast_from(rows);
    if UNIT_POS == 0 {
        moments[3 * channel] = f32::cast_from(x[channel]);
        moments[3 * channel + 1] = offset;
        moments[3 * channel + 2] = variance;
    }
}

#[cube]
fn rows_in(lot: usize, lots: usize, rows: usize) -> f32 {
    f32::cast_from((rows - 1 - lot) / lots + 1)
}

/// The value in deviations from its channel's mean, and the inverse of that deviation.
#[cube]
fn standardize(value: f32, moments: &[f32], channel: usize, epsilon: f32) -> (f32, f32) {
    let inverse = 1.0f32 / (moments[3 * channel + 2] + epsilon).sqrt();
    ((value - moments[3 * channel] - moments[3 * channel + 1]) * inverse, inverse)
}

#[cube(launch)]
fn normalize<F: Float>(
    x: &[F],
    residual: &[F],
    gamma: &[F],
    beta: &[F],
    moments: &[f32],
    y: &mut [F],
    epsilon: f32,
    #[comptime] has_residual: bool,
    #[comptime] relu: bool,
    #[define(F)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < y.len() {
        let channel = at % gamma.len();
        let (standard, _) = standardize(f32::cast_from(x[at]), moments, channel, epsilon);
        let mut value = standard * f32::cast_from(gamma[channel]) + f32::cast_from(beta[channel]);
        if has_residual {
            value += f32::cast_from(residual[at]);
        }
        if relu {
            value = select(value < 0.0f32, 0.0f32, value);
        }
        y[at] = F::cast_from(value);
    }
}

/// The gradient before the ReLU.
#[cube]
fn masked<F: Float>(dy: &[F], y: &[F], at: usize, #[comptime] relu: bool) -> f32 {
    let mut gradient = f32::cast_from(dy[at]);
    if relu {
        gradient = select(f32::cast_from(y[at]) > 0.0f32, gradient, 0.0f32);
    }
    gradient
}

/// `parts` is `[lots, channels, 2]`: gamma's gradient, then beta's.
#[cube(launch)]
fn sum_lots<F: Float>(
    dy: &[F],
    x: &[F],
    y: &[F],
    moments: &[f32],
    parts: &mut [f32],
    epsilon: f32,
    #[comptime] relu: bool,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < parts.len() / 2 {
        let channel = ABSOLUTE_POS % (moments.len() / 3);
        let mut dot = 0.0f32;
        let mut sum = 0.0f32;
        for at in range_stepped(ABSOLUTE_POS, x.len(), parts.len() / 2) {
            let gradient = masked::<F>(dy, y, at, relu);
            let (standard, _) = standardize(f32::cast_from(x[at]), moments, channel, epsilon);
            dot += gradient * standard;
            sum += gradient;
        }
        parts[2 * ABSOLUTE_POS] = dot;
        parts[2 * ABSOLUTE_POS + 1] = sum;
    }
}

#[cube(launch)]
fn differentiate<F: Float>(
    dy: &[F],
    x: &[F],
    y: &[F],
    gamma: &[F],
    moments: &[f32],
    sums: &[f32],
    dx: &mut [F],
    residual_gradient: &mut [F],
    epsilon: f32,
    count: f32,
    #[comptime] relu: bool,
    #[comptime] writes_residual: bool,
    #[comptime] is_degenerate: bool,
    #[define(F)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < dx.len() {
        let channel = at % gamma.len();
        let gradient = masked::<F>(dy, y, at, relu);
        let (standard, inverse) = standardize(f32::cast_from(x[at]), moments, channel, epsilon);
        let mut centered = gradient - sums[2 * channel + 1] / count;
        if is_degenerate {
            centered *= epsilon * inverse * inverse;
        } else {
            centered -= standard * (sums[2 * channel] / count);
        }
        dx[at] = F::cast_from(centered * f32::cast_from(gamma[channel]) * inverse);
        if writes_residual {
            residual_gradient[at] = F::cast_from(gradient);
        }
    }
}

/// Moves dimension `from` to place `to`. No data moves.
fn move_dimension(tensor: AnyTensor, from: usize, to: usize) -> AnyTensor {
    let mut order: Vec<_> = (0..tensor.shape().len()).filter(|axis| *axis != from).collect();
    order.insert(to, from);
    AnyTensor::new(Dispatch::float_permute(tensor.into_dispatch(), &order))
}

fn channels_last(tensor: AnyTensor) -> AnyTensor {
    let last = tensor.shape().len() - 1;
    move_dimension(tensor, 1, last)
}

fn channels_second(tensor: AnyTensor) -> AnyTensor {
    let last = tensor.shape().len() - 1;
    move_dimension(tensor, last, 1)
}

/// The rows and the channels of a tensor whose channels are last.
fn matrix_shape(x: &AnyTensor) -> [usize; 2] {
    let channels = *x.shape().last().expect("it has channels");
    [x.elements() / channels, channels]
}

pub(crate) fn moments(x: AnyTensor) -> Tensor<2> {
    measure(channels_last(x))
}

fn measure(x: AnyTensor) -> Tensor<2> {
    let (shape @ [_, channels], dtype) = (matrix_shape(&x), element(x.dtype()));
    let lots = lots(shape);
    let (work, outputs) = (Work::Items(lots * channels), [(&[lots, channels, 2][..], DType::F32)]);
    let [parts] = launch("batch_norm_lots", work, [x.clone()], outputs, move |grid, [x], [parts]| {
        measure_lots::launch(&grid.client, grid.count, grid.dim, x, parts, channels, lots, dtype);
    });
    let (work, outputs) = (Work::Rows { rows: channels, width: lots }, [(&[channels, 3][..], DType::F32)]);
    let [moments] =
        launch("batch_norm_moments", work, [x, parts], outputs, move |grid, [x, parts], [moments]| {
            join_lots::launch(
                &grid.client,
                grid.count,
                grid.dim,
                x,
                parts,
                moments,
                channels,
                lots,
                grid.units,
                dtype,
            );
        });
    moments.typed()
}

/// The output, and the moments that it used.
pub(crate) fn forward(pass: Forward) -> (AnyTensor, Tensor<2>) {
    let (x, epsilon, relu, has_residual) =
        (channels_last(pass.x), pass.epsilon as f32, pass.relu, pass.residual.is_some());
    let moments = pass.moments.unwrap_or_else(|| measure(x.clone()));
    let (shape, dtype, work) = (x.shape(), x.dtype(), Work::Items(x.elements()));
    let residual = pass.residual.map_or_else(|| x.clone(), channels_last);
    let inputs = [x, residual, pass.gamma.into(), pass.beta.into(), moments.clone().into()];
    let [y] = launch(
        "batch_norm",
        work,
        inputs,
        [(&shape, dtype)],
        move |grid, [x, residual, gamma, beta, moments], [y]| {
            let (client, dtype) = (&grid.client, element(dtype));
            normalize::launch(
                client,
                grid.count,
                grid.dim,
                x,
                residual,
                gamma,
                beta,
                moments,
                y,
                epsilon,
                has_residual,
                relu,
                dtype,
            );
        },
    );
    (channels_second(y), moments)
}

pub(crate) fn backward(pass: Backward) -> Gradients {
    let is_degenerate = pass.is_degenerate();
    let (dy, x, relu) = (channels_last(pass.dy.clone()), channels_last(pass.x), pass.y.is_some());
    let (y, moments) = (pass.y.map_or_else(|| x.clone(), channels_last), AnyTensor::from(pass.moments));
    let (shape, dtype, epsilon, [rows, channels]) =
        (x.shape(), x.dtype(), pass.epsilon as f32, matrix_shape(&x));

    let (lots, inputs) = (lots([rows, channels]), [dy.clone(), x.clone(), y.clone(), moments.clone()]);
    let (work, outputs) = (Work::Items(lots * channels), [(&[lots, channels, 2][..], DType::F32)]);
    let [parts] =
        launch("batch_norm_sums", work, inputs, outputs, move |grid, [dy, x, y, moments], [parts]| {
            sum_lots::launch(
                &grid.client,
                grid.count,
                grid.dim,
                dy,
                x,
                y,
                moments,
                parts,
                epsilon,
                relu,
                element(dtype),
            );
        });
    let sums = add_lots(parts);
    let writes_residual = pass.wants_residual && relu;
    if !pass.wants_x && !writes_residual {
        return Gradients { x: None, residual: Some(pass.dy), sums };
    }

    let (whole, count) = pass.means.map_or_else(|| (sums.clone(), rows as f32), |means| (means, 1.0));
    let inputs = [dy, x, y, pass.gamma.into(), moments, whole.into()];
    let outputs = [(&shape[..], dtype), (if writes_residual { &shape[..] } else { &[1] }, dtype)];
    let work = Work::Items(rows * channels);
    let [dx, residual] = launch(
        "batch_norm_backward",
        work,
        inputs,
        outputs,
        move |grid, [dy, x, y, gamma, moments, sums], [dx, residual]| {
            let (client, dtype) = (&grid.client, element(dtype));
            differentiate::launch(
                client,
                grid.count,
                grid.dim,
                dy,
                x,
                y,
                gamma,
                moments,
                sums,
                dx,
                residual,
                epsilon,
                count,
                relu,
                writes_residual,
                is_degenerate,
                dtype,
            );
        },
    );
    let residual = if writes_residual { channels_second(residual) } else { pass.dy };
    Gradients { x: Some(channels_second(dx)), residual: Some(residual), sums }
}
