//! Layer norm and RMS norm. A row stays in cache, so backward measures it again instead of keeping that.

use burn::tensor::Tensor;
use burn_ddp_kernels::AnyTensor;

use super::buffer::{Slot, Unwritten};
use super::float::{Float, with_float};
use super::host::{self, Host};
use super::simd::math::{self, F32_TERMS};
use super::simd::{Isa, Vector, vectorized};
use super::threads;
use crate::arguments::RowNorm;

pub(crate) fn forward(
    isa: Isa,
    norm: RowNorm,
    x: AnyTensor,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
) -> AnyTensor {
    let shape = x.shape();
    let gamma = Host::new(gamma);
    let beta = beta.map(Host::new);
    let task = threads::items_per_task(gamma.len()) * gamma.len();
    with_float!(x.dtype(), |T| {
        let x = Host::<T>::of(x);
        let mut y = Unwritten::<T>::of(x.len());
        threads::for_each(x.chunks(task).zip(y.chunks_mut(task)), |(x, y)| {
            vectorized!(isa, normalize(norm, x, &gamma, beta.as_deref(), y));
        });
        // SAFETY: the tasks cover every row, and each row is written whole.
        host::tensor(unsafe { y.assume_written() }, &shape)
    })
}

/// The gradients of the input, of gamma and of beta.
pub(crate) fn backward(
    isa: Isa,
    norm: RowNorm,
    dy: AnyTensor,
    x: AnyTensor,
    gamma: Tensor<1>,
) -> [Option<AnyTensor>; 3] {
    let gamma = Host::new(gamma);
    let width = gamma.len();
    let task = threads::items_per_task(width).max(32) * width;
    let mut parts = vec![0.0; x.elements().div_ceil(task) * 2 * width];
    let of_x = with_float!(x.dtype(), |T| {
        let mut gradient = Host::<T>::of(dy);
        let x = Host::<T>::of(x);
        let tasks = gradient.make_mut().chunks_mut(task).zip(x.chunks(task)).zip(parts.chunks_mut(2 * width));
        threads::for_each(tasks, |((gradient, x), sums)| {
            vectorized!(isa, differentiate(norm, gradient, x, &gamma, sums));
        });
        gradient.into_tensor()
    });
    let [of_gamma, of_beta] = add_parts(&parts, width);
    [of_x, of_gamma, of_beta].map(Some)
}

/// The gradients of gamma and of beta, from parts that each have one of either.
pub(super) fn add_parts(parts: &[f32], width: usize) -> [AnyTensor; 2] {
    let mut sums = vec![0.0; 2 * width];
    for part in parts.chunks(2 * width) {
        sums.iter_mut().zip(part).for_each(|(sum, value)| *sum += f64::from(*value));
    }
    [&sums[..width], &sums[width..]]
        .map(|sums| host::tensor(sums.iter().map(|sum| *sum as f32).collect(), &[width]))
}

/// The mean is `origin + offset`, which is more exact than one f32 where it dwarfs the deviation.
struct Moments {
    origin: f32,
    offset: f32,
    scale: f32,
}

impl Moments {
    #[inline(always)]
    fn of<V: Vector>(norm: RowNorm, row: &[impl Float]) -> Self {
        let count = row.len() as f64;
        let origin = if norm.centers { (math::sum::<V>(row) / count) as f32 } else { 0.0 };
        let mut total = 0.0;
        let mut total_square = 0.0;
        for part in row.chunks(F32_TERMS * V::LANES) {
            let mut sum = V::zero();
            let mut square = V::zero();
            for at in V::starts(part.len()) {
                let value = V::read_or(&part[at..], origin) - V::splat(origin);
                sum = sum + value;
                square = value.mul_add(value, square);
            }
            total += f64::from(sum.sum());
            total_square += f64::from(square.sum());
        }
        let offset = if norm.centers { total / count } else { 0.0 };
        let variance = total_square / count - offset * offset;
        Self { origin, offset: offset as f32, scale: (variance + norm.epsilon).sqrt().recip() as f32 }
    }

    #[inline(always)]
    fn standardize<V: Vector>(&self, values: &[impl Float]) -> V {
        (V::read_or(values, self.origin) - V::splat(self.origin) - V::splat(self.offset))
            * V::splat(self.scale)
    }
}

#[inline(always)]
fn normalize<V: Vector>(
    norm: RowNorm,
    x: &[impl Float],
    gamma: &[f32],
    beta: Option<&[f32]>,
    y: &mut [Slot<impl Float>],
) {
    for (x, y) in x.chunks(gamma.len()).zip(y.chunks_mut(gamma.len())) {
        let moments = Moments::of::<V>(norm, x);
        for at in V::starts(x.len()) {
            let shift = match beta {
                Some(beta) => V::read(&beta[at..]),
                None => V::zero(),
            };
            moments.standardize::<V>(&x[at..]).mul_add(V::read(&gamma[at..]), shift).write(&mut y[at..]);
        }
    }
}

#[inline(always)]
fn differentiate<V: Vector>(
    norm: RowNorm,
    gradient: &mut [impl Float],
    x: &[impl Float],
    gamma: &[f32],
    sums: &mut [f32],
) {
    let width = gamma.len();
    let (gamma_sums, beta_sums) = sums.split_at_mut(width);
    for (gradient, x) in gradient.chunks_mut(width).zip(x.chunks(width)) {
        let moments = Moments::of::<V>(norm, x);
        let mut sum = V::zero();
        let mut dot = V::zero();
        for at in V::starts(width) {
            let dy = V::read(&gradient[at..]);
            let standard = moments.standardize::<V>(&x[at..]);
            dy.mul_add(standard, V::read(&gamma_sums[at..])).write(&mut gamma_sums[at..]);
            (dy + V::read(&beta_sums[at..])).write(&mut beta_sums[at..]);
            let scaled = dy * V::read(&gamma[at..]);
            sum = sum + scaled;
            dot = scaled.mul_add(standard, dot);
        }
        let mean = V::splat(if norm.centers { sum.sum() / width as f32 } else { 0.0 });
        let (slope, scale) = if norm.is_degenerate(width) {
            (0.0, (norm.epsilon * f64::from(moments.scale).powi(3)) as f32)
        } else {
            (-dot.sum() / width as f32, moments.scale)
        };
        for at in V::starts(width) {
            let centered = V::read(&gradient[at..]) * V::read(&gamma[at..]) - mean;
            let dx = moments.standardize::<V>(&x[at..]).mul_add(V::splat(slope), centered) * V::splat(scale);
            dx.write(&mut gradient[at..]);
        }
    }
}
