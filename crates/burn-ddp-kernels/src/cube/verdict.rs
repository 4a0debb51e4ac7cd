//! The verdict and its seal, each as one launch of one unit.

use burn::tensor::{DType, Shape};
use cubecl::prelude::*;

use super::{CubeTensor, allocate, flat_arg, queue};
use crate::arguments::{GOES, NORM_SQ, OWN_NORMS_SQ, Policy, SCALE, SUMS, Seal, VOID, WEIGHT};

type Flat = burn::tensor::Tensor<1>;

/// An f32's exponent bits, which are all set in NaN and the infinities. The kernel tests bits, because a compiler may
/// assume that floats are finite.
const EXPONENT: u32 = 0x7f80_0000;

#[cube(launch)]
fn reach_verdict(
    sums: &[f32],
    verdict: &mut [f32],
    len: u32,
    max_norm: f32,
    #[comptime] needs_finite: bool,
    #[comptime] clips: bool,
) {
    let weight = sums[WEIGHT];
    let mut goes = weight > 0.0f32;
    for at in 0..len as usize {
        verdict[SUMS + at] = sums[at];
        if needs_finite {
            goes = goes && (at < OWN_NORMS_SQ || (u32::reinterpret(sums[at]) & EXPONENT) != EXPONENT);
        }
    }
    let mut clip = 1.0f32;
    if clips {
        let factor = max_norm / (sums[NORM_SQ].sqrt() / weight + 1e-6f32);
        if factor < 1.0f32 {
            clip = factor;
        }
    }
    verdict[GOES] = select(goes, 1.0f32, 0.0f32);
    verdict[SCALE] = select(goes, clip / weight, 0.0f32);
}

pub(crate) fn run(sums: Flat, policy: Policy) -> Flat {
    let [len] = sums.dims();
    let launch = move |inputs: Vec<CubeTensor>| {
        let sums = &inputs[0];
        let verdict = allocate(&inputs[0], SUMS + len, DType::F32);
        reach_verdict::launch(
            &sums.client,
            CubeCount::new_single(),
            CubeDim::new_single(),
            flat_arg(sums),
            flat_arg(&verdict),
            len as u32,
            policy.max_norm.unwrap_or_default(),
            policy.needs_finite,
            policy.max_norm.is_some(),
        );
        vec![verdict]
    };
    let outputs = vec![(Shape::new([SUMS + len]), DType::F32)];
    Flat::from_dispatch(queue("burn_ddp_verdict", vec![sums.into_dispatch()], outputs, launch).remove(0))
}

#[cube(launch)]
fn seal_verdict(open: &[f32], verdict: &mut [f32], sum: &[i32], expected: i32, void: f32, len: u32) {
    for at in 0..len as usize {
        verdict[at] = select(sum[0] == expected, open[at], void);
    }
}

pub(crate) fn seal(verdict: Flat, Seal { sum, expected }: Seal) -> Flat {
    let [len] = verdict.dims();
    let launch = move |inputs: Vec<CubeTensor>| {
        let sealed = allocate(&inputs[0], len, DType::F32);
        seal_verdict::launch(
            &inputs[0].client,
            CubeCount::new_single(),
            CubeDim::new_single(),
            flat_arg(&inputs[0]),
            flat_arg(&sealed),
            flat_arg(&inputs[1]),
            expected,
            VOID,
            len as u32,
        );
        vec![sealed]
    };
    let inputs = vec![verdict.into_dispatch(), sum.into_dispatch()];
    Flat::from_dispatch(
        queue("burn_ddp_seal", inputs, vec![(Shape::new([len]), DType::F32)], launch).remove(0),
    )
}
