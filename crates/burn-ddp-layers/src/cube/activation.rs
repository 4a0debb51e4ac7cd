//! GELU, and SiLU as a gate.

use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, vector_size};
use burn_ddp_kernels::cube::team::unit_each;
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::Gpu;
use super::layout::{allocate_like, columns, pitch, place, rows, sizes};
use super::operation::{like, operation, single};
use crate::arguments::{Curve, TANH_CUBIC, TANH_LINEAR};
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

/// The gate and its derivative for each element.
#[cube]
fn gates<N: Size>(x: Vector<f32, N>, #[comptime] curve: Curve) -> (Vector<f32, N>, Vector<f32, N>) {
    let mut gates = Vector::<f32, N>::empty();
    let mut slopes = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..N::value() {
        let (gate, slope) = gate(x.extract(index), curve);
        gates.insert(index, gate);
        slopes.insert(index, slope);
    }
    (gates, slopes)
}

#[cube(launch)]
fn activate<F: Float, N: Size>(
    x: &[Vector<F, N>],
    factor: &[Vector<F, N>],
    y: &mut [Vector<F, N>],
    len: usize,
    vectors: usize,
    x_pitch: usize,
    factor_pitch: usize,
    #[comptime] curve: Curve,
    #[comptime] has_factor: bool,
    #[define(F)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < len {
        let input = Vector::<f32, N>::cast_from(x[place(at, vectors, x_pitch)]);
        let (gate, _) = gates::<N>(input, curve);
        let mut value = input * gate;
        if has_factor {
            value *= Vector::cast_from(factor[place(at, vectors, factor_pitch)]);
        }
        y[at] = Vector::cast_from(value);
    }
}

#[cube(launch)]
fn activate_backward<F: Float, N: Size>(
    dy: &[Vector<F, N>],
    x: &[Vector<F, N>],
    factor: &[Vector<F, N>],
    dx: &mut [Vector<F, N>],
    factor_gradient: &mut [Vector<F, N>],
    len: usize,
    vectors: usize,
    dy_pitch: usize,
    x_pitch: usize,
    factor_pitch: usize,
    gradient_pitch: usize,
    #[comptime] curve: Curve,
    #[comptime] has_factor: bool,
    #[define(F)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < len {
        let target = place(at, vectors, gradient_pitch);
        let input = Vector::<f32, N>::cast_from(x[place(at, vectors, x_pitch)]);
        let mut gradient = Vector::<f32, N>::cast_from(dy[place(at, vectors, dy_pitch)]);
        let (gate, slope) = gates::<N>(input, curve);
        if has_factor {
            factor_gradient[target] = Vector::cast_from(gradient * input * gate);
            gradient *= Vector::cast_from(factor[place(at, vectors, factor_pitch)]);
        }
        dx[target] = Vector::cast_from(gradient * (input * slope + gate));
    }
}

/// `x` and `factor` are matrices, and `y` is contiguous.
fn launch_forward(curve: Curve, x: &CubeTensor, factor: Option<&CubeTensor>, y: &CubeTensor) {
    let has_factor = factor.is_some();
    let factor = factor.unwrap_or(x);
    let [rows, width] = sizes(x);
    let vector = vector_size([x, factor]);
    let len = rows * width / vector;
    let (count, dim) = unit_each(&x.client, len);
    activate::launch(
        &x.client,
        count,
        dim,
        vector,
        flat_arg(x),
        flat_arg(factor),
        flat_arg(y),
        len,
        width / vector,
        pitch(x, vector),
        pitch(factor, vector),
        curve,
        has_factor,
        element(x.dtype),
    );
}

/// All are matrices. `x` and the factor each come with the place for their gradient, and those have one pitch.
fn launch_backward(curve: Curve, dy: &CubeTensor, x: [CubeTensor; 2], factor: Option<[CubeTensor; 2]>) {
    let has_factor = factor.is_some();
    let [factor, of_factor] = factor.as_ref().unwrap_or(&x);
    let [x, dx] = &x;
    let [rows, width] = sizes(x);
    let vector = vector_size([dy, x, factor, dx, of_factor]);
    let len = rows * width / vector;
    let (count, dim) = unit_each(&x.client, len);
    activate_backward::launch(
        &x.client,
        count,
        dim,
        vector,
        flat_arg(dy),
        flat_arg(x),
        flat_arg(factor),
        flat_arg(dx),
        flat_arg(of_factor),
        len,
        width / vector,
        pitch(dy, vector),
        pitch(x, vector),
        pitch(factor, vector),
        pitch(dx, vector),
        curve,
        has_factor,
        element(x.dtype),
    );
}

/// `curve(x)`, times `factor` if there is one.
pub(crate) fn forward(_: Gpu, curve: Curve, x: AnyTensor, factor: Option<AnyTensor>) -> AnyTensor {
    let output = like(&x);
    single("activation", [x], [factor], output, move |[x], [factor]| {
        let y = allocate_like(&x);
        launch_forward(curve, &rows(x), factor.map(rows).as_ref(), &y);
        y
    })
}

/// The gradients of `x` and of `factor`.
pub(crate) fn backward(
    _: Gpu,
    curve: Curve,
    dy: AnyTensor,
    x: AnyTensor,
    factor: Option<AnyTensor>,
) -> (AnyTensor, Option<AnyTensor>) {
    let outputs = [Some(like(&x)), factor.as_ref().map(like)];
    let [dx, of_factor] =
        operation("activation_backward", [dy, x], [factor], outputs, move |[dy, x], [factor]| {
            let dx = allocate_like(&x);
            let of_factor = factor.as_ref().map(allocate_like);
            let factor = factor.zip(of_factor.clone()).map(|pair| <[_; 2]>::from(pair).map(rows));
            launch_backward(curve, &rows(dy), [x, dx.clone()].map(rows), factor);
            [Some(dx), of_factor]
        });
    (dx.expect("it was promised"), of_factor)
}

/// The two halves of each row, as matrices.
fn halves(joined: CubeTensor) -> [CubeTensor; 2] {
    let matrix = rows(joined);
    let width = sizes(&matrix)[1] / 2;
    [0, width].map(|start| columns(&matrix, start, width))
}

/// SwiGLU of a gate and a factor that lie side by side.
pub(crate) fn gate_joined(joined: AnyTensor) -> AnyTensor {
    let (mut shape, dtype) = like(&joined);
    let last = shape.len() - 1;
    shape[last] /= 2;
    single("swiglu", [joined], [], (shape.clone(), dtype), move |[joined], []| {
        let y = allocate_shaped(&joined, &shape, dtype);
        let [gate, factor] = halves(joined);
        launch_forward(Curve::Silu, &gate, Some(&factor), &y);
        y
    })
}

pub(crate) fn gate_joined_backward(dy: AnyTensor, joined: AnyTensor) -> AnyTensor {
    let output = like(&joined);
    single("swiglu_backward", [dy, joined], [], output, move |[dy, joined], []| {
        let gradient = allocate_like(&joined);
        let [[gate, factor], [of_gate, of_factor]] = [joined, gradient.clone()].map(halves);
        launch_backward(Curve::Silu, &rows(dy), [gate, of_gate], Some([factor, of_factor]));
        gradient
    })
}
