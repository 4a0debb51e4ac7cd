//! The identity shortcut, with the channels last in memory.

use burn::tensor::Shape;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, vector_size};
use burn_ddp_kernels::cube::team::unit_each;
use burn_ddp_kernels::cube::{element, flat_arg};
use cubecl::prelude::*;

use super::Gpu;
use super::layout::{channels_last, channels_second, pitch, rows};
use super::operation::single;
use crate::arguments::Sizes;

/// An image's sizes. Its channels are in vectors.
#[derive(CubeType, CubeLaunch)]
struct Image {
    height: usize,
    width: usize,
    vectors: usize,
}

/// The target's pixel `p` is the source's pixel `p * skip / spread`, or zero where there is no such pixel or channel.
#[cube(launch)]
fn copy_pixels<F: Float, N: Size>(
    source: &[Vector<F, N>],
    target: &mut [Vector<F, N>],
    from: &Image,
    to: &Image,
    len: usize,
    pitch: usize,
    skip: usize,
    spread: usize,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < len {
        let channel = ABSOLUTE_POS % to.vectors;
        let pixel = ABSOLUTE_POS / to.vectors;
        let across = pixel % to.width * skip;
        let down = pixel / to.width % to.height * skip;
        let image = pixel / to.width / to.height;
        let mut value = Vector::<F, N>::cast_from(0.0f32);
        if channel < from.vectors && across.is_multiple_of(spread) && down.is_multiple_of(spread) {
            value = source
                [((image * from.height + down / spread) * from.width + across / spread) * pitch + channel];
        }
        target[ABSOLUTE_POS] = value;
    }
}

pub(crate) fn forward(_: Gpu, Sizes { to, stride, .. }: Sizes, x: AnyTensor) -> AnyTensor {
    copy(x, to, stride, 1)
}

pub(crate) fn backward(_: Gpu, Sizes { from, stride, .. }: Sizes, dy: AnyTensor) -> AnyTensor {
    copy(dy, from, 1, stride)
}

fn copy(source: AnyTensor, to: [usize; 4], skip: usize, spread: usize) -> AnyTensor {
    let from = source.shape().dims();
    let dtype = source.dtype();
    single("identity_shortcut", [source], [], (Shape::new(to), dtype), move |[source], []| {
        let target = allocate_shaped(&source, &[to[0], to[2], to[3], to[1]], dtype);
        let source = rows(channels_last(source));
        let vector = vector_size([&source, &target]);
        let len = to.iter().product::<usize>() / vector;
        let image =
            |[_, channels, height, width]: [usize; 4]| ImageLaunch::new(height, width, channels / vector);
        let (count, dim) = unit_each(&source.client, len);
        copy_pixels::launch(
            &source.client,
            count,
            dim,
            vector,
            flat_arg(&source),
            flat_arg(&target),
            image(from),
            image(to),
            len,
            pitch(&source, vector),
            skip,
            spread,
            element(dtype),
        );
        channels_second(target)
    })
}
