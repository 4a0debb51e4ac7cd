//! The backward pass.

use burn::tensor::{DType, Shape};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate, allocate_shaped, into_contiguous};
use burn_ddp_kernels::cube::team::{self, Team};
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::*;
use crate::arguments::{Backward, Gradients};
use crate::cube::Gpu;
use crate::cube::columns::{Columns, Tiling};
use crate::cube::layout::{allocate_like, channels_last, channels_second, pitch, rows};
use crate::cube::operation::{like, operation};

/// The three tensors that both kernels read, with their pitches.
#[derive(CubeType, CubeLaunch)]
struct Images<F: Float, N: Size> {
    dy: Box<[Vector<F, N>]>,
    x: Box<[Vector<F, N>]>,
    y: Box<[Vector<F, N>]>,
    dy_pitch: usize,
    x_pitch: usize,
    y_pitch: usize,
}

#[cube]
impl<F: Float, N: Size> Images<F, N> {
    /// The gradient before the ReLU.
    fn gradient(&self, row: usize, column: usize, #[comptime] relu: bool) -> Vector<f32, N> {
        let mut gradient = Vector::<f32, N>::cast_from(self.dy[row * self.dy_pitch + column]);
        if relu {
            let zero = Vector::<f32, N>::new(0.0f32);
            let output = Vector::<f32, N>::cast_from(self.y[row * self.y_pitch + column]);
            gradient = select_many(output.greater_than(&zero), gradient, zero);
        }
        gradient
    }

    fn input(&self, row: usize, column: usize) -> Vector<f32, N> {
        Vector::cast_from(self.x[row * self.x_pitch + column])
    }
}

/// `parts` is `[lots, 2, channels]`: gamma's gradient, then beta's.
#[cube(launch)]
fn sum_lots<F: Float, N: Size>(
    images: &Images<F, N>,
    table: &[f32],
    parts: &mut [Vector<f32, N>],
    tiling: &Tiling,
    epsilon: f32,
    #[comptime] relu: bool,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let part = tiling.part(team);
    let moments = Moments::<N>::read(table, part.column);
    let mut dot = Vector::<f32, N>::new(0.0f32);
    let mut sum = Vector::<f32, N>::new(0.0f32);
    for row in range_stepped(part.first, part.end, comptime![team.depth()]) {
        let gradient = images.gradient(row, part.column, relu);
        dot += gradient * moments.center(images.input(row, part.column));
        sum += gradient;
    }
    let dot = team::sum_lane::<N>(dot * moments.inverse(epsilon), team);
    let sum = team::sum_lane::<N>(sum, team);
    if part.is_inside && part.turn == 0 {
        parts[2 * part.lot * tiling.vectors + part.column] = dot;
        parts[(2 * part.lot + 1) * tiling.vectors + part.column] = sum;
    }
}

/// What [`batch_norm_backward`] is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Form {
    relu: bool,
    /// Whether the whole batch's means are given. Otherwise they follow from the lots' sums.
    has_means: bool,
    is_degenerate: bool,
    writes_x: bool,
    writes_residual: bool,
}

#[cube(launch)]
fn batch_norm_backward<F: Float, S: Float, N: Size>(
    images: &Images<F, N>,
    gamma: &[Vector<F, N>],
    table: &[f32],
    means: &[f32],
    parts: &[Vector<f32, N>],
    of_gamma: &mut [Vector<S, N>],
    of_beta: &mut [Vector<S, N>],
    dx: &mut [Vector<F, N>],
    of_residual: &mut [Vector<F, N>],
    tiling: &Tiling,
    epsilon: f32,
    #[comptime] form: Form,
    #[comptime] team: Team,
    #[define(F, S)] _dtypes: [ElemType; 2],
) {
    let part = tiling.part(team);
    let column = part.column;
    let mut dot = Vector::<f32, N>::new(0.0f32);
    let mut sum = Vector::<f32, N>::new(0.0f32);
    for lot in range_stepped(part.turn, tiling.lots, comptime![team.depth()]) {
        dot += parts[2 * lot * tiling.vectors + column];
        sum += parts[(2 * lot + 1) * tiling.vectors + column];
    }
    let dot = team::sum_lane::<N>(dot, team);
    let sum = team::sum_lane::<N>(sum, team);
    if part.is_inside {
        if part.lot == 0 && part.turn == 0 {
            of_gamma[column] = Vector::cast_from(dot);
            of_beta[column] = Vector::cast_from(sum);
        }
        let rows = Vector::<f32, N>::new(f32::cast_from(tiling.rows));
        let mut slope = dot / rows;
        let mut mean = sum / rows;
        if comptime![form.has_means] {
            slope = read_field::<N>(means, column, 0usize, 2usize);
            mean = read_field::<N>(means, column, 1usize, 2usize);
        }
        let moments = Moments::<N>::read(table, column);
        let inverse = moments.inverse(epsilon);
        let scale = inverse * Vector::cast_from(gamma[column]);
        for row in range_stepped(part.first, part.end, comptime![team.depth()]) {
            let gradient = images.gradient(row, column, comptime![form.relu]);
            if comptime![form.writes_x] {
                let mut centered = gradient - mean;
                if comptime![form.is_degenerate] {
                    centered *= Vector::new(epsilon) * inverse * inverse;
                } else {
                    centered -= moments.center(images.input(row, column)) * inverse * slope;
                }
                dx[row * tiling.vectors + column] = Vector::cast_from(centered * scale);
            }
            if comptime![form.writes_residual] {
                of_residual[row * tiling.vectors + column] = Vector::cast_from(gradient);
            }
        }
    }
}

