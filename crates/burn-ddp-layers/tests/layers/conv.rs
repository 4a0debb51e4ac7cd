//! Convolution, the identity shortcut, the embedding and the linear layer.

use burn::module::{LoraAdapter, Module, Param, ParamId};
use burn::nn::conv::Conv2d;
use burn::nn::{Embedding, Linear, PaddingConfig2d};
use burn::tensor::DType;
use burn_ddp_layers::internal::Adapt;
use burn_ddp_layers::{self as layers, Kernels};

use crate::harness::{Case, check, check_bf16, check_on_the_cpu, cube_device, has_cudnn};

const STRIDES: [[usize; 2]; 6] = [[1, 1], [1, 1], [2, 2], [2, 2], [1, 2], [3, 1]];

/// Without cuDNN, a CubeCL device leaves them to Burn.
fn check_convolutions(cases: u64, body: impl Fn(&mut Case)) {
    if cube_device().is_none() || has_cudnn() {
        check(cases, body);
    }
}

fn convolve(
    case: &mut Case,
    input: [usize; 4],
    outputs: usize,
    kernel: [usize; 2],
    dilation: usize,
    strides: &[[usize; 2]],
) {
    convolve_groups(case, input, [outputs, input[1], kernel[0], kernel[1]], dilation, strides);
}

fn convolve_groups(
    case: &mut Case,
    input: [usize; 4],
    weight: [usize; 4],
    dilation: usize,
    strides: &[[usize; 2]],
) {
    let groups = input[1] / weight[1];
    let outputs = weight[0];
    let kernel = [weight[2], weight[3]];
    let stride = case.pick(strides);
    // Enough padding for the kernel to fit, and sometimes more than any pixel needs.
    let [down, across] =
        [0, 1].map(|axis| ((kernel[axis] - 1) * dilation + 1).saturating_sub(input[2 + axis]));
    let padding = match case.pick(&[0, 1, 2, 3]) {
        0 if dilation == 1 => PaddingConfig2d::Same,
        1 if down + across == 0 => PaddingConfig2d::Valid,
        2 => PaddingConfig2d::Explicit(down, across + 2, 3, 0),
        _ => {
            let [down, across] = kernel.map(|size| size * dilation / 2);
            PaddingConfig2d::Explicit(down, across, down, across)
        }
    };
    let x = case.activation(input);
    let weight = case.param(weight);
    let bias = case.flip().then(|| case.param([outputs]));
    let conv = Conv2d { weight, bias, stride, kernel_size: kernel, dilation: [dilation; 2], groups, padding };
    case.finish(if case.is_reference { conv.forward(x) } else { layers::conv2d(&conv, x) });
}

#[test]
fn convolutions_of_odd_shapes_match_burn() {
    check_convolutions(150, |case| {
        let batch = case.pick(&[1, 2, 3, 5]);
        let inputs = case.pick(&[1, 2, 3, 9, 16, 17, 33]);
        let image = [(); 2].map(|()| case.pick(&[1, 2, 4, 5, 7, 8, 13, 18]));
        let outputs = case.pick(&[1, 5, 8, 16, 24, 32, 47, 64, 70]);
        let kernel = case.pick(&[[1, 1], [3, 3], [3, 3], [7, 7], [2, 5], [3, 1]]);
        let dilation = case.pick(&[1, 1, 1, 2]);
        convolve(case, [batch, inputs, image[0], image[1]], outputs, kernel, dilation, &STRIDES);
    });
}

#[test]
fn convolutions_that_span_several_patches_and_blocks_match_burn() {
    check_convolutions(24, |case| {
        let (input, outputs, kernel) = case.pick(&[
            ([2, 3, 61, 45], 16, 7),
            ([3, 16, 32, 32], 32, 3),
            ([1, 2, 3, 700], 5, 3),
            ([37, 70, 4, 4], 130, 3),
            ([5, 600, 3, 2], 20, 1),
        ]);
        convolve(case, input, outputs, [kernel; 2], 1, &STRIDES);
    });
}

