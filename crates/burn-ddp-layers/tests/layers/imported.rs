//! The same source under `burn::nn` and under `nn`.

use burn::config::{Config, config_to_json};
use burn::module::{Module, ModuleMapper, Param};
use burn::nn::{LstmState, PaddingConfig1d, PaddingConfig2d};
use burn::tensor::{Bool, DType, Device, Tensor, TensorData};
use burn_ddp_layers::{Path, Reason, nn, paths};

use crate::harness::{Case, check, check_on_the_cpu, cube_device, has_cudnn, read};

/// Runs the body with `nn` as Burn's module in the reference, and as ours otherwise.
macro_rules! under_both {
    ($case:ident, $nn:ident => $body:block) => {
        if $case.is_reference {
            use burn::nn as $nn;
            $body
        } else {
            use burn_ddp_layers::nn as $nn;
            $body
        }
    };
}

fn padding(case: &mut Case, most: usize) -> PaddingConfig2d {
    match case.pick(&[0, 1, 2, 3]) {
        0 => PaddingConfig2d::Valid,
        1 => PaddingConfig2d::Same,
        2 => PaddingConfig2d::Explicit(most, most, most, most),
        _ => PaddingConfig2d::Explicit(0, most, most, 0),
    }
}

#[test]
fn pooling_matches_burn() {
    check_on_the_cpu(150, |case| {
        let shape =
            [case.pick(&[1, 3]), case.pick(&[1, 5, 16, 37]), case.pick(&[5, 8, 17]), case.pick(&[6, 7, 20])];
        let x = case.weight(shape);
        let kernel = case.pick(&[[2, 2], [3, 3], [2, 3]]);
        let stride = case.pick(&[[1, 1], [2, 2], [3, 2]]);
        let padding = padding(case, 1);
        let dilation = if padding == PaddingConfig2d::Valid { case.pick(&[[1, 1], [2, 1]]) } else { [1, 1] };
        let (kind, counts_padding, size) =
            (case.pick(&[0, 0, 1, 2]), case.flip(), case.pick(&[[2, 2], [3, 5], [7, 7]]));
        let y = under_both!(case, nn => {
            use nn::pool::*;
            match kind {
                0 => MaxPool2dConfig::new(kernel).with_strides(stride).with_padding(padding).with_dilation(dilation)
                    .init().forward(x),
                1 => AvgPool2dConfig::new(kernel).with_strides(stride).with_padding(padding)
                    .with_count_include_pad(counts_padding).init().forward(x),
                _ => AdaptiveAvgPool2dConfig::new(size).init().forward(x),
            }
        });
        case.finish(y);
    });
}

#[test]
fn a_nan_wins_a_max_pool() {
    for at in 0..4 {
        let mut values = [1.0, 4.0, f32::INFINITY, 2.0];
        values[at] = f32::NAN;
        let x = Tensor::<1>::from_data(values, &Device::flex()).reshape([1, 1, 2, 2]);
        assert!(read(nn::pool::MaxPool2dConfig::new([2, 2]).init().forward(x))[0].is_nan());
    }
}

#[test]
fn layers_along_one_axis_match_burn() {
    check_on_the_cpu(90, |case| {
        let groups = case.pick(&[1, 1, 3]);
        let [inputs, outputs] = [(); 2].map(|()| groups * case.pick(&[1, 5, 17]));
        let shape = [case.pick(&[1, 3]), inputs, case.pick(&[9, 40, 333])];
        let x = case.weight(shape);
        let (kernel, stride, kind) =
            (case.pick(&[2, 3, 5]), case.pick(&[1, 2]), case.pick(&[0, 0, 1, 2, 3, 4]));
        // Burn's own weight gradient of a grouped `Conv1d` is wrong where a stride leaves the last values unread.
        let stride = if kind == 0 && groups > 1 { 1 } else { stride };
        let padding = [PaddingConfig1d::Same, PaddingConfig1d::Valid, PaddingConfig1d::Explicit(1, 0)];
        let padding = padding[case.pick(&[0, 1, 2])].clone();
        let device = case.device.clone();
        let y = under_both!(case, nn => {
            use nn::{conv::*, pool::*};
            match kind {
                0 => Conv1dConfig::new(inputs, outputs, kernel).with_stride(stride).with_groups(groups)
                    .with_padding(padding).init(&device).map(case).forward(x),
                1 => ConvTranspose1dConfig::new([inputs, outputs], kernel).with_stride(stride).with_groups(groups)
                    .with_padding(1).init(&device).map(case).forward(x),
                2 => MaxPool1dConfig::new(kernel).with_stride(stride).with_padding(padding).init().forward(x),
                3 => AvgPool1dConfig::new(kernel).with_stride(stride).with_padding(padding).init().forward(x),
                _ => AdaptiveAvgPool1dConfig::new(kernel).init().forward(x),
            }
        });
        case.finish(y);
    });
}