fn images<F: Float, N: Size>(matrices: [&CubeTensor; 3], vector: usize) -> ImagesLaunch<F, N> {
    let [dy, x, y] = matrices.map(flat_arg);
    let [dy_pitch, x_pitch, y_pitch] = matrices.map(|matrix| pitch(matrix, vector));
    ImagesLaunch::new(dy, x, y, dy_pitch, x_pitch, y_pitch)
}

pub(crate) fn backward(_: Gpu, pass: Backward) -> Gradients {
    let form = Form {
        relu: pass.y.is_some(),
        has_means: pass.means.is_some(),
        is_degenerate: pass.is_degenerate(),
        writes_x: pass.wants_x,
        writes_residual: pass.wants_residual && pass.y.is_some(),
    };
    let Backward { dy, x, y, gamma, epsilon, moments, means, sums_dtype, .. } = pass;
    let channels = x.shape()[1];
    let epsilon = epsilon as f32;
    let of_vector = Some((Shape::new([channels]), sums_dtype));
    let outputs = [
        form.writes_x.then(|| like(&x)),
        form.writes_residual.then(|| like(&x)),
        of_vector.clone(),
        of_vector,
    ];
    let unmasked = (pass.wants_residual && !form.relu).then(|| dy.clone());

    let run = move |[dy, x, gamma, table]: [CubeTensor; 4], [y, means]: [Option<CubeTensor>; 2]| {
        let x = channels_last(x);
        let [dx, of_residual] =
            [form.writes_x, form.writes_residual].map(|writes| writes.then(|| allocate_like(&x)));
        let dy = rows(channels_last(dy));
        let x = rows(x);
        let table = into_contiguous(table);
        let y = y.map_or_else(|| x.clone(), |y| rows(channels_last(y)));
        let columns = Columns::new(&[&dy, &x, &y]);

        let parts = allocate_shaped(&x, &[columns.lots(), 2, channels], DType::F32);
        let (count, dim) = columns.grid(&x.client, columns.lots());
        sum_lots::launch(
            &x.client,
            count.clone(),
            dim,
            columns.vector,
            images([&dy, &x, &y], columns.vector),
            flat_arg(&table),
            flat_arg(&parts),
            columns.argument(),
            epsilon,
            form.relu,
            columns.team,
            element(x.dtype),
        );
        let [of_gamma, of_beta] = [(); 2].map(|()| allocate(&x, channels, sums_dtype));
        // Any tensor can stand in for a missing one, since the kernel is compiled not to touch it.
        let or_unused = |tensor: &Option<CubeTensor>| flat_arg(tensor.as_ref().unwrap_or(&parts));
        batch_norm_backward::launch(
            &x.client,
            count,
            dim,
            columns.vector,
            images([&dy, &x, &y], columns.vector),
            flat_arg(&into_contiguous(gamma)),
            flat_arg(&table),
            or_unused(&means.map(into_contiguous)),
            flat_arg(&parts),
            flat_arg(&of_gamma),
            flat_arg(&of_beta),
            or_unused(&dx),
            or_unused(&of_residual),
            columns.argument(),
            epsilon,
            form,
            columns.team,
            [x.dtype, sums_dtype].map(element),
        );
        [dx.map(channels_second), of_residual.map(channels_second), Some(of_gamma), Some(of_beta)]
    };
    let required = [dy, x, gamma.into(), moments.into()];
    let [x, masked, gamma, beta] =
        operation("batch_norm_backward", required, [y, means.map(Into::into)], outputs, run);
    let [gamma, beta] = [gamma, beta].map(|sum| AnyTensor::typed(sum.expect("it was promised")));
    Gradients { x, residual: masked.or(unmasked), gamma, beta }
}
