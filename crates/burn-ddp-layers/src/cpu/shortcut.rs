//! The identity shortcut, which only moves values.

use burn_ddp_kernels::AnyTensor;

use super::buffer::{self, Unwritten};
use super::host::{self, Host};
use super::simd::Isa;
use super::threads;
use crate::arguments::Sizes;

pub(crate) fn forward(_: Isa, Sizes { from, to, stride }: Sizes, x: AnyTensor) -> AnyTensor {
    by_planes(x, to, |x, y| {
        for (x, y) in x.chunks(from[3]).step_by(stride).zip(y.chunks_mut(to[3])) {
            y.iter_mut().zip(x.chunks(stride)).for_each(|(y, x)| *y = x[0]);
        }
    })
}

pub(crate) fn backward(_: Isa, Sizes { from, to, stride }: Sizes, dy: AnyTensor) -> AnyTensor {
    by_planes(dy, from, |dy, dx| {
        for (dy, dx) in dy.chunks(to[3]).zip(dx.chunks_mut(from[3]).step_by(stride)) {
            dx.chunks_mut(stride).zip(dy).for_each(|(dx, dy)| dx[0] = *dy);
        }
    })
}

/// Zeros of `shape`, after `fill` has had each plane that `source` has too.
fn by_planes(source: AnyTensor, shape: [usize; 4], fill: impl Fn(&[f32], &mut [f32]) + Sync) -> AnyTensor {
    let [_, channels, height, width] = source.shape().dims();
    let source = Host::new(source);
    let mut target = Unwritten::new(shape.iter().product());
    let area = shape[2] * shape[3];
    assert_eq!(source.len(), shape[0] * channels * height * width);
    let images = source.chunks(channels * height * width).zip(target.chunks_mut(shape[1] * area));
    threads::for_each(threads::in_lots(images), |images| {
        for (source, target) in images {
            let target = buffer::fill(target, 0.0);
            source.chunks(height * width).zip(target.chunks_mut(area)).for_each(|(from, to)| fill(from, to));
        }
    });
    // SAFETY: each image was filled.
    host::tensor(unsafe { target.assume_written() }, &shape)
}
