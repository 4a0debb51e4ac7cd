//! Group norm, with a team for each group of each sample. Backward measures the group again.

use burn::tensor::{DType, Shape};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate, allocate_shaped, into_contiguous};
use burn_ddp_kernels::cube::team::{self, Team};
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::layout::allocate_like;
use super::operation::{like, operation, single};
use super::{Gpu, columns};
use crate::arguments::Groups;

/// As [`Groups`], with the groups of all samples as `rows`.
#[derive(CubeType, CubeLaunch)]
struct Sizes {
    rows: usize,
    count: usize,
    members: usize,
    area: usize,
    epsilon: f32,
}

/// The mean is `origin + offset`, which is more exact than one f32 where it dwarfs the deviation.
#[derive(CubeType)]
struct Moments {
    origin: f32,
    offset: f32,
    scale: f32,
}

#[cube]
fn team_sum(own: f32, #[comptime] team: Team) -> f32 {
    team::sum::<Const<1>>(Vector::new(own), team)
}

#[cube]
fn measure<F: Float>(x: &[F], row: usize, sizes: &Sizes, #[comptime] team: Team) -> Moments {
    let len = sizes.members * sizes.area;
    let count = f32::cast_from(len);
    let mut rough = 0.0f32;
    for at in range_stepped(team::unit(), len, comptime![team.units]) {
        rough += f32::cast_from(x[row * len + at]);
    }
    let origin = team_sum(rough, team) / count;
    let mut sum = 0.0f32;
    let mut square = 0.0f32;
    for at in range_stepped(team::unit(), len, comptime![team.units]) {
        let value = f32::cast_from(x[row * len + at]) - origin;
        sum += value;
        square += value * value;
    }
    let offset = team_sum(sum, team) / count;
    let variance = team_sum(square, team) / count - offset * offset;
    Moments { origin, offset, scale: 1.0f32 / (variance + sizes.epsilon).sqrt() }
}

#[cube]
fn standardize<F: Float>(value: F, moments: &Moments) -> f32 {
    (f32::cast_from(value) - moments.origin - moments.offset) * moments.scale
}

#[cube(launch)]
fn normalize_groups<F: Float>(
    x: &[F],
    gamma: &[F],
    beta: &[F],
    y: &mut [F],
    sizes: &Sizes,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let row = team::position();
    if row >= sizes.rows {
        terminate!();
    }
    let len = sizes.members * sizes.area;
    let moments = measure::<F>(x, row, sizes, team);
    for at in range_stepped(team::unit(), len, comptime![team.units]) {
        let channel = row % sizes.count * sizes.members + at / sizes.area;
        let standard = standardize::<F>(x[row * len + at], &moments);
        y[row * len + at] =
            F::cast_from(standard * f32::cast_from(gamma[channel]) + f32::cast_from(beta[channel]));
    }
}

/// `of_gamma` and `of_beta` get each sample's part of those gradients.
#[cube(launch)]
fn differentiate_groups<F: Float>(
    dy: &[F],
    x: &[F],
    gamma: &[F],
    dx: &mut [F],
    of_gamma: &mut [f32],
    of_beta: &mut [f32],
    sizes: &Sizes,
    #[comptime] is_degenerate: bool,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let row = team::position();
    if row >= sizes.rows {
        terminate!();
    }
    let len = sizes.members * sizes.area;
    let first_channel = row % sizes.count * sizes.members;
    let moments = measure::<F>(x, row, sizes, team);
    let mut total = 0.0f32;
    let mut total_dot = 0.0f32;
    for member in 0..sizes.members {
        let plane = row * sizes.members + member;
        let mut sum = 0.0f32;
        let mut dot = 0.0f32;
        for at in range_stepped(team::unit(), sizes.area, comptime![team.units]) {
            let slope = f32::cast_from(dy[plane * sizes.area + at]);
            sum += slope;
            dot += slope * standardize::<F>(x[plane * sizes.area + at], &moments);
        }
        let channel_sum = team_sum(sum, team);
        let channel_dot = team_sum(dot, team);
        if team::unit() == 0 {
            of_gamma[plane] = channel_dot;
            of_beta[plane] = channel_sum;
        }
        total += f32::cast_from(gamma[first_channel + member]) * channel_sum;
        total_dot += f32::cast_from(gamma[first_channel + member]) * channel_dot;
    }
    let mean = total / f32::cast_from(len);
    let mut slope = -total_dot / f32::cast_from(len);
    let mut scale = moments.scale;
    if is_degenerate {
        slope = 0.0f32;
        scale = sizes.epsilon * moments.scale * moments.scale * moments.scale;
    }
    for at in range_stepped(team::unit(), len, comptime![team.units]) {
        let factor = f32::cast_from(gamma[first_channel + at / sizes.area]);
        let centered = f32::cast_from(dy[row * len + at]) * factor - mean;
        dx[row * len + at] =
            F::cast_from((centered + standardize::<F>(x[row * len + at], &moments) * slope) * scale);
    }
}

fn plan(groups: Groups, x: &CubeTensor) -> (Team, CubeCount, CubeDim, SizesLaunch) {
    let rows = x.meta.shape()[0] * groups.count;
    let team = Team::for_row(&x.client, groups.len());
    let (count, dim) = team.grid(&x.client, rows);
    (
        team,
        count,
        dim,
        SizesLaunch::new(rows, groups.count, groups.members, groups.area, groups.norm.epsilon as f32),
    )
}

/// See the CPU's function of this name.
pub(crate) fn forward(_: Gpu, groups: Groups, inputs: [AnyTensor; 3]) -> AnyTensor {
    let output = like(&inputs[0]);
    single("group_norm", inputs, [], output, move |inputs, []| {
        let [x, gamma, beta] = inputs.map(into_contiguous);
        let y = allocate_like(&x);
        let (team, count, dim, sizes) = plan(groups, &x);
        let [values, gamma, beta, results] = [&x, &gamma, &beta, &y].map(flat_arg);
        normalize_groups::launch(
            &x.client,
            count,
            dim,
            values,
            gamma,
            beta,
            results,
            sizes,
            team,
            element(x.dtype),
        );
        y
    })
}

/// See the CPU's function of this name.
pub(crate) fn backward(_: Gpu, groups: Groups, inputs: [AnyTensor; 3]) -> [Option<AnyTensor>; 3] {
    let channels = groups.count * groups.members;
    let vector = (Shape::new([channels]), DType::F32);
    let outputs = [like(&inputs[1]), vector.clone(), vector].map(Some);
    operation("group_norm_backward", inputs, [], outputs, move |inputs, []| {
        let [dy, x, gamma] = inputs.map(into_contiguous);
        let dx = allocate_like(&x);
        let parts = [(); 2].map(|()| allocate_shaped(&x, &[x.meta.shape()[0], channels], DType::F32));
        let (team, count, dim, sizes) = plan(groups, &x);
        differentiate_groups::launch(
            &x.client,
            count,
            dim,
            flat_arg(&dy),
            flat_arg(&x),
            flat_arg(&gamma),
            flat_arg(&dx),
            flat_arg(&parts[0]),
            flat_arg(&parts[1]),
            sizes,
            groups.norm.is_degenerate(groups.len()),
            team,
            element(x.dtype),
        );
        let [of_gamma, of_beta] = parts.map(|parts| {
            let sums = allocate(&x, channels, DType::F32);
            columns::sum(&parts, &sums);
            sums
        });
        [dx, of_gamma, of_beta].map(Some)
    })
}