pub fn convolve_transposed(case: &mut Case) {
    let groups = case.pick(&[1, 1, 1, 2]);
    let channels = [(); 2].map(|()| groups * case.pick(&[1, 3, 16, 35]));
    let shape = [case.pick(&[1, 2, 5]), channels[0], case.pick(&[3, 4, 12]), case.pick(&[3, 8, 19])];
    let x = case.weight(shape);
    let kernel = case.pick(&[[4, 4], [3, 3], [2, 2], [1, 5]]);
    let stride = case.pick(&[[1, 1], [2, 2], [2, 2], [3, 1]]);
    let (padding, dilation, has_bias) = (case.pick(&[0, 1]), case.pick(&[1, 1, 2]), case.flip());
    let more = if case.flip() { stride.map(|stride| stride - 1) } else { [0; 2] };
    let device = case.device.clone();
    let y = under_both!(case, nn => {
        nn::conv::ConvTranspose2dConfig::new(channels, kernel).with_stride(stride).with_groups(groups)
            .with_padding([padding; 2]).with_padding_out(more).with_dilation([dilation; 2]).with_bias(has_bias)
            .init(&device).map(case).forward(x)
    });
    case.finish(y);
}

#[test]
fn transposed_convolutions_match_burn() {
    if cube_device().is_none() || has_cudnn() {
        check(120, convolve_transposed);
    }
}

#[test]
fn recurrent_layers_match_burn() {
    check_on_the_cpu(90, |case| {
        let [batch, steps, inputs] = [case.pick(&[1, 3, 14]), case.pick(&[1, 2, 6]), case.pick(&[1, 9])];
        let (width, has_bias, has_state) = (case.pick(&[1, 7, 16, 35]), case.flip(), case.flip());
        // One unit's gradient is a single sum. In half precision it can cancel to less than its terms' rounding.
        let width = if case.is_coarse { width.max(7) } else { width };
        let (kind, batch_first, reverse) = (case.pick(&[0, 1, 2, 3]), case.flip(), case.flip());
        let device = case.device.clone();
        let mut small = Scaled(case);
        let x =
            small.of(if batch_first || kind == 2 { [batch, steps, inputs] } else { [steps, batch, inputs] });
        // One direction may start all samples from one state.
        let rows = if kind % 2 == 0 && reverse { 1 } else { batch };
        let mut state = || small.of([1 + kind % 2, rows, width]);
        let (hidden, cell) = (has_state.then(&mut state), (has_state && kind < 2).then(&mut state));
        let state = cell.zip(hidden.clone()).map(|(cell, hidden)| LstmState::new(cell, hidden));
        let results = under_both!(case, nn => {
            let small = &mut Scaled(case);
            match kind {
                0 => {
                    let config = nn::LstmConfig::new(inputs, width, has_bias).with_batch_first(batch_first);
                    let lstm = config.with_reverse(reverse).init(&device).map(small);
                    let (y, last) = lstm.forward(x, state.map(|state| state.squeeze_dim(0)));
                    vec![y, last.cell.unsqueeze(), last.hidden.unsqueeze()]
                }
                1 => {
                    let config = nn::BiLstmConfig::new(inputs, width, has_bias).with_batch_first(batch_first);
                    let (y, last) = config.init(&device).map(small).forward(x, state);
                    vec![y, last.cell, last.hidden]
                }
                2 => {
                    let gru = nn::GruConfig::new(inputs, width, has_bias).init(&device).map(small);
                    vec![gru.forward(x, hidden.map(|hidden| hidden.squeeze_dim(0)))]
                }
                _ => {
                    let config = nn::BiGruConfig::new(inputs, width, has_bias).with_batch_first(batch_first);
                    let (y, last) = config.init(&device).map(small).forward(x, hidden);
                    vec![y, last]
                }
            }
        });
        case.finish(Tensor::<1>::cat(results.into_iter().map(|x| x.flatten(0, 2)).collect(), 0));
    });
}

