//! The forward pass, which also updates the running statistics.

use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, into_contiguous};
use burn_ddp_kernels::cube::team::{self, Team};
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::*;
use crate::arguments::{Forward, Normalized};
use crate::cube::Gpu;
use crate::cube::columns::{Columns, Part, Tiling};
use crate::cube::layout::{allocate_like, channels_last, channels_second, pitch, rows, sizes};
use crate::cube::operation::{like, operation, single};

/// `parts` is `[lots, 2, channels]`: a lot's mean offset from the first row, and its squares about that mean.
#[cube(launch)]
fn measure_lots<F: Float, N: Size>(
    x: &[Vector<F, N>],
    parts: &mut [Vector<f32, N>],
    tiling: &Tiling,
    pitch: usize,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let part = tiling.part(team);
    if part.lot >= tiling.lots {
        terminate!();
    }
    // Each unit sums squares about its own first value. That avoids cancellation when the mean is far larger than the
    // deviation.
    let first = Vector::<f32, N>::cast_from(x[min(part.first, part.end - 1) * pitch + part.column]);
    let mut count = 0.0f32;
    let mut sum = Vector::<f32, N>::new(0.0f32);
    let mut squares = Vector::<f32, N>::new(0.0f32);
    for row in range_stepped(part.first, part.end, comptime![team.depth()]) {
        let distance = Vector::cast_from(x[row * pitch + part.column]) - first;
        count += 1.0f32;
        sum += distance;
        squares += distance * distance;
    }
    let shift = sum / Vector::new(max(count, 1.0f32));
    let own = first - Vector::cast_from(x[part.column]) + shift;
    let mean = team::sum_lane::<N>(own * Vector::new(count), team) / Vector::new(rows_in(tiling, part.lot));
    let apart = own - mean;
    let squares = team::sum_lane::<N>(squares - sum * shift + Vector::new(count) * apart * apart, team);
    if part.is_inside && part.turn == 0 {
        parts[2 * part.lot * tiling.vectors + part.column] = mean;
        parts[(2 * part.lot + 1) * tiling.vectors + part.column] = squares;
    }
}

#[cube]
fn rows_in(tiling: &Tiling, lot: usize) -> f32 {
    f32::cast_from(min(tiling.share, tiling.rows - lot * tiling.share))
}

#[cube]
fn join_lots<F: Float, N: Size>(
    x: &[Vector<F, N>],
    parts: &[Vector<f32, N>],
    tiling: &Tiling,
    part: &Part,
    #[comptime] team: Team,
) -> Moments<N> {
    let rows = Vector::<f32, N>::new(f32::cast_from(tiling.rows));
    let mut sum = Vector::<f32, N>::new(0.0f32);
    for lot in range_stepped(part.turn, tiling.lots, comptime![team.depth()]) {
        sum += Vector::new(rows_in(tiling, lot)) * parts[2 * lot * tiling.vectors + part.column];
    }
    let offset = team::sum_lane::<N>(sum, team) / rows;
    let mut squares = Vector::<f32, N>::new(0.0f32);
    for lot in range_stepped(part.turn, tiling.lots, comptime![team.depth()]) {
        let at = 2 * lot * tiling.vectors + part.column;
        let apart = parts[at] - offset;
        squares += parts[at + tiling.vectors] + Vector::new(rows_in(tiling, lot)) * apart * apart;
    }
    let variance = team::sum_lane::<N>(squares, team) / rows;
    Moments::<N> { origin: Vector::cast_from(x[part.column]), offset, variance }
}

#[cube(launch)]
fn measure_batch<F: Float, N: Size>(
    x: &[Vector<F, N>],
    parts: &[Vector<f32, N>],
    table: &mut [f32],
    tiling: &Tiling,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let part = tiling.part(team);
    let moments = join_lots::<F, N>(x, parts, tiling, &part, team);
    if part.is_inside && part.lot == 0 && part.turn == 0 {
        moments.write(table, part.column);
    }
}

/// What [`batch_norm`] is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Form {
    /// Whether it writes the table of moments from the lots' sums. Otherwise it reads that table.
    measures: bool,
    moves_running: bool,
    has_residual: bool,
    relu: bool,
}

#[cube(launch)]
fn batch_norm<F: Float, N: Size>(
    x: &[Vector<F, N>],
    residual: &[Vector<F, N>],
    gamma: &[Vector<F, N>],
    beta: &[Vector<F, N>],
    parts: &[Vector<f32, N>],
    old_mean: &[Vector<f32, N>],
    old_variance: &[Vector<f32, N>],
    table: &mut [f32],
    new_mean: &mut [Vector<f32, N>],
    new_variance: &mut [Vector<f32, N>],
    y: &mut [Vector<F, N>],
    tiling: &Tiling,
    x_pitch: usize,
    residual_pitch: usize,
    epsilon: f32,
    momentum: f32,
    #[comptime] form: Form,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let part = tiling.part(team);
    let column = part.column;
    let moments = if comptime![form.measures] {
        join_lots::<F, N>(x, parts, tiling, &part, team)
    } else {
        Moments::<N>::read(&*table, column)
    };
    if part.is_inside {
        if comptime![form.measures] {
            let is_first = part.lot == 0 && part.turn == 0;
            if is_first {
                moments.write(table, column);
                if comptime![form.moves_running] {
                    let kept = Vector::new(1.0f32 - momentum);
                    let taken = Vector::new(momentum);
                    new_mean[column] = old_mean[column] * kept + (moments.origin + moments.offset) * taken;
                    new_variance[column] = old_variance[column] * kept + moments.variance * taken;
                }
            }
        }
        let scale = moments.inverse(epsilon) * Vector::cast_from(gamma[column]);
        let shift = Vector::<f32, N>::cast_from(beta[column]);
        let zero = Vector::<f32, N>::new(0.0f32);
        for row in range_stepped(part.first, part.end, comptime![team.depth()]) {
            let mut value = moments.center(Vector::cast_from(x[row * x_pitch + column])) * scale + shift;
            if comptime![form.has_residual] {
                value += Vector::cast_from(residual[row * residual_pitch + column]);
            }
            if comptime![form.relu] {
                // Unlike `max`, this keeps a NaN.
                value = select_many(value.less_than(&zero), zero, value);
            }
            y[row * tiling.vectors + column] = Vector::cast_from(value);
        }
    }
}

