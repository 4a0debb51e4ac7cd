//! The mean over an image's pixels, with its channels last in memory.

use burn::tensor::Shape;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::allocate_shaped;

use super::columns;
use super::layout::{channels_last, rows};
use super::operation::single;

pub(crate) fn forward(x: AnyTensor) -> AnyTensor {
    let [batch, channels, height, width] = x.shape().dims();
    let dtype = x.dtype();
    single("global_average_pool", [x], [], (Shape::new([batch, channels]), dtype), move |[x], []| {
        let means = allocate_shaped(&x, &[batch, channels], dtype);
        columns::average(&rows(channels_last(x)), height * width, &means);
        means
    })
}
