//! 1-D and 2-D convolution.

use burn::module::Param;
use burn::nn::conv::{Conv1d, Conv2d};
use burn::nn::{PaddingConfig1d, PaddingConfig2d};
use burn::tensor::Tensor;

use crate::cpu::channels;
use crate::cpu::conv::{Extent, Passes, Sizes};
use crate::engine::{Choice, Engine};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::path::Reason;
use crate::shapes::require;

/// `module.forward(input)`, as a [`conv2d`] of images one row high.
#[track_caller]
pub fn conv1d(module: &Conv1d, input: Tensor<3>) -> Tensor<3> {
    let module = Conv2d {
        weight: one_row_high(&module.weight),
        bias: module.bias.clone(),
        stride: [1, module.stride],
        kernel_size: [1, module.kernel_size],
        dilation: [1, module.dilation],
        groups: module.groups,
        padding: along_the_row(&module.padding),
    };
    conv2d(&module, input.unsqueeze_dim(2)).squeeze_dim(2)
}

pub(crate) fn one_row_high(weight: &Param<Tensor<3>>) -> Param<Tensor<4>> {
    Param::initialized(weight.id, weight.val().unsqueeze_dim(2))
}

pub(crate) fn along_the_row(padding: &PaddingConfig1d) -> PaddingConfig2d {
    match *padding {
        PaddingConfig1d::Same => PaddingConfig2d::Same,
        PaddingConfig1d::Valid => PaddingConfig2d::Valid,
        PaddingConfig1d::Explicit(left, right) => PaddingConfig2d::Explicit(0, left, 0, right),
    }
}

/// `module.forward(input)`, for any kernel, stride, dilation, padding and groups.
#[track_caller]
pub fn conv2d(module: &Conv2d, input: Tensor<4>) -> Tensor<4> {
    let input_shape = input.dims();
    let weight_shape = module.weight.dims();
    let sizes = sizes(module, input_shape, weight_shape);
    let shape = [sizes.batch, sizes.outputs, sizes.extents[0].output, sizes.extents[1].output];
    let choice =
        Choice::new(Family::Convolution, "conv2d", &input).with(&*module.weight).with(module.bias.as_deref());
    let is_degenerate = input_shape[1..].contains(&0) || weight_shape.contains(&0);
    let choice = choice.unless(is_degenerate, Reason::Module).through_cudnn(true);
    #[cfg(feature = "cube")]
    if sizes.batch > 0
        && let Some(Engine::Cube(gpu)) = choice.peek()
    {
        return on_gpu(choice, gpu, sizes, shape, module, input);
    }
    let dtype = input.dtype();
    match choice.engine() {
        Some(Engine::Cpu(isa)) if sizes.batch > 0 => on_cpu(
            Passes { isa, sizes, groups: module.groups },
            shape,
            node(input, &module.weight, module.bias.as_ref()),
        ),
        Some(_) => node(input, &module.weight, module.bias.as_ref()).zeros(&shape, dtype),
        None => module.forward(input),
    }
}

pub(crate) fn node(input: Tensor<4>, weight: &Param<Tensor<4>>, bias: Option<&Param<Tensor<1>>>) -> Node<3> {
    let bias = bias.map(|bias| Input::new(bias.val()));
    Node::new([Some(Input::new(input)), Some(Input::without_adapter(weight)), bias])
}