#[test]
fn convolutions_by_winograds_method_match_burn() {
    check_on_the_cpu(40, |case| {
        let input =
            case.pick(&[[1, 16, 4, 1], [3, 17, 7, 7], [11, 20, 8, 8], [2, 16, 30, 19], [2, 33, 14, 5]]);
        let outputs = case.pick(&[16, 24, 47, 70]);
        let width = case.pick(&[3, 3, 3, 1, 4]);
        convolve(case, input, outputs, [3, width], 1, &[[1, 1]]);
    });
}

#[test]
fn wide_convolutions_by_winograds_method_match_burn() {
    check_on_the_cpu(4, |case| convolve(case, [33, 260, 4, 4], 140, [3, 3], 1, &[[1, 1]]));
}

#[test]
fn convolutions_that_are_largely_padding_match_burn() {
    let body = |case: &mut Case| {
        let batch = case.pick(&[7, 13, 20]);
        let [inputs, outputs] = case.pick(&[[64, 64], [130, 64], [64, 70], [5, 128]]);
        let image = case.pick(&[[1, 1], [2, 2], [3, 3], [4, 4], [7, 6], [1, 5], [37, 2]]);
        let (kernel, dilation) = case.pick(&[([3, 3], 1), ([3, 3], 1), ([3, 3], 2), ([2, 5], 1)]);
        convolve(case, [batch, inputs, image[0], image[1]], outputs, kernel, dilation, &STRIDES);
    };
    check_on_the_cpu(30, body);
    check_bf16(30, body);
}

#[test]
fn depthwise_convolutions_match_burn() {
    check_on_the_cpu(150, |case| {
        let batch = case.pick(&[1, 3]);
        let channels = case.pick(&[2, 8, 16, 21, 40]);
        let [height, width] = [(); 2].map(|()| case.pick(&[1, 2, 5, 7, 8, 14, 19]));
        let [down, across] = case.pick(&[[1, 1], [3, 3], [3, 3], [7, 7], [5, 5], [2, 5], [3, 1]]);
        let dilation = case.pick(&[1, 1, 1, 2]);
        convolve_groups(
            case,
            [batch, channels, height, width],
            [channels, 1, down, across],
            dilation,
            &STRIDES,
        );
    });
}

#[test]
fn grouped_convolutions_match_burn() {
    check_convolutions(24, |case| {
        let groups = case.pick(&[2, 8]);
        let [inputs, outputs] = case.pick(&[[1, 1], [3, 2], [4, 8]]);
        let x = case.activation([2, groups * inputs, 7, 6]);
        let weight = case.param([groups * outputs, inputs, 3, 3]);
        let stride = case.pick(&STRIDES);
        let padding = PaddingConfig2d::Same;
        let conv =
            Conv2d { weight, bias: None, stride, kernel_size: [3; 2], dilation: [1; 2], groups, padding };
        case.finish(if case.is_reference { conv.forward(x) } else { layers::conv2d(&conv, x) });
    });
}

#[test]
fn products_of_bf16_pairs_match_burn() {
    check_bf16(40, |case| {
        let [batch, inputs, outputs] =
            [&[1, 2, 5][..], &[1, 3, 16, 33], &[1, 16, 24, 47, 70]].map(|sizes| case.pick(sizes));
        match case.pick(&[0, 0, 1, 1, 2]) {
            0 => {
                let (side, kernel) = (case.pick(&[4, 8, 11]), case.pick(&[1, 3, 3]));
                convolve(case, [batch, inputs, side, side], outputs, [kernel; 2], 1, &STRIDES);
            }
            1 => {
                let inputs = case.pick(&[inputs, 300, 1601]);
                let x = case.weight([batch, 7, inputs]);
                let linear = case.linear(inputs, outputs);
                case.finish(if case.is_reference { linear.forward(x) } else { layers::linear(&linear, x) });
            }
            _ => crate::imported::convolve_transposed(case),
        }
    });
}

