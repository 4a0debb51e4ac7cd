//! A bias for each channel of `[batch, channels, area]`, and its gradient.

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;
use half::bf16;

use super::host::{self, Host};
use super::simd::{Isa, Vector, math, vectorized};
use super::stored::Widen;
use super::threads;

pub(crate) fn add(values: &mut [f32], bias: &[f32], area: usize) {
    threads::for_each(values.chunks_mut(bias.len() * area), |image| {
        for (plane, bias) in image.chunks_mut(area).zip(bias) {
            plane.iter_mut().for_each(|value| *value += bias);
        }
    });
}

pub(crate) fn sums(isa: Isa, values: &[f32], channels: usize, area: usize) -> Vec<f32> {
    let mut sums = vec![0.0; channels];
    let share = threads::items_per_task(values.len() / channels);
    threads::for_each(sums.chunks_mut(share).enumerate(), |(task, sums)| {
        for (channel, sum) in (task * share..).zip(sums) {
            *sum = vectorized!(isa, sum_planes(&values[channel * area..], channels * area, area));
        }
    });
    sums
}

#[inline(always)]
fn sum_planes<V: Vector>(values: &[f32], stride: usize, area: usize) -> f32 {
    let mut sum = 0.0;
    for image in values.chunks(stride) {
        sum += math::sum::<V>(&image[..area]);
    }
    sum as f32
}

/// In f32. A matrix in bf16 is read as it is.
pub(crate) fn column_sums(isa: Isa, matrix: Tensor<2>) -> AnyTensor {
    let width = matrix.dims()[1];
    host::flat(match matrix.dtype() {
        DType::BF16 => sum_rows(isa, &Host::<bf16>::of(matrix.into()), width),
        _ => sum_rows(isa, &Host::new(matrix), width),
    })
}

fn sum_rows(isa: Isa, values: &[impl Widen], width: usize) -> Vec<f32> {
    const TASK_COLUMNS: usize = 1024;
    let mut sums = vec![0.0; width];
    threads::for_each(sums.chunks_mut(TASK_COLUMNS).enumerate(), |(task, sums)| {
        vectorized!(isa, add_rows(&values[task * TASK_COLUMNS..], width, sums));
    });
    sums
}

/// Adds a few rows at a time in f32, and those sums in f64. The compiler vectorises it.
#[inline(always)]
#[allow(clippy::extra_unused_type_parameters)]
fn add_rows<V: Vector>(values: &[impl Widen], stride: usize, sums: &mut [f32]) {
    let mut totals = vec![0.0; sums.len()];
    for rows in values.chunks(math::F32_TERMS * stride) {
        sums.fill(0.0);
        for row in rows.chunks(stride) {
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value.widen());
        }
        totals.iter_mut().zip(&*sums).for_each(|(total, sum)| *total += f64::from(*sum));
    }
    sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum = total as f32);
}