#[cfg(feature = "cube")]
fn on_gpu(
    choice: Choice,
    gpu: crate::cube::Gpu,
    sizes: Sizes,
    output: [usize; 4],
    module: &Conv2d,
    input: Tensor<4>,
) -> Tensor<4> {
    // cuDNN pads both sides alike, so what one side has more is added to the image first.
    let sides = [0, 1].map(|axis| padding(&module.padding, axis, &sizes.extents[axis]));
    let padding = sides.map(|(before, after)| before.min(after));
    let more = [0, 1].map(|axis| (sides[axis].0 - padding[axis], sides[axis].1 - padding[axis]));
    let [batch, channels, height, width] = input.dims();
    let problem = crate::nvidia::cudnn::convolution::Problem {
        dtype: input.dtype(),
        input: [batch, channels, height + more[0].0 + more[0].1, width + more[1].0 + more[1].1],
        weight: module.weight.dims(),
        output,
        padding,
        stride: module.stride,
        dilation: module.dilation,
    };
    let convolution = crate::cube::conv::Convolution::new(gpu, &input.device().without_autodiff(), problem);
    choice.unless(convolution.is_none(), Reason::Module).engine();
    let Some(convolution) = convolution else { return module.forward(input) };

    let input =
        if more == [(0, 0); 2] { input } else { input.pad(more, burn::tensor::ops::PadMode::Constant(0.0)) };
    let node = node(input, &module.weight, module.bias.as_ref());
    let y = convolution.clone().forward(
        node.input(0).value(),
        node.input(1).value(),
        node.optional(2).map(Input::value),
    );
    let [wants_x, wants_weight, wants_bias] = node.wanted();
    node.finish(y, [wants_weight, wants_x, false], move |dy, pass| {
        let [x, weight] = [0, 1].map(|index| pass.optional(index));
        pass.give_all(convolution.backward(dy, x, weight, wants_bias));
    })
}

fn on_cpu(passes: Passes, shape: [usize; 4], node: Node<3>) -> Tensor<4> {
    let [x, weight] = [0, 1].map(|index| node.input(index).value());
    let y = passes.forward(x, weight, node.optional(2).map(Input::value)).reshape(&shape);

    let [wants_x, wants_weight, wants_bias] = node.wanted();
    node.finish(y, [wants_weight, wants_x, false], move |dy, pass| {
        let [x, weight] = [0, 1].map(|index| pass.optional(index));
        let [of_x, of_weight, of_bias] = passes.backward(dy.clone(), x, weight);
        let sums = || channels::sums(passes.isa, dy, shape[1], shape[2] * shape[3]);
        let of_bias = wants_bias.then(|| of_bias.unwrap_or_else(sums));
        pass.give_all([of_x, of_weight, of_bias]);
    })
}

#[track_caller]
fn sizes(module: &Conv2d, input: [usize; 4], weight: [usize; 4]) -> Sizes {
    let shapes = [("input", &input[..]), ("weight", &weight[..])];
    let rule = format!("that weight takes {} channels", weight[1] * module.groups);
    require(input[1] == weight[1] * module.groups, "conv2d", shapes, &rule);
    if let Some(bias) = module.bias.as_deref().map(Tensor::dims) {
        let rule = "the bias must be as long as the weight's first size";
        require(bias[0] == weight[0], "conv2d", [("bias", &bias), shapes[1]], rule);
    }
    let mut extents = [0, 1].map(|axis| Extent {
        input: input[2 + axis],
        output: 0,
        kernel: weight[2 + axis],
        stride: module.stride[axis],
        dilation: module.dilation[axis],
        padding: 0,
    });
    for (axis, extent) in extents.iter_mut().enumerate() {
        assert!(extent.stride > 0 && extent.dilation > 0, "conv2d: a stride or a dilation is 0");
        let (before, after) = padding(&module.padding, axis, extent);
        let padded = before + extent.input + after;
        let reach = extent.kernel.saturating_sub(1) * extent.dilation + 1;
        require(padded >= reach, "conv2d", shapes, "the padded image must be as large as the kernel");
        extent.padding = before;
        extent.output = (padded - reach) / extent.stride + 1;
    }
    Sizes { batch: input[0], inputs: input[1], outputs: weight[0], extents }
}

/// The padding before and after the image. Like Burn's, `Same` takes no notice of a dilation.
pub(crate) fn padding(config: &PaddingConfig2d, axis: usize, extent: &Extent) -> (usize, usize) {
    match *config {
        PaddingConfig2d::Valid => (0, 0),
        PaddingConfig2d::Explicit(top, left, bottom, right) => [(top, bottom), (left, right)][axis],
        PaddingConfig2d::Same => {
            let needed =
                extent.input.div_ceil(extent.stride).saturating_sub(1) * extent.stride + extent.kernel;
            let total = needed.saturating_sub(extent.input);
            (total / 2, total.div_ceil(2))
        }
    }
}
