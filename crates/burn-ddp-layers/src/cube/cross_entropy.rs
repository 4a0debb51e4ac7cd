//! Cross-entropy, with a team for each row.

use burn::tensor::{DType, Int, IntDType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate, into_contiguous, vector_size, view};
use burn_ddp_kernels::cube::team::{self, Team};
use burn_ddp_kernels::cube::{element, flat_arg};
use cubecl::prelude::*;

use super::layout::{allocate_padded, pitch, rows, with_padding};
use super::operation::{operation, single};
use super::{Gpu, columns};

/// `ln(1 + x)` for an `x` that is not negative. CubeCL's `log1p` adds first, which rounds a tiny loss to 0.
#[cube]
fn ln_1p(x: f32) -> f32 {
    let z = x / (x + 2.0f32);
    let square = z * z;
    let series = 2.0f32 * z * (1.0f32 + square * (1.0f32 / 3.0f32 + square * (0.2f32 + square / 7.0f32)));
    select(x < 0.25f32, series, (x + 1.0f32).ln())
}

/// Vector number `at` of a row, with `instead` in the places past the last class.
#[cube]
fn classes_of<N: Size>(values: Vector<f32, N>, at: usize, classes: usize, instead: f32) -> Vector<f32, N> {
    let mut kept = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..N::value() {
        kept.insert(index, select(at * N::value() + index < classes, values.extract(index), instead));
    }
    kept
}

/// The exponentials of a vector of logits, with `instead` in the place of the target's.
#[cube]
fn exponentials<N: Size>(logits: Vector<f32, N>, at: usize, target: usize, instead: f32) -> Vector<f32, N> {
    let mut values = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..N::value() {
        values.insert(index, select(at * N::value() + index == target, instead, logits.extract(index).exp()));
    }
    values
}

/// A row's last vector may end in padding, which holds any values.
#[cube(launch)]
fn cross_entropy<F: Float, N: Size>(
    logits: &[Vector<F, N>],
    targets: &[i32],
    scale: &[f32],
    losses: &mut [f32],
    gradient: &mut [Vector<F, N>],
    classes: usize,
    pitch: usize,
    gradient_pitch: usize,
    nan: f32,
    smoothing: f32,
    #[comptime] smooths: bool,
    #[comptime] wants_gradient: bool,
    #[comptime] team: Team,
    #[define(F)] _dtype: ElemType,
) {
    let row = team::position();
    if row >= losses.len() {
        terminate!();
    }
    let units = comptime![team.units];
    let start = row * pitch;
    let vectors = classes.div_ceil(N::value());
    let counts = targets[row] >= 0;
    let given = max(targets[row], 0) as usize;
    let target = min(given, classes - 1);

    let first = Vector::<f32, N>::cast_from(logits[start]).extract(0usize);
    let mut largest = Vector::<f32, N>::new(first);
    for at in range_stepped(team::unit(), vectors, units) {
        largest = max(largest, classes_of::<N>(Vector::cast_from(logits[start + at]), at, classes, first));
    }
    let largest = team::largest::<N>(largest, team);
    // The other classes are summed apart from the target, so that they keep their precision when its probability is
    // near 1.
    let mut sum = Vector::<f32, N>::new(0.0f32);
    for at in range_stepped(team::unit(), vectors, units) {
        let below = Vector::cast_from(logits[start + at]) - Vector::new(largest);
        sum += classes_of::<N>(exponentials::<N>(below, at, target, 0.0f32), at, classes, 0.0f32);
    }
    let others = select(given == target, team::sum::<N>(sum, team), nan);
    let around = Vector::<f32, N>::cast_from(logits[start + target / N::value()]);
    let lead = largest - around.extract_dynamic(target % N::value());
    let own = (-lead).exp();
    let mut loss = lead + ln_1p(own - 1.0f32 + others);
    if smooths {
        let logit = Vector::<f32, N>::new(around.extract_dynamic(target % N::value()));
        let mut leads = Vector::<f32, N>::new(0.0f32);
        for at in range_stepped(team::unit(), vectors, units) {
            leads += classes_of::<N>(Vector::cast_from(logits[start + at]) - logit, at, classes, 0.0f32);
        }
        loss -= smoothing * team::sum::<N>(leads, team) / f32::cast_from(classes);
    }
    if team::unit() == 0 {
        losses[row] = select(counts, loss, 0.0f32);
    }
    if wants_gradient {
        let factor = Vector::<f32, N>::new(scale[0] / (own + others));
        let floor = Vector::<f32, N>::new(scale[0] * smoothing / f32::cast_from(classes));
        let of_target = smoothing * own - (1.0f32 - smoothing) * others;
        for at in range_stepped(team::unit(), vectors, units) {
            let mut slopes = Vector::<f32, N>::new(0.0f32);
            if counts {
                let below = Vector::cast_from(logits[start + at]) - Vector::new(largest);
                slopes = exponentials::<N>(below, at, target, of_target) * factor - floor;
            }
            gradient[row * gradient_pitch + at] = Vector::cast_from(slopes);
        }
    }
}

