//! Cross-entropy, with a cube for each row.

use burn::tensor::{DType, Int, IntDType, Tensor};
use burn_ddp_kernels::AnyTensor;
use cubecl::prelude::*;

use super::launch::{Work, element, launch};
use super::reduce::{row_largest, total};

#[cube(launch)]
fn differentiate<F: Float>(
    logits: &[F],
    targets: &[i32],
    scale: &[f32],
    losses: &mut [f32],
    gradient: &mut [F],
    classes: usize,
    nan: f32,
    #[comptime] wants_gradient: bool,
    #[comptime] units: usize,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= losses.len() {
        terminate!();
    }
    let start = CUBE_POS * classes;
    let counts = targets[CUBE_POS] >= 0;
    let given = max(targets[CUBE_POS], 0) as usize;
    let target = min(given, classes - 1);
    let largest = row_largest::<F>(logits, start, classes, units);
    // Summed apart from the target's, the others keep their digits when it is nearly certain.
    let mut sum = 0.0f32;
    for at in range_stepped(UNIT_POS as usize, classes, units) {
        sum += select(at == target, 0.0f32, (f32::cast_from(logits[start + at]) - largest).exp());
    }
    let others = select(given == target, total(sum, units), nan);
    let lead = largest - f32::cast_from(logits[start + target]);
    let own = (-lead).exp();
    if UNIT_POS == 0 {
        losses[CUBE_POS] = select(counts, lead + (own - 1.0f32 + others).log1p(), 0.0f32);
    }
    if wants_gradient {
        let factor = scale[0] / (own + others);
        for at in range_stepped(UNIT_POS as usize, classes, units) {
            let weight = select(at == target, -others, (f32::cast_from(logits[start + at]) - largest).exp());
            gradient[start + at] = F::cast_from(select(counts, weight * factor, 0.0f32));
        }
    }
}

/// Each row's loss, which is 0 where its target is negative.
pub(crate) fn losses(logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    run(logits, targets, None).0
}

/// The losses, and `scale` times the gradient of their sum.
pub(crate) fn losses_and_gradient(
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
    scale: Tensor<1>,
) -> (Tensor<1>, Tensor<2>) {
    run(logits, targets, Some(scale))
}

fn run(logits: Tensor<2>, targets: Tensor<1, Int>, scale: Option<Tensor<1>>) -> (Tensor<1>, Tensor<2>) {
    let ([rows, classes], dtype, wants_gradient) = (logits.dims(), logits.dtype(), scale.is_some());
    let scale = scale.unwrap_or_else(|| Tensor::empty([1], (&logits.device(), DType::F32)));
    let inputs = [logits.into(), AnyTensor::new(targets.cast(IntDType::I32).into_dispatch()), scale.into()];
    let shape = if wants_gradient { [rows, classes] } else { [1, 1] };
    let (work, outputs) =
        (Work::Rows { rows, width: classes }, [(&[rows][..], DType::F32), (&shape[..], dtype)]);
    let [losses, gradient] = launch(
        "cross_entropy",
        work,
        inputs,
        outputs,
        move |grid, [logits, targets, scale], [losses, gradient]| {
            let (client, dtype) = (&grid.client, element(dtype));
            differentiate::launch(
                client,
                grid.count,
                grid.dim,
                logits,
                targets,
                scale,
                losses,
                gradient,
                classes,
                f32::NAN,
                wants_gradient,
                grid.units,
                dtype,
            );
        },
    );
    (losses.typed(), gradient.typed())
}