fn measure(x: &CubeTensor, columns: Columns) -> CubeTensor {
    let parts = allocate_shaped(x, &[columns.lots(), 2, sizes(x)[1]], DType::F32);
    let (count, dim) = columns.grid(&x.client, columns.lots());
    measure_lots::launch(
        &x.client,
        count,
        dim,
        columns.vector,
        flat_arg(x),
        flat_arg(&parts),
        columns.argument(),
        pitch(x, columns.vector),
        columns.team,
        element(x.dtype),
    );
    parts
}

pub(crate) fn moments(_: Gpu, x: AnyTensor) -> Tensor<2> {
    let shape = Shape::new([x.shape()[1], 3]);
    let table = single("batch_norm_moments", [x], [], (shape.clone(), DType::F32), move |[x], []| {
        let x = rows(channels_last(x));
        let columns = Columns::new(&[&x]);
        let table = allocate_shaped(&x, &shape, DType::F32);
        let (count, dim) = columns.grid(&x.client, 1);
        measure_batch::launch(
            &x.client,
            count,
            dim,
            columns.vector,
            flat_arg(&x),
            flat_arg(&measure(&x, columns)),
            flat_arg(&table),
            columns.argument(),
            columns.team,
            element(x.dtype),
        );
        table
    });
    table.typed()
}

pub(crate) fn forward(_: Gpu, pass: Forward) -> Normalized {
    let Forward { x, gamma, beta, residual, relu, epsilon, moments, running, momentum } = pass;
    let form = Form {
        measures: moments.is_none(),
        moves_running: running.is_some(),
        has_residual: residual.is_some(),
        relu,
    };
    let table_shape = Shape::new([x.shape()[1], 3]);
    let [mean, variance] =
        running.map_or([None, None], |running| running.map(|old| Some(AnyTensor::from(old))));
    let outputs = [
        Some(like(&x)),
        form.measures.then(|| (table_shape.clone(), DType::F32)),
        mean.as_ref().map(like),
        variance.as_ref().map(like),
    ];
    let optional = [residual, moments.clone().map(Into::into), mean, variance];
    let run = move |[x, gamma, beta]: [CubeTensor; 3],
                    [residual, given, mean, variance]: [Option<CubeTensor>; 4]| {
        let x = channels_last(x);
        let y = allocate_like(&x);
        let x = rows(x);
        let residual = residual.map_or_else(|| x.clone(), |residual| rows(channels_last(residual)));
        let columns = Columns::new(&[&x, &residual]);
        let parts = form.measures.then(|| measure(&x, columns));
        let table = given.map_or_else(|| allocate_shaped(&x, &table_shape, DType::F32), into_contiguous);
        let [old_mean, old_variance] = [mean, variance].map(|old| old.map(into_contiguous));
        let [mean, variance] = [&old_mean, &old_variance].map(|old| old.as_ref().map(allocate_like));
        // Any tensor can stand in for a missing one, since the kernel is compiled not to touch it.
        let or_unused = |tensor: &Option<CubeTensor>| flat_arg(tensor.as_ref().unwrap_or(&table));
        let (count, dim) = columns.grid(&x.client, columns.lots());
        batch_norm::launch(
            &x.client,
            count,
            dim,
            columns.vector,
            flat_arg(&x),
            flat_arg(&residual),
            flat_arg(&into_contiguous(gamma)),
            flat_arg(&into_contiguous(beta)),
            or_unused(&parts),
            or_unused(&old_mean),
            or_unused(&old_variance),
            flat_arg(&table),
            or_unused(&mean),
            or_unused(&variance),
            flat_arg(&y),
            columns.argument(),
            pitch(&x, columns.vector),
            pitch(&residual, columns.vector),
            epsilon as f32,
            momentum as f32,
            form,
            columns.team,
            element(x.dtype),
        );
        [Some(channels_second(y)), Some(table), mean, variance]
    };
    let [y, measured, mean, variance] =
        operation("batch_norm", [x, gamma.into(), beta.into()], optional, outputs, run);
    Normalized {
        y: y.expect("it was promised"),
        moments: moments.or(measured.map(AnyTensor::typed)).expect("they are given or measured"),
        running: mean.zip(variance).map(|(mean, variance)| [mean.typed(), variance.typed()]),
    }
}