/// Gives a module the case's weights, small enough that no gate saturates.
pub struct Scaled<'a>(pub &'a mut Case);

impl Scaled<'_> {
    /// Burn's cells run only in f32.
    fn of<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let values = self.0.weight(shape) / 4.0;
        if self.0.is_reference { values.cast(DType::F32) } else { values }
    }
}

impl ModuleMapper for Scaled<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        Param::initialized(param.id, self.of(param.dims()))
    }
}

#[test]
fn activations_and_the_loss_match_burn() {
    check_on_the_cpu(60, |case| {
        let shape = [case.pick(&[4, 9]), case.pick(&[5, 33])];
        // No value is at a corner, where either slope would be right.
        let x = case.weight(shape) * 4.0 + 1.0 / 16.0;
        let targets = case.targets(shape[0], shape[1]).clamp_min(0).slice_fill(0..1, 1);
        let (kind, smoothing) = (case.pick(&[0, 1, 2, 3, 4, 5]), case.pick(&[None, Some(0.125)]));
        let device = case.device.clone();
        let y = under_both!(case, nn => {
            use nn::activation::*;
            match kind {
                0 => Sigmoid.forward(x),
                1 => Tanh::new().forward(x),
                2 => SiLU.forward(x),
                3 => Relu6.forward(x),
                4 => ActivationConfig::from(LeakyReluConfig::new().with_negative_slope(0.25)).init(&device).forward(x),
                _ => {
                    // Burn smooths only in f32.
                    let x = if smoothing.is_some() { x.cast(DType::F32) } else { x };
                    nn::loss::CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![0, 3])).with_smoothing(smoothing)
                        .init(&device).forward(x, targets).unsqueeze()
                }
            }
        });
        case.finish(y);
    });
}

fn mask<const D: usize>(shape: [usize; D], is_hidden: impl Fn(usize, usize) -> bool) -> Tensor<D, Bool> {
    let values = (0..shape.iter().product()).map(|at| is_hidden(at / shape[D - 1], at % shape[D - 1]));
    Tensor::from_data(TensorData::new(values.collect(), shape), &Device::flex())
}

#[test]
fn mask_tensors_give_burns_result_and_the_usual_ones_take_the_kernels() {
    type IsHidden = fn(usize, usize) -> bool;
    let [none, at_the_end, at_the_start, inside, everything]: [IsHidden; 5] =
        [|_, _| false, |row, key| key > 3 + row, |row, key| key < row, |_, key| key == 2, |row, _| row == 1];
    let [causal, strided]: [IsHidden; 2] =
        [|query, key| key > query % 6, |query, key| (query + key) % 2 == 1];
    let cases = [
        (none, none, true),
        (at_the_end, none, true),
        (at_the_start, none, true),
        (at_the_end, causal, true),
        (at_the_start, causal, false),
        (inside, none, false),
        (everything, none, false),
        (none, strided, false),
    ];
    let device = Device::flex();
    let x = Tensor::<3>::random([3, 6, 8], burn::tensor::Distribution::Normal(0.0, 1.0), &device);
    let ours = nn::attention::MultiHeadAttentionConfig::new(8, 2).init(&device);
    for (index, (pad, attn, is_fused)) in cases.into_iter().enumerate() {
        let input = nn::attention::MhaInput::self_attn(x.clone());
        let input = input.mask_pad(mask([3, 6], pad)).mask_attn(mask([1 + index % 2 * 2, 6, 6], attn));
        let expected = burn::nn::attention::MultiHeadAttention::forward(&ours, input.clone().into());
        let (output, calls) = paths(|| ours.forward(input));
        assert_eq!(
            calls.iter().all(|call| call.path != Path::Burn(Reason::Module)),
            is_fused,
            "case {index}"
        );
        assert!(
            crate::harness::distance(&read(output.context), &read(expected.context)) < 1e-5,
            "case {index}"
        );
        assert_eq!(read(output.weights.clone()), read(expected.weights));
    }
}