/// Each row's loss, which is 0 where its target is negative.
pub(crate) fn losses(_: Gpu, logits: Tensor<2>, targets: Tensor<1, Int>, smoothing: f64) -> Tensor<1> {
    run(logits, targets, smoothing, None).0
}

/// The losses, and `scale` times the gradient of their sum.
pub(crate) fn losses_and_gradient(
    _: Gpu,
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
    smoothing: f64,
    scale: Tensor<1>,
) -> (Tensor<1>, Tensor<2>) {
    let (losses, gradient) = run(logits, targets, smoothing, Some(scale));
    (losses, gradient.expect("it was promised"))
}

#[cube(launch)]
fn count_targets(targets: &[i32], count: &mut [f32], #[comptime] team: Team) {
    let mut own = 0.0f32;
    for at in range_stepped(team::unit(), targets.len(), comptime![team.units]) {
        own += select(targets[at] >= 0, 1.0f32, 0.0f32);
    }
    let all = team::sum::<Const<1>>(Vector::new(own), team);
    if UNIT_POS == 0 {
        count[0] = max(all, 1.0f32);
    }
}

/// The number of targets that are not negative, or 1 if there are none.
pub(crate) fn count(targets: Tensor<1, Int>) -> Tensor<1> {
    let count = single("count", [as_i32(targets)], [], (Shape::new([1]), DType::F32), |[targets], []| {
        let count = allocate(&targets, 1, DType::F32);
        let team = Team::new(&targets.client, 512, 1);
        let (teams, dim) = team.grid(&count.client, 1);
        let targets = into_contiguous(targets);
        count_targets::launch(&count.client, teams, dim, flat_arg(&targets), flat_arg(&count), team);
        count
    });
    count.typed()
}

fn as_i32(targets: Tensor<1, Int>) -> AnyTensor {
    AnyTensor::new(targets.cast(IntDType::I32).into_dispatch())
}

/// The sum of `values`. Unlike Burn's `sum`, it needs no autotuning.
pub(crate) fn sum(values: Tensor<1>) -> Tensor<1> {
    let [len] = values.dims();
    let sum = single("sum", [values.into()], [], (Shape::new([1]), DType::F32), move |[values], []| {
        let sum = allocate(&values, 1, DType::F32);
        columns::sum(&view(&values, 0, &[len, 1], &[values.meta.strides()[0], 1]), &sum);
        sum
    });
    sum.typed()
}

fn run(
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
    smoothing: f64,
    scale: Option<Tensor<1>>,
) -> (Tensor<1>, Option<Tensor<2>>) {
    let [count, classes] = logits.dims();
    let dtype = logits.dtype();
    let outputs = [Some((Shape::new([count]), DType::F32)), scale.is_some().then(|| (logits.shape(), dtype))];
    let inputs = [logits.into(), as_i32(targets)];
    let [losses, gradient] = operation(
        "cross_entropy",
        inputs,
        [scale.map(Into::into)],
        outputs,
        move |[logits, targets], [scale]| {
            let losses = allocate(&logits, count, DType::F32);
            let gradient = scale.is_some().then(|| allocate_padded(&logits, [count, classes], dtype));
            let logits = with_padding(&logits).unwrap_or_else(|| rows(logits));
            let slopes = gradient.as_ref().and_then(with_padding).unwrap_or_else(|| logits.clone());
            let vector = vector_size([&logits, &slopes]);
            let team = Team::for_row(&logits.client, classes);
            let (count, dim) = team.grid(&logits.client, count);
            cross_entropy::launch(
                &logits.client,
                count,
                dim,
                vector,
                flat_arg(&logits),
                flat_arg(&into_contiguous(targets)),
                flat_arg(scale.as_ref().unwrap_or(&losses)),
                flat_arg(&losses),
                flat_arg(&slopes),
                classes,
                pitch(&logits, vector),
                pitch(&slopes, vector),
                f32::NAN,
                smoothing as f32,
                smoothing > 0.0,
                gradient.is_some(),
                team,
                element(dtype),
            );
            [Some(losses), gradient]
        },
    );
    (losses.expect("it was promised").typed(), gradient.map(AnyTensor::typed))
}
