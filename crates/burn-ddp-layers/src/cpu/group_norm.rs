//! Group norm. Each way takes one pass to measure a group, and one over the cache to write it.

use burn_ddp_kernels::AnyTensor;

use super::buffer::{Slot, Target, Unwritten};
use super::host::{self, Host};
use super::norm::add_parts;
use super::simd::math::F32_TERMS;
use super::simd::{Isa, Vector, vectorized};
use super::threads;
use crate::arguments::Groups;

/// `inputs` are the input, gamma and beta.
pub(crate) fn forward(isa: Isa, groups: Groups, inputs: [AnyTensor; 3]) -> AnyTensor {
    let shape = inputs[0].shape();
    let [x, gamma, beta] = inputs.map(Host::new);
    let mut y = Unwritten::new(x.len());
    let rows = x.chunks(groups.len()).zip(y.chunks_mut(groups.len())).enumerate();
    threads::for_each(threads::in_lots(rows), |lot| {
        for (row, (x, y)) in lot {
            let first = row % groups.count * groups.members;
            vectorized!(isa, normalize(groups, x, &gamma[first..], &beta[first..], y));
        }
    });
    // SAFETY: the tasks cover every group, and each group is written whole.
    host::tensor(unsafe { y.assume_written() }, &shape)
}

/// `inputs` are the output's gradient, the input and gamma. It gives the gradients of the input, of gamma and of beta.
pub(crate) fn backward(isa: Isa, groups: Groups, inputs: [AnyTensor; 3]) -> [Option<AnyTensor>; 3] {
    let shape = inputs[1].shape();
    let [mut gradient, x, gamma] = inputs.map(Host::new);
    let channels = gamma.len();
    let mut parts = vec![0.0; shape[0] * 2 * channels];
    let sums = parts.chunks_mut(2 * channels).flat_map(|part| {
        let (of_gamma, of_beta) = part.split_at_mut(channels);
        of_gamma.chunks_mut(groups.members).zip(of_beta.chunks_mut(groups.members))
    });
    let rows = gradient.make_mut().chunks_mut(groups.len()).zip(sums).enumerate();
    threads::for_each(threads::in_lots(rows), |lot| {
        for (row, (gradient, (of_gamma, of_beta))) in lot {
            let x = &x[row * groups.len()..][..groups.len()];
            let gamma = &gamma[row % groups.count * groups.members..];
            vectorized!(isa, differentiate(groups, gradient, [x, gamma], [of_gamma, of_beta]));
        }
    });
    let [of_gamma, of_beta] = add_parts(&parts, channels);
    [gradient.into_tensor(), of_gamma, of_beta].map(Some)
}

/// The values that a first guess at the mean is taken from.
const SAMPLES: usize = 32;

/// The mean is `origin + offset`, which is more exact than one f32 where it dwarfs the deviation.
struct Moments {
    origin: f32,
    offset: f64,
    scale: f64,
}

/// Measures a group. With a gradient, it also gives `each` every channel's sums of that, and of its products with
/// `x - origin`.
#[inline(always)]
fn measure<V: Vector>(
    groups: Groups,
    x: &[f32],
    dy: Option<&[f32]>,
    mut each: impl FnMut(usize, [f64; 2]),
) -> Moments {
    let len = x.len() as f64;
    let samples = x.iter().step_by(x.len().div_ceil(SAMPLES) | 1);
    let mut origin =
        (samples.clone().map(|value| f64::from(*value)).sum::<f64>() / samples.len() as f64) as f32;
    let mut is_guess = true;
    loop {
        let mut total = 0.0;
        let mut total_square = 0.0;
        for (channel, own) in x.chunks(groups.area).enumerate() {
            let [sum, square, slopes, products] = match dy {
                Some(dy) => sums::<V, true>(own, origin, &dy[channel * groups.area..][..groups.area]),
                None => sums::<V, false>(own, origin, own),
            };
            total += sum;
            total_square += square;
            each(channel, [slopes, products]);
        }
        let offset = total / len;
        let variance = total_square / len - offset * offset;
        // Around a guess that is far from the mean, the variance loses digits.
        if !(is_guess && 4.0 * offset * offset > variance) {
            return Moments { origin, offset, scale: (variance + groups.norm.epsilon).sqrt().recip() };
        }
        origin += offset as f32;
        is_guess = false;
    }
}

