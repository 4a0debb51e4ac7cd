//! Layer norm and RMS norm. A team takes a row, and keeps it in its units' registers.

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate, allocate_shaped, into_contiguous, vector_size, view};
use burn_ddp_kernels::cube::team::{self, Team};
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::layout::{allocate_like, pitch, rows, sizes};
use super::operation::{like, operation, single};
use super::{Gpu, columns};
use crate::arguments::RowNorm;

/// The most teams in backward. Each sums gamma's and beta's gradients over its own rows.
const BACKWARD_TEAMS: usize = 1024;

/// What a kernel is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Form {
    team: Team,
    /// The most vectors of a row that a unit has.
    turns: usize,
    centers: bool,
}

impl Form {
    fn new(norm: RowNorm, x: &CubeTensor, vector: usize) -> Self {
        let width = sizes(x)[1];
        let team = Team::for_row(&x.client, width);
        Self { team, turns: (width / vector).div_ceil(team.units), centers: norm.centers }
    }

    /// Only an unrolled loop keeps an array in registers, and a long one does not fit there.
    fn unrolls(self) -> bool {
        self.turns <= 8
    }
}

/// This unit's column in one of its turns.
#[cube]
fn column(turn: usize, #[comptime] form: Form) -> usize {
    turn * comptime![form.team.units] + team::unit()
}

/// Fills `values` with a row's distances from its mean, and zeros past its end. Returns the inverse of its deviation.
#[cube]
fn center<F: Float, N: Size>(
    x: &[Vector<F, N>],
    values: &mut Array<Vector<f32, N>>,
    start: usize,
    vectors: usize,
    epsilon: f32,
    #[comptime] form: Form,
) -> f32 {
    let unrolls = comptime![form.unrolls()];
    let width = f32::cast_from(vectors * N::value());
    let zero = Vector::<f32, N>::new(0.0f32);
    // A mean that dwarfs the deviation is kept as the first value plus an offset.
    let mut origin = zero;
    if comptime![form.centers] {
        origin = Vector::new(f32::cast_from(x[start].extract(0usize)));
    }
    let mut sum = zero;
    #[unroll(unrolls)]
    for turn in 0..comptime![form.turns] {
        let mut value = zero;
        if column(turn, form) < vectors {
            value = Vector::cast_from(x[start + column(turn, form)]) - origin;
        }
        values[turn] = value;
        sum += value;
    }
    let mut offset = zero;
    if comptime![form.centers] {
        offset = Vector::new(team::sum::<N>(sum, comptime![form.team]) / width);
    }
    let mut squares = zero;
    #[unroll(unrolls)]
    for turn in 0..comptime![form.turns] {
        if column(turn, form) < vectors {
            let distance = values[turn] - offset;
            values[turn] = distance;
            squares += distance * distance;
        }
    }
    1.0f32 / (team::sum::<N>(squares, comptime![form.team]) / width + epsilon).sqrt()
}

#[cube(launch)]
fn row_norm<F: Float, N: Size>(
    x: &[Vector<F, N>],
    gamma: &[Vector<F, N>],
    beta: &[Vector<F, N>],
    y: &mut [Vector<F, N>],
    rows: usize,
    vectors: usize,
    pitch: usize,
    epsilon: f32,
    #[comptime] has_beta: bool,
    #[comptime] form: Form,
    #[define(F)] _dtype: ElemType,
) {
    let row = team::position();
    if row >= rows {
        terminate!();
    }
    let unrolls = comptime![form.unrolls()];
    let mut values = Array::<Vector<f32, N>>::new(comptime![form.turns]);
    let scale = Vector::new(center::<F, N>(x, &mut values, row * pitch, vectors, epsilon, form));
    #[unroll(unrolls)]
    for turn in 0..comptime![form.turns] {
        let at = column(turn, form);
        if at < vectors {
            let mut value = values[turn] * scale * Vector::cast_from(gamma[at]);
            if has_beta {
                value += Vector::cast_from(beta[at]);
            }
            y[row * vectors + at] = Vector::cast_from(value);
        }
    }
}