#[test]
fn identity_shortcuts_match_burn() {
    check(24, |case| {
        let shape = [case.pick(&[1, 5]), case.pick(&[1, 3, 8]), case.pick(&[2, 7, 8]), case.pick(&[1, 5, 8])];
        let x = case.activation(shape);
        let (stride, more) = case.pick(&[(1, 2), (2, 0), (2, 3), (3, 1), (2, 8)]);
        let shortcut = || layers::identity_shortcut(x, stride, shape[1] + more);
        case.finish(if case.is_reference { Kernels::Burn.scope(shortcut) } else { shortcut() });
    });
}

#[test]
fn global_average_pools_on_a_gpu_match_burn() {
    check(if cube_device().is_some() { 18 } else { 0 }, |case| {
        let shape = [case.pick(&[1, 5]), case.pick(&[1, 3, 40]), case.pick(&[1, 7, 8]), case.pick(&[1, 8])];
        let x = case.activation(shape);
        case.finish(if case.is_reference {
            x.mean_dims(&[2, 3]).flatten(1, 3)
        } else {
            layers::global_average_pool(x)
        });
    });
}

#[test]
fn linear_layers_match_burn() {
    check(90, |case| {
        let batch = case.pick(&[1, 1, 3]);
        let rows = case.pick(&[1, 2, 7, 25, 64, 140]);
        let [inputs, outputs] = [(); 2].map(|()| case.pick(&[1, 3, 16, 31, 48, 65, 300, 801]));
        let x = case.activation([batch, rows, inputs]);
        let linear = case.linear(inputs, outputs);
        case.finish(if case.is_reference { linear.forward(x) } else { layers::linear(&linear, x) });
    });
}

#[test]
fn linear_layers_with_adapters_match_burn() {
    check(40, |case| {
        let [inputs, outputs] = [(); 2].map(|()| case.pick(&[3, 16, 65, 300]));
        let rank = case.pick(&[1, 8]);
        let rows = case.pick(&[1, 7, 64]);
        let x = case.activation([2, rows, inputs]);
        let linear = case.linear(inputs, outputs);
        let adapter =
            LoraAdapter { a: case.param([inputs, rank]), b: case.param([rank, outputs]), scale: 0.5 };
        let linear = linear.apply_reparameterization(Adapt(adapter));
        case.finish(if case.is_reference { linear.forward(x) } else { layers::linear(&linear, x) });
    });
}

#[test]
fn a_frozen_weight_in_half_precision_gives_what_its_widened_copy_gives() {
    check(24, |case| {
        // On CubeCL only CUDA has bf16 for sure.
        let half = if case.flip() && cube_device().is_none() { DType::BF16 } else { DType::F16 };
        let [inputs, outputs] = [(); 2].map(|()| case.pick(&[1, 31, 300, 801]));
        let x = case.activation([7, inputs]);
        // Sixteenths are exact in every type.
        let values = (case.constant(inputs * outputs, false) * 4.0).round() / 16.0;
        let values = values.cast(if case.is_reference { case.dtype } else { half });
        let weight = if case.flip() {
            values.reshape([inputs, outputs])
        } else {
            values.reshape([outputs, inputs]).transpose()
        };
        let adapter = LoraAdapter { a: case.param([inputs, 2]), b: case.param([2, outputs]), scale: 0.5 };
        let mut linear = Linear { weight: Param::initialized(ParamId::new(), weight), bias: None };
        if case.flip() {
            linear = linear.apply_reparameterization(Adapt(adapter.clone()));
        }
        let y = if case.is_reference { linear.forward(x) } else { layers::linear(&linear, x) };
        case.finish(y + (adapter.a.val().sum() + adapter.b.val().sum()).unsqueeze() * 0.0);
    });
}

#[test]
fn embeddings_match_burn() {
    check(20, |case| {
        let rows = case.pick(&[1, 5, 300]);
        let width = case.pick(&[1, 33, 40]);
        // A GPU sorts the tokens in one, two or three passes.
        let positions = case.pick(&[1, 40, 40, 2100]);
        let module = Embedding { weight: case.param([rows, width]) };
        let tokens = case.targets(2 * positions, rows).clamp_min(0).reshape([2, positions]);
        case.finish(if case.is_reference {
            module.forward(tokens)
        } else {
            layers::embedding(&module, tokens)
        });
    });
}
