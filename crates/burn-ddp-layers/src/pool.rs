//! Max and average pooling.

use burn::nn::PaddingConfig2d;
use burn::nn::pool::{AdaptiveAvgPool1d, AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d};
use burn::tensor::Tensor;

use crate::conv::{along_the_row, padding};
use crate::cpu::conv::Extent;
use crate::cpu::float::with_float;
use crate::cpu::host::{self, Host};
use crate::cpu::pool::{self, Pooling, Window};
use crate::engine::Choice;
use crate::family::Family;
use crate::node::{Input, Node};
use crate::path::Reason;

/// `module.forward(input)`. A GPU and `ceil_mode` take Burn's operations.
pub fn max_pool2d(module: &MaxPool2d, input: Tensor<4>) -> Tensor<4> {
    let sizes = [module.kernel_size, module.stride, module.dilation];
    let windows = sliding(input.dims(), sizes, &module.padding, false).filter(|_| !module.ceil_mode);
    apply("max_pool2d", true, windows, input, |input| module.forward(input))
}

/// `module.forward(input)`. A GPU and `ceil_mode` take Burn's operations.
pub fn avg_pool2d(module: &AvgPool2d, input: Tensor<4>) -> Tensor<4> {
    let sizes = [module.kernel_size, module.stride, [1; 2]];
    let windows = sliding(input.dims(), sizes, &module.padding, module.count_include_pad);
    apply("avg_pool2d", false, windows.filter(|_| !module.ceil_mode), input, |input| module.forward(input))
}

/// `module.forward(input)`. To one pixel it is [`global_average_pool`], and otherwise a GPU takes Burn's operations.
pub fn adaptive_avg_pool2d(module: &AdaptiveAvgPool2d, input: Tensor<4>) -> Tensor<4> {
    let shape = input.dims();
    if module.output_size == [1; 2] {
        return global_average_pool(input).unsqueeze_dims(&[2, 3]);
    }
    let windows = [0, 1].map(|axis| {
        let [from, to] = [shape[2 + axis], module.output_size[axis]];
        let ranges = (0..to).map(|at| at * from / to..((at + 1) * from).div_ceil(to));
        ranges.map(|range| Window { count: range.len(), pixels: range.collect() }).collect()
    });
    apply("adaptive_avg_pool2d", false, Some(windows), input, |input| module.forward(input))
}

/// `module.forward(input)`, as a [`max_pool2d`] of images one row high.
pub fn max_pool1d(module: &MaxPool1d, input: Tensor<3>) -> Tensor<3> {
    let module = MaxPool2d {
        stride: [1, module.stride],
        kernel_size: [1, module.kernel_size],
        padding: along_the_row(&module.padding),
        dilation: [1, module.dilation],
        ceil_mode: module.ceil_mode,
    };
    max_pool2d(&module, input.unsqueeze_dim(2)).squeeze_dim(2)
}

/// `module.forward(input)`, as an [`avg_pool2d`] of images one row high.
pub fn avg_pool1d(module: &AvgPool1d, input: Tensor<3>) -> Tensor<3> {
    let module = AvgPool2d {
        stride: [1, module.stride],
        kernel_size: [1, module.kernel_size],
        padding: along_the_row(&module.padding),
        count_include_pad: module.count_include_pad,
        ceil_mode: module.ceil_mode,
    };
    avg_pool2d(&module, input.unsqueeze_dim(2)).squeeze_dim(2)
}

/// `module.forward(input)`, as an [`adaptive_avg_pool2d`] of images one row high.
pub fn adaptive_avg_pool1d(module: &AdaptiveAvgPool1d, input: Tensor<3>) -> Tensor<3> {
    let module = AdaptiveAvgPool2d { output_size: [1, module.output_size] };
    adaptive_avg_pool2d(&module, input.unsqueeze_dim(2)).squeeze_dim(2)
}

/// The windows down and across. `None` if the kernel does not fit the padded image.
fn sliding(
    shape: [usize; 4],
    [kernel, stride, dilation]: [[usize; 2]; 3],
    config: &PaddingConfig2d,
    counts_padding: bool,
) -> Option<[Vec<Window>; 2]> {
    let along = |axis: usize| {
        let [input, kernel, stride, dilation] = [shape[2 + axis], kernel[axis], stride[axis], dilation[axis]];
        let extent = Extent { input, output: 0, kernel, stride, dilation, padding: 0 };
        let (before, after) = (stride > 0).then(|| padding(config, axis, &extent))?;
        let last_start = (before + input + after).checked_sub(kernel.checked_sub(1)? * dilation + 1)?;
        let window = |start: usize| {
            let pixels = (0..kernel).filter_map(|tap| (start + tap * dilation).checked_sub(before));
            let pixels = Vec::from_iter(pixels.filter(|pixel| *pixel < input));
            Window { count: if counts_padding { kernel } else { pixels.len() }, pixels }
        };
        Some((0..=last_start).step_by(stride).map(window).collect())
    };
    Some([along(0)?, along(1)?])
}

fn apply(
    layer: &'static str,
    takes_largest: bool,
    windows: Option<[Vec<Window>; 2]>,
    input: Tensor<4>,
    composed: impl FnOnce(Tensor<4>) -> Tensor<4>,
) -> Tensor<4> {
    let [batch, channels, height, width] = input.dims();
    let is_filled =
        |axis: &Vec<Window>| !axis.is_empty() && axis.iter().all(|window| !window.pixels.is_empty());
    let windows = windows.filter(|windows| batch * channels > 0 && windows.iter().all(is_filled));
    let choice = Choice::new(Family::BatchNorm, layer, &input).unless(windows.is_none(), Reason::Module);
    let Some((isa, windows)) = choice.cpu().zip(windows) else { return composed(input) };

    let shape = [batch, channels, windows[0].len(), windows[1].len()];
    let pooling = Pooling { takes_largest, image: [height, width], windows };
    let node = Node::new([Some(Input::new(input))]);
    let x = node.input(0).value();
    with_float!(x.dtype(), |T| {
        let (y, winners) = pool::forward(isa, &pooling, &Host::<T>::of(x));
        node.finish(host::tensor(y, &shape), [false], move |dy, pass| {
            pass.give(0, host::flat(pool::backward(isa, &pooling, &Host::<T>::of(dy), &winners)));
        })
    })
}

/// The mean of each channel of `input`, `[batch, channels, height, width]`, as `[batch, channels]`.
///
/// On a GPU it reads a convolution's output as that lies in memory. The CPU takes Burn's operations.
pub fn global_average_pool(input: Tensor<4>) -> Tensor<2> {
    let shape = input.dims();
    let choice =
        Choice::new(Family::BatchNorm, "global_average_pool", &input).unless_on_cpu(true, Reason::Device);
    match choice.unless(shape.contains(&0), Reason::Module).engine() {
        #[cfg(feature = "cube")]
        Some(_) => {
            let node = Node::new([Some(Input::new(input))]);
            let means = crate::cube::pool::forward(node.input(0).value());
            node.finish(means, [false], move |dy, pass| {
                let each = dy.typed::<2>().div_scalar((shape[2] * shape[3]) as f64);
                pass.give(0, each.reshape([shape[0], shape[1], 1, 1]).expand(shape));
            })
        }
        _ => input.flatten::<3>(2, 3).mean_dim(2).squeeze_dim(2),
    }
}
