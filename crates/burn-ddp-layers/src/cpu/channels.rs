//! A bias for each channel of `[batch, channels, area]`, and its gradient.

use burn::tensor::Tensor;
use burn_ddp_kernels::AnyTensor;

use super::float::{Float, with_float};
use super::host::{self, Host};
use super::simd::{Isa, Vector, math, vectorized};
use super::threads;

pub(crate) fn add(values: AnyTensor, bias: AnyTensor, area: usize) -> AnyTensor {
    let bias = Host::new(bias);
    with_float!(values.dtype(), |T| {
        let mut values = Host::<T>::of(values);
        threads::for_each(values.make_mut().chunks_mut(bias.len() * area), |image| {
            for (plane, bias) in image.chunks_mut(area).zip(bias.iter()) {
                plane.iter_mut().for_each(|value| *value = T::narrow(value.widen() + bias));
            }
        });
        values.into_tensor()
    })
}

pub(crate) fn sums(isa: Isa, values: AnyTensor, channels: usize, area: usize) -> AnyTensor {
    let mut sums = vec![0.0; channels];
    // Wide shares are read in long runs, which the processor fetches ahead.
    let share = threads::items_per_task(values.elements() / channels).max(channels / threads::count());
    with_float!(values.dtype(), |T| {
        let values = Host::<T>::of(values);
        threads::for_each(sums.chunks_mut(share).enumerate(), |(task, sums)| {
            vectorized!(isa, add_planes(&values[task * share * area..], channels * area, area, sums));
        });
    });
    host::flat(sums.into_iter().map(|sum| sum as f32).collect())
}

#[inline(always)]
fn add_planes<V: Vector>(values: &[impl Float], stride: usize, area: usize, sums: &mut [f64]) {
    for image in values.chunks(stride) {
        for (sum, plane) in sums.iter_mut().zip(image.chunks(area)) {
            *sum += math::sum::<V>(plane);
        }
    }
}

/// In f32.
pub(crate) fn column_sums(isa: Isa, matrix: Tensor<2>) -> AnyTensor {
    let width = matrix.dims()[1];
    host::flat(with_float!(matrix.dtype(), |T| sum_rows(isa, &Host::<T>::of(matrix), width)))
}

fn sum_rows(isa: Isa, values: &[impl Float], width: usize) -> Vec<f32> {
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
fn add_rows<V: Vector>(values: &[impl Float], stride: usize, sums: &mut [f32]) {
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
