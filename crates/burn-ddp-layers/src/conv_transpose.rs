//! Transposed convolution, which is a convolution's input gradient. Its backward pass is that convolution.

use burn::nn::conv::{ConvTranspose1d, ConvTranspose2d};
use burn::tensor::Tensor;

use crate::conv::one_row_high;
use crate::cpu::channels;
use crate::cpu::conv::{Extent, Passes, Sizes};
use crate::engine::{Choice, Engine};
use crate::family::Family;
use crate::path::Reason;
use crate::shapes::require;

const LAYER: &str = "conv_transpose2d";

/// `module.forward(input)`, as a [`conv_transpose2d`] of images one row high.
#[track_caller]
pub fn conv_transpose1d(module: &ConvTranspose1d, input: Tensor<3>) -> Tensor<3> {
    let module = ConvTranspose2d {
        weight: one_row_high(&module.weight),
        bias: module.bias.clone(),
        stride: [1, module.stride],
        kernel_size: [1, module.kernel_size],
        dilation: [1, module.dilation],
        groups: module.groups,
        padding: [0, module.padding],
        padding_out: [0, module.padding_out],
        channels: module.channels,
    };
    conv_transpose2d(&module, input.unsqueeze_dim(2)).squeeze_dim(2)
}

/// `module.forward(input)`, for any kernel, stride, dilation, padding and groups.
#[track_caller]
pub fn conv_transpose2d(module: &ConvTranspose2d, input: Tensor<4>) -> Tensor<4> {
    let [shape, weight] = [input.dims(), module.weight.dims()];
    let shapes = [("input", &shape[..]), ("weight", &weight[..])];
    require(shape[1] == weight[0], LAYER, shapes, &format!("that weight takes {} channels", weight[0]));
    let extents = [0, 1].map(|axis| {
        let [stride, dilation, padding] = [module.stride[axis], module.dilation[axis], module.padding[axis]];
        let [output, kernel] = [shape[2 + axis], weight[2 + axis]];
        let reach = output.saturating_sub(1) * stride + kernel.saturating_sub(1) * dilation + 1;
        let input = (reach + module.padding_out[axis]).saturating_sub(2 * padding);
        Extent { input, output, kernel, stride, dilation, padding }
    });
    let sizes = Sizes { batch: shape[0], inputs: weight[1] * module.groups, outputs: weight[0], extents };
    let result = [sizes.batch, sizes.inputs, extents[0].input, extents[1].input];
    let is_odd = [shape, weight, result].iter().any(|sizes| sizes.contains(&0))
        || module.dilation.contains(&0)
        || (0..2).any(|axis| module.padding_out[axis] >= module.stride[axis])
        || module.bias.as_ref().is_some_and(|bias| bias.dims() != [sizes.inputs]);
    let choice =
        Choice::new(Family::Convolution, LAYER, &input).with(&*module.weight).with(module.bias.as_deref());
    let choice = choice.unless(is_odd, Reason::Module).through_cudnn(true);
    #[cfg(feature = "cube")]
    if let Some(Engine::Cube(gpu)) = choice.peek() {
        return on_gpu(choice, gpu, result, module, input);
    }
    match choice.engine() {
        Some(Engine::Cpu(isa)) => on_cpu(Passes { isa, sizes, groups: module.groups }, result, module, input),
        _ => module.forward(input),
    }
}

fn on_cpu(passes: Passes, shape: [usize; 4], module: &ConvTranspose2d, input: Tensor<4>) -> Tensor<4> {
    let node = crate::conv::node(input, &module.weight, module.bias.as_ref());
    let [x, weight] = [0, 1].map(|index| node.input(index).value());
    let area = shape[2] * shape[3];
    let [y, ..] = passes.backward(x, None, Some(weight));
    let mut y = y.expect("there is a weight");
    if let Some(bias) = node.optional(2) {
        y = channels::add(y, bias.value(), area);
    }
    let [wants_x, wants_weight, wants_bias] = node.wanted();
    node.finish(y.reshape(&shape), [wants_weight, wants_x, false], move |dy, pass| {
        let [x, weight] = [0, 1].map(|index| pass.optional(index));
        pass.give_all([
            weight.map(|weight| passes.forward(dy.clone(), weight, None)),
            x.and_then(|x| passes.backward(x, Some(dy.clone()), None)[1].take()),
            wants_bias.then(|| channels::sums(passes.isa, dy, shape[1], area)),
        ]);
    })
}

#[cfg(feature = "cube")]
fn on_gpu(
    choice: Choice,
    gpu: crate::cube::Gpu,
    result: [usize; 4],
    module: &ConvTranspose2d,
    input: Tensor<4>,
) -> Tensor<4> {
    use crate::node::{Input, Node};
    let problem = crate::nvidia::cudnn::convolution::Problem {
        dtype: input.dtype(),
        input: result,
        weight: module.weight.dims(),
        output: input.dims(),
        padding: module.padding,
        stride: module.stride,
        dilation: module.dilation,
    };
    let convolution = crate::cube::conv::Convolution::new(gpu, &input.device().without_autodiff(), problem);
    choice.unless(convolution.is_none(), Reason::Module).engine();
    let Some(convolution) = convolution else { return module.forward(input) };

    let node = Node::new([Input::new(input), Input::without_adapter(&module.weight)].map(Some));
    let [y, ..] =
        convolution.clone().backward(node.input(0).value(), None, Some(node.input(1).value()), false);
    let [wants_x, wants_weight] = node.wanted();
    let y = node.finish(y.expect("there is a weight"), [wants_weight, wants_x], move |dy, pass| {
        let [x, weight] = [0, 1].map(|index| pass.optional(index));
        let of_x = weight.map(|weight| convolution.clone().forward(dy.clone(), weight, None));
        pass.give_all([of_x, x.and_then(|x| convolution.backward(x, Some(dy), None, false)[1].take())]);
    });
    module.bias.iter().fold(y, |y: Tensor<4>, bias| y + bias.val().reshape([1, result[1], 1, 1]))
}