/// Each team leaves a row of `parts`: gamma's gradient, and beta's from `beta_start` on.
#[cube(launch)]
fn row_norm_backward<F: Float, N: Size>(
    dy: &[Vector<F, N>],
    x: &[Vector<F, N>],
    gamma: &[Vector<F, N>],
    dx: &mut [Vector<F, N>],
    parts: &mut [Vector<f32, N>],
    rows: usize,
    teams: usize,
    vectors: usize,
    dy_pitch: usize,
    x_pitch: usize,
    beta_start: usize,
    epsilon: f32,
    #[comptime] is_degenerate: bool,
    #[comptime] form: Form,
    #[define(F)] _dtype: ElemType,
) {
    let own = team::position();
    if own >= teams {
        terminate!();
    }
    let unrolls = comptime![form.unrolls()];
    let turns = comptime![form.turns];
    let width = vectors * N::value();
    let zero = Vector::<f32, N>::new(0.0f32);
    let mut values = Array::<Vector<f32, N>>::new(turns);
    let mut scaled = Array::<Vector<f32, N>>::new(turns);
    let mut of_gamma = Array::<Vector<f32, N>>::new(turns);
    let mut of_beta = Array::<Vector<f32, N>>::new(turns);
    #[unroll(unrolls)]
    for turn in 0..turns {
        of_gamma[turn] = zero;
        of_beta[turn] = zero;
    }
    for row in range_stepped(own, rows, teams) {
        let scale = center::<F, N>(x, &mut values, row * x_pitch, vectors, epsilon, form);
        let mut sum = zero;
        let mut dot = zero;
        #[unroll(unrolls)]
        for turn in 0..turns {
            let at = column(turn, form);
            let mut product = zero;
            if at < vectors {
                let gradient = Vector::<f32, N>::cast_from(dy[row * dy_pitch + at]);
                let standard = values[turn] * Vector::new(scale);
                product = gradient * Vector::cast_from(gamma[at]);
                values[turn] = standard;
                of_gamma[turn] += gradient * standard;
                of_beta[turn] += gradient;
                sum += product;
                dot += product * standard;
            }
            scaled[turn] = product;
        }
        let mut mean = 0.0f32;
        if comptime![form.centers] {
            mean = team::sum::<N>(sum, comptime![form.team]) / f32::cast_from(width);
        }
        let mut slope = team::sum::<N>(dot, comptime![form.team]) / f32::cast_from(width);
        let mut factor = scale;
        if is_degenerate {
            slope = 0.0f32;
            factor *= epsilon * scale * scale;
        }
        // A lone value is its own mean. A fused multiply-add below would leave the rounding of that mean.
        if comptime![form.centers] {
            factor = select(width == 1, 0.0f32, factor);
        }
        #[unroll(unrolls)]
        for turn in 0..turns {
            let at = column(turn, form);
            if at < vectors {
                let centered = scaled[turn] - Vector::new(mean) - values[turn] * Vector::new(slope);
                dx[row * vectors + at] = Vector::cast_from(centered * Vector::new(factor));
            }
        }
    }
    let start = own * (beta_start + vectors);
    #[unroll(unrolls)]
    for turn in 0..turns {
        let at = column(turn, form);
        if at < vectors {
            parts[start + at] = of_gamma[turn];
            parts[start + beta_start + at] = of_beta[turn];
        }
    }
}

pub(crate) fn forward(
    _: Gpu,
    norm: RowNorm,
    x: AnyTensor,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
) -> AnyTensor {
    let output = like(&x);
    single("norm", [x, gamma.into()], [beta.map(Into::into)], output, move |[x, gamma], [beta]| {
        let y = allocate_like(&x);
        let x = rows(x);
        let gamma = into_contiguous(gamma);
        let beta = beta.map(into_contiguous);
        let [rows, width] = sizes(&x);
        let vector = vector_size([&x]);
        let form = Form::new(norm, &x, vector);
        let (count, dim) = form.team.grid(&x.client, rows);
        row_norm::launch(
            &x.client,
            count,
            dim,
            vector,
            flat_arg(&x),
            flat_arg(&gamma),
            flat_arg(beta.as_ref().unwrap_or(&gamma)),
            flat_arg(&y),
            rows,
            width / vector,
            pitch(&x, vector),
            norm.epsilon as f32,
            beta.is_some(),
            form,
            element(x.dtype),
        );
        y
    })
}

/// The gradients of the input, of gamma and of beta.
pub(crate) fn backward(
    _: Gpu,
    norm: RowNorm,
    dy: AnyTensor,
    x: AnyTensor,
    gamma: Tensor<1>,
) -> [Option<AnyTensor>; 3] {
    let gamma = AnyTensor::from(gamma);
    let outputs = [like(&x), like(&gamma), like(&gamma)].map(Some);
    operation("norm_backward", [dy, x, gamma], [], outputs, move |[dy, x, gamma], []| {
        let dx = allocate_like(&x);
        let [dy, x] = [dy, x].map(rows);
        let [rows, width] = sizes(&x);
        let vector = vector_size([&dy, &x]);
        // Both gradients become tensors, which must be aligned. The gap between them is summed and never read.
        let alignment = x.client.properties().memory.alignment as usize / x.dtype.size();
        let beta_start = width.next_multiple_of(alignment);
        let form = Form::new(norm, &x, vector);
        let teams = rows.min(BACKWARD_TEAMS);
        let parts = allocate_shaped(&x, &[teams, beta_start + width], DType::F32);
        let (count, dim) = form.team.grid(&x.client, teams);
        row_norm_backward::launch(
            &x.client,
            count,
            dim,
            vector,
            flat_arg(&dy),
            flat_arg(&x),
            flat_arg(&into_contiguous(gamma)),
            flat_arg(&dx),
            flat_arg(&parts),
            rows,
            teams,
            width / vector,
            pitch(&dy, vector),
            pitch(&x, vector),
            beta_start / vector,
            norm.epsilon as f32,
            norm.is_degenerate(width),
            form,
            element(x.dtype),
        );
        let sums = allocate(&x, beta_start + width, x.dtype);
        columns::sum(&parts, &sums);
        let [of_gamma, of_beta] = [0, beta_start].map(|start| view(&sums, start, &[width], &[1]));
        [dx, of_gamma, of_beta].map(Some)
    })
}
