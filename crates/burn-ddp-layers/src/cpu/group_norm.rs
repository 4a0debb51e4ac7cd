//! Group norm. A group stays in cache, so backward measures it again instead of keeping that.

use burn_ddp_kernels::AnyTensor;

use super::buffer::{Slot, Unwritten};
use super::host::{self, Host};
use super::norm::{Moments, add_parts};
use super::simd::math::F32_TERMS;
use super::simd::{Isa, Vector, vectorized};
use super::threads;
use crate::group_norm::Groups;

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
    let [dy, x, gamma] = inputs.map(Host::new);
    let channels = gamma.len();
    let mut dx = Unwritten::new(x.len());
    let mut parts = vec![0.0; shape[0] * 2 * channels];
    let sums = parts.chunks_mut(2 * channels).flat_map(|part| {
        let (of_gamma, of_beta) = part.split_at_mut(channels);
        of_gamma.chunks_mut(groups.members).zip(of_beta.chunks_mut(groups.members))
    });
    let rows = dx.chunks_mut(groups.len()).zip(sums).enumerate();
    threads::for_each(threads::in_lots(rows), |lot| {
        for (row, (dx, (of_gamma, of_beta))) in lot {
            let [dy, x] = [&dy, &x].map(|all| &all[row * groups.len()..][..groups.len()]);
            let gamma = &gamma[row % groups.count * groups.members..];
            vectorized!(isa, differentiate(groups, [dy, x, gamma], dx, [of_gamma, of_beta]));
        }
    });
    let [of_gamma, of_beta] = add_parts(&parts, channels);
    // SAFETY: the tasks cover every group, and each group is written whole.
    [host::tensor(unsafe { dx.assume_written() }, &shape), of_gamma, of_beta].map(Some)
}

#[inline(always)]
fn normalize<V: Vector>(groups: Groups, x: &[f32], gamma: &[f32], beta: &[f32], y: &mut [Slot]) {
    let moments = Moments::of::<V>(groups.norm, x);
    for (channel, (x, y)) in x.chunks(groups.area).zip(y.chunks_mut(groups.area)).enumerate() {
        let factor = V::splat(gamma[channel]);
        let shift = V::splat(beta[channel]);
        for at in V::starts(x.len()) {
            moments.standardize::<V>(&x[at..]).mul_add(factor, shift).write(&mut y[at..]);
        }
    }
}

#[inline(always)]
fn differentiate<V: Vector>(
    groups: Groups,
    [dy, x, gamma]: [&[f32]; 3],
    dx: &mut [Slot],
    [of_gamma, of_beta]: [&mut [f32]; 2],
) {
    let moments = Moments::of::<V>(groups.norm, x);
    let channels = || dy.chunks(groups.area).zip(x.chunks(groups.area)).enumerate();
    let mut total = 0.0;
    let mut total_dot = 0.0;
    for (channel, (dy, x)) in channels() {
        let mut channel_sum = 0.0;
        let mut channel_dot = 0.0;
        for (dy, x) in dy.chunks(F32_TERMS * V::LANES).zip(x.chunks(F32_TERMS * V::LANES)) {
            let mut sum = V::zero();
            let mut dot = V::zero();
            for at in V::starts(dy.len()) {
                let dy = V::read(&dy[at..]);
                sum = sum + dy;
                dot = dy.mul_add(moments.standardize::<V>(&x[at..]), dot);
            }
            channel_sum += f64::from(sum.sum());
            channel_dot += f64::from(dot.sum());
        }
        of_gamma[channel] = channel_dot as f32;
        of_beta[channel] = channel_sum as f32;
        total += f64::from(gamma[channel]) * channel_sum;
        total_dot += f64::from(gamma[channel]) * channel_dot;
    }
    let len = groups.len() as f64;
    let mean = V::splat((total / len) as f32);
    let (slope, scale) = match groups.norm.is_degenerate(groups.len()) {
        true => (0.0, (groups.norm.epsilon * f64::from(moments.scale).powi(3)) as f32),
        false => ((-total_dot / len) as f32, moments.scale),
    };
    for ((channel, (dy, x)), dx) in channels().zip(dx.chunks_mut(groups.area)) {
        let factor = V::splat(gamma[channel]);
        for at in V::starts(dy.len()) {
            let centered = V::read(&dy[at..]) * factor - mean;
            (moments.standardize::<V>(&x[at..]).mul_add(V::splat(slope), centered) * V::splat(scale))
                .write(&mut dx[at..]);
        }
    }
}