/// The sums of `x - origin` and of its squares, and those of `dy` and of their products.
#[inline(always)]
fn sums<V: Vector, const HAS_GRADIENT: bool>(x: &[f32], origin: f32, dy: &[f32]) -> [f64; 4] {
    let mut totals = [0.0; 4];
    for (x, dy) in x.chunks(F32_TERMS * V::LANES).zip(dy.chunks(F32_TERMS * V::LANES)) {
        // Two sets of sums take turns, so that an addition need not wait for the one before.
        let mut sums = [[V::zero(); 4]; 2];
        let pairs = x.chunks_exact(2 * V::LANES).zip(dy.chunks_exact(2 * V::LANES));
        let rest = pairs.len() * 2 * V::LANES;
        for (x, dy) in pairs {
            add::<V, HAS_GRADIENT>(&mut sums[0], x, origin, dy);
            add::<V, HAS_GRADIENT>(&mut sums[1], &x[V::LANES..], origin, &dy[V::LANES..]);
        }
        for at in (rest..x.len()).step_by(V::LANES) {
            add::<V, HAS_GRADIENT>(&mut sums[0], &x[at..], origin, &dy[at..]);
        }
        for (index, total) in totals.iter_mut().enumerate().take(if HAS_GRADIENT { 4 } else { 2 }) {
            *total += f64::from((sums[0][index] + sums[1][index]).sum());
        }
    }
    totals
}

#[inline(always)]
fn add<V: Vector, const HAS_GRADIENT: bool>(sums: &mut [V; 4], x: &[f32], origin: f32, dy: &[f32]) {
    let value = V::read_or(x, origin) - V::splat(origin);
    sums[0] = sums[0] + value;
    sums[1] = value.mul_add(value, sums[1]);
    if HAS_GRADIENT {
        let slope = V::read(dy);
        sums[2] = sums[2] + slope;
        sums[3] = slope.mul_add(value, sums[3]);
    }
}

/// The compiler vectorises the loops that write, here and below.
#[inline(always)]
fn normalize<V: Vector>(groups: Groups, x: &[f32], gamma: &[f32], beta: &[f32], y: &mut [Slot]) {
    let Moments { origin, offset, scale } = measure::<V>(groups, x, None, |_, _| ());
    for (channel, (x, y)) in x.chunks(groups.area).zip(y.chunks_mut(groups.area)).enumerate() {
        let factor = f64::from(gamma[channel]) * scale;
        let shift = (f64::from(beta[channel]) - offset * factor) as f32;
        for (x, y) in x.iter().zip(y) {
            y.set((x - origin).mul_add(factor as f32, shift));
        }
    }
}

#[inline(always)]
fn differentiate<V: Vector>(
    groups: Groups,
    gradient: &mut [f32],
    [x, gamma]: [&[f32]; 2],
    [of_gamma, of_beta]: [&mut [f32]; 2],
) {
    let keep = |channel: usize, [slopes, products]: [f64; 2]| {
        of_beta[channel] = slopes as f32;
        of_gamma[channel] = products as f32;
    };
    let Moments { origin, offset, scale } = measure::<V>(groups, x, Some(gradient), keep);
    let mut mean = 0.0;
    let mut slope = 0.0;
    for ((of_gamma, of_beta), gamma) in of_gamma.iter_mut().zip(of_beta).zip(gamma) {
        let dot = (f64::from(*of_gamma) - offset * f64::from(*of_beta)) * scale;
        *of_gamma = dot as f32;
        mean += f64::from(*gamma) * f64::from(*of_beta) / groups.len() as f64;
        slope -= f64::from(*gamma) * dot * scale / groups.len() as f64;
    }
    let (slope, scale) = if groups.norm.is_degenerate(groups.len()) {
        (0.0, groups.norm.epsilon * scale.powi(3))
    } else {
        (slope, scale)
    };
    let [shift, slope, scale] = [mean + offset * slope, slope, scale].map(|number| number as f32);
    for ((gradient, x), gamma) in gradient.chunks_mut(groups.area).zip(x.chunks(groups.area)).zip(gamma) {
        for (gradient, x) in gradient.iter_mut().zip(x) {
            *gradient = (x - origin).mul_add(slope, *gradient * gamma - shift) * scale;
        }
    }
}