#[test]
fn configs_and_modules_are_written_as_burns_are() {
    macro_rules! texts {
        ($($path:ident)::+) => {{
            use $($path)::+::{activation::*, norm::*, transformer::*, *};
            let literal = LinearConfig { bias: false, ..LinearConfig::new(3, 4) };
            let gated = ActivationConfig::SwiGlu(SwiGluConfig::new(8, 8));
            let encoder = TransformerEncoderConfig::new(8, 8, 2, 1).with_activation(gated);
            let norm = NormalizationConfig::from(RmsNormConfig::new(1)).with_num_features(5);
            let reread = TransformerEncoderConfig::load_binary(config_to_json(&encoder).as_bytes()).unwrap();
            let device = Device::flex();
            let modules = format!("{} {} {}", literal.init(&device), reread.init(&device), norm.init(&device));
            format!("{literal} {reread} {norm} {modules}")
        }};
    }
    assert_eq!(texts!(burn_ddp_layers::nn), texts!(burn::nn));
}

#[test]
fn modules_in_bf16_take_an_input_in_f32_and_stay_near_burns_in_f32() {
    struct Narrow;
    impl ModuleMapper for Narrow {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|value| value.cast(DType::BF16))
        }
    }
    let device = Device::flex();
    let x = Tensor::<1, burn::tensor::Int>::arange(0..32, &device).float().sin().reshape([2, 4, 4]);
    macro_rules! compare {
        ($config:expr, |$module:ident| $forward:expr) => {{
            let ours = $config.init(&device);
            let expected = read({
                let $module = &*ours;
                $forward
            });
            let $module = ours.map(&mut Narrow);
            assert_eq!($forward.dtype(), DType::BF16, stringify!($config));
            assert!(crate::harness::distance(&read($forward), &expected) < 0.1, stringify!($config));
        }};
    }
    let curve = || nn::PReluConfig::new().into();
    compare!(nn::RnnConfig::new(4, 3, true).with_hidden_activation(curve()), |rnn| rnn
        .forward(x.clone(), None)
        .0);
    compare!(nn::BiRnnConfig::new(4, 3, true), |rnn| rnn.forward(x.clone(), None).0);
    compare!(nn::LstmConfig::new(4, 3, true).with_cell_activation(curve()), |lstm| lstm
        .forward(x.clone(), None)
        .0);
    compare!(nn::GruConfig::new(4, 3, true).with_reset_after(false), |gru| gru.forward(x.clone(), None));
    compare!(nn::InstanceNormConfig::new(4), |norm| norm.forward(x.clone()));
    compare!(nn::PReluConfig::new(), |curve| curve.forward(x.clone()));
    compare!(nn::conv::Conv3dConfig::new([1, 2], [2; 3]), |conv| conv.forward(x.clone().unsqueeze()));
    compare!(nn::conv::ConvTranspose3dConfig::new([1, 2], [2; 3]), |conv| conv
        .forward(x.clone().unsqueeze()));
    compare!(nn::attention::CrossAttentionConfig::new(4, 4, 2, 1, 2), |both| both.forward(
        x.clone(),
        x.clone(),
        None
    ));
}
