//! GELU, and SiLU as a gate.

use burn_ddp_kernels::AnyTensor;
use cubecl::prelude::*;

use super::launch::{Work, element, launch};
use crate::activation::{Curve, TANH_CUBIC, TANH_LINEAR};
use crate::cpu::simd::math::{NORMAL_PEAK, TAIL, TAIL_SCALE};

/// The logistic function, and its derivative.
#[cube]
fn sigmoid(x: f32) -> (f32, f32) {
    let small = (-x.abs()).exp();
    let upper = 1.0f32 / (1.0f32 + small);
    let lower = small * upper;
    (select(x < 0.0f32, lower, upper), lower * upper)
}

/// The standard normal distribution function, and its density. Unlike `erf`, it keeps its digits in the tail.
#[cube]
fn normal(x: f32) -> (f32, f32) {
    let bell = (x * x * -0.5f32).exp();
    let t = 1.0f32 / (x.abs() * TAIL_SCALE + 1.0f32);
    let mut sum = 0.0f32;
    #[unroll]
    for index in 0..comptime![TAIL.len()] {
        sum = (sum + comptime![TAIL[TAIL.len() - 1 - index]]) * t;
    }
    let tail = bell * sum;
    (select(x < 0.0f32, tail, 1.0f32 - tail), bell * NORMAL_PEAK)
}

/// Each curve is `x` times a gate. This gives the gate and its derivative.
#[cube]
fn gate(x: f32, #[comptime] curve: Curve) -> (f32, f32) {
    if comptime![curve == Curve::Gelu] {
        normal(x)
    } else if comptime![curve == Curve::Silu] {
        sigmoid(x)
    } else {
        let cubic = x * x * TANH_CUBIC;
        let (gate, slope) = sigmoid(x * (cubic + TANH_LINEAR));
        (gate, slope * (cubic * 3.0f32 + TANH_LINEAR))
    }
}

#[cube(launch)]
fn apply<F: Float>(
    x: &[F],
    factor: &[F],
    y: &mut [F],
    #[comptime] curve: Curve,
    #[comptime] has_factor: bool,
    #[define(F)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < y.len() {
        let input = f32::cast_from(x[at]);
        let (gate, _) = gate(input, curve);
        let mut value = input * gate;
        if has_factor {
            value *= f32::cast_from(factor[at]);
        }
        y[at] = F::cast_from(value);
    }
}

#[cube(launch)]
fn differentiate<F: Float>(
    dy: &[F],
    x: &[F],
    factor: &[F],
    dx: &mut [F],
    factor_gradient: &mut [F],
    #[comptime] curve: Curve,
    #[comptime] has_factor: bool,
    #[define(F)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < dx.len() {
        let input = f32::cast_from(x[at]);
        let mut gradient = f32::cast_from(dy[at]);
        let (gate, slope) = gate(input, curve);
        if has_factor {
            factor_gradient[at] = F::cast_from(gradient * input * gate);
            gradient *= f32::cast_from(factor[at]);
        }
        dx[at] = F::cast_from(gradient * (input * slope + gate));
    }
}

/// `curve(x)`, times `factor` if there is one.
pub(crate) fn forward(curve: Curve, x: AnyTensor, factor: Option<AnyTensor>) -> AnyTensor {
    let (shape, dtype, work, has_factor) =
        (x.shape(), x.dtype(), Work::Items(x.elements()), factor.is_some());
    let inputs = [factor.unwrap_or_else(|| x.clone()), x];
    let [y] = launch("activation", work, inputs, [(&shape, dtype)], move |grid, [factor, x], [y]| {
        apply::launch(&grid.client, grid.count, grid.dim, x, factor, y, curve, has_factor, element(dtype));
    });
    y
}

/// The gradients of `x` and of `factor`.
pub(crate) fn backward(
    curve: Curve,
    dy: AnyTensor,
    x: AnyTensor,
    factor: Option<AnyTensor>,
) -> (AnyTensor, Option<AnyTensor>) {
    let (shape, dtype, work, has_factor) =
        (x.shape(), x.dtype(), Work::Items(x.elements()), factor.is_some());
    let inputs = [factor.unwrap_or_else(|| x.clone()), x, dy];
    let outputs = [(&shape[..], dtype), (if has_factor { &shape[..] } else { &[1] }, dtype)];
    let [dx, dfactor] =
        launch("activation_backward", work, inputs, outputs, move |grid, [factor, x, dy], [dx, dfactor]| {
            let (client, dtype) = (&grid.client, element(dtype));
            differentiate::launch(
                client, grid.count, grid.dim, dy, x, factor, dx, dfactor, curve, has_factor, dtype,
            );
        });
    (dx, has_factor.then_some(dfactor))
}
