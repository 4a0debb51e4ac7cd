//! On the CPU, results have the same bits on any number of threads.

use burn::module::{LoraAdapter, Module, ModuleMapper, Param};
use burn::nn::conv::{Conv2dConfig, ConvTranspose2dConfig};
use burn::nn::pool::{AvgPool2dConfig, MaxPool2dConfig};
use burn::nn::transformer::TransformerEncoderConfig;
use burn::nn::{
    BatchNormConfig, DropoutConfig, EmbeddingConfig, GroupNormConfig, GruConfig, LayerNormConfig, LstmConfig,
    PaddingConfig2d, PositionalEncodingConfig, RmsNormConfig, RotaryEncodingConfig, SwiGluConfig,
};
use burn::tensor::{DType, Device, Distribution, Int, Tensor};
use burn_ddp_layers::internal::{Adapt, with_fixed_dropout};
use burn_ddp_layers::{self as layers, AttentionMask, Kernels};
use rayon::ThreadPoolBuilder;

use crate::harness::{Case, cube_device, subjects};
use crate::imported::Scaled;

/// A name, and a forward and backward pass that is large enough to have several tasks.
type Pass = (&'static str, fn(&mut Case));

/// Gives a module the case's weights, whose gradients are then among the results.
impl ModuleMapper for Case {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let shape = param.dims();
        let (id, _, mapper) = param.consume();
        Param::from_mapped_value(id, self.weight(shape), mapper)
    }
}

fn convolve(case: &mut Case, input: [usize; 4], outputs: usize, [kernel, stride, groups]: [usize; 3]) {
    let config = Conv2dConfig::new([input[1], outputs], [kernel; 2]).with_padding(PaddingConfig2d::Same);
    let conv = config.with_stride([stride; 2]).with_groups(groups).init(&case.device).map(case);
    let x = case.weight(input);
    case.finish(layers::conv2d(&conv, x));
}

fn multiply(case: &mut Case, [rows, inputs, outputs]: [usize; 3]) {
    let linear = case.linear(inputs, outputs);
    let x = case.weight([rows, inputs]);
    case.finish(layers::linear(&linear, x));
}

const PASSES: &[Pass] = &[
    ("a convolution of bands of rows", |case| convolve(case, [7, 3, 33, 30], 16, [3, 1, 1])),
    ("a convolution with more patches than lots", |case| convolve(case, [37, 2, 16, 16], 5, [3, 1, 1])),
    ("a strided convolution", |case| convolve(case, [21, 8, 16, 16], 40, [3, 2, 1])),
    ("a convolution by Winograd's method", |case| convolve(case, [43, 16, 8, 8], 24, [3, 1, 1])),
    ("a convolution with several blocks of outputs", |case| convolve(case, [19, 5, 8, 8], 150, [1, 1, 1])),
    ("a convolution with a large weight", |case| convolve(case, [9, 80, 16, 16], 70, [5, 1, 1])),
    ("a depthwise convolution", |case| convolve(case, [5, 40, 14, 14], 40, [3, 1, 40])),
    ("a grouped convolution", |case| convolve(case, [9, 12, 16, 16], 18, [3, 1, 3])),
    ("a transposed convolution and pooling", |case| {
        let conv =
            ConvTranspose2dConfig::new([9, 20], [4, 4]).with_stride([2, 2]).init(&case.device).map(case);
        let x = layers::conv_transpose2d(&conv, case.weight([7, 9, 12, 12]));
        let x = layers::max_pool2d(&MaxPool2dConfig::new([3, 3]).with_strides([2, 2]).init(), x);
        case.finish(layers::avg_pool2d(&AvgPool2dConfig::new([2, 2]).init(), x));
    }),
    ("an LSTM and a GRU", |case| {
        let lstm = LstmConfig::new(10, 40, true).init(&case.device).map(&mut Scaled(case));
        let gru = GruConfig::new(40, 21, true).init(&case.device).map(&mut Scaled(case));
        let (x, _) = layers::lstm(&lstm, case.weight([29, 5, 10]), None);
        case.finish(layers::gru(&gru, x, None));
    }),
    ("a wide product", |case| multiply(case, [70, 801, 400])),
    ("a tall product", |case| multiply(case, [3001, 130, 37])),
    ("a product with an adapter", |case| {
        let adapter = LoraAdapter { a: case.param([300, 8]), b: case.param([8, 200]), scale: 0.5 };
        let linear = case.linear(300, 200).apply_reparameterization(Adapt(adapter));
        let x = case.weight([2, 150, 300]);
        case.finish(layers::linear(&linear, x));
    }),
    ("batch norm, the shortcut and pooling", |case| {
        let mut norm = BatchNormConfig::new(12).init(&case.device);
        [norm.gamma, norm.beta] = [(); 2].map(|()| case.param([12]));
        let x = case.weight([9, 12, 25, 25]);
        let residual = layers::identity_shortcut(case.weight([9, 4, 50, 50]), 2, 12);
        let y = layers::batch_norm_add_relu(&norm, x, residual);
        case.compare_also("variance", norm.running_var.value_sync());
        case.finish(layers::global_average_pool(y));
    }),
    ("group norm", |case| {
        let norm = GroupNormConfig::new(3, 12).init(&case.device).map(case);
        let x = case.weight([9, 12, 200]);
        case.finish(layers::group_norm(&norm, x));
    }),
    ("the embedding, the encodings, RMS norm, the activations and dropout", |case| {
        let device = case.device.clone();
        let embedding = EmbeddingConfig::new(50, 128).init(&device).map(case);
        let x = layers::embedding(&embedding, case.targets(600, 50).clamp_min(0).reshape([3, 200]));
        let x = layers::positional_encoding(
            &PositionalEncodingConfig::new(128).with_max_sequence_size(200).init(&device),
            x,
        );
        let x = layers::rotary(&RotaryEncodingConfig::new(200, 128).init(&device), x, 0);
        let x =
            layers::gelu_approximate(layers::rms_norm(&RmsNormConfig::new(128).init(&device).map(case), x));
        let x = layers::swiglu(&SwiGluConfig::new(128, 100).init(&device).map(case), x);
        case.finish(layers::dropout(&DropoutConfig::new(0.1).init(), x));
    }),
    ("layer norm", |case| {
        let norm = LayerNormConfig::new(400).init(&case.device).map(case);
        let x = case.weight([216, 400]);
        case.finish(layers::layer_norm(&norm, x));
    }),
    ("a transformer", |case| {
        let encoder = TransformerEncoderConfig::new(64, 128, 4, 1).init(&case.device).map(case);
        let x = case.weight([3, 150, 64]);
        case.finish(layers::causal_transformer(&encoder, x));
    }),
    ("rotary attention with shared keys and documents", |case| {
        let projections = [64, 32, 32].map(|outputs| case.linear(48, outputs));
        let rotary = RotaryEncodingConfig::new(300, 16).init(&case.device);
        let mask = AttentionMask::causal().with_documents(vec![vec![100, 50], vec![20, 120]]);
        let x = case.weight([2, 150, 48]);
        case.finish(layers::rotary_attention(projections.each_ref(), None, &rotary, x, &mask, 0.1));
    }),
    ("cross-entropy", |case| {
        let [logits, x, weight] = [[216, 300], [216, 100], [100, 300]].map(|shape| case.weight(shape));
        let bias = case.weight([300]);
        let targets = case.targets(216, 300);
        let loss = layers::cross_entropy_smoothed(logits, targets.clone(), 0.1);
        case.finish(loss + layers::linear_cross_entropy(x, weight, Some(bias), targets));
    }),
    ("Burn's transposed convolution", |case| {
        let conv =
            ConvTranspose2dConfig::new([32, 16], [3, 3]).with_stride([2, 2]).init(&case.device).map(case);
        let x = case.weight([2, 32, 45, 45]);
        case.finish(conv.forward(x));
    }),
];

fn on_threads<T: Send>(threads: usize, run: impl FnOnce() -> T + Send) -> T {
    ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(run)
}

fn assert_equal_bits(kernels: Kernels, dtype: DType, counts: &[usize]) {
    let mut failures = Vec::new();
    for (name, pass) in PASSES {
        let results = |threads| {
            on_threads(threads, || {
                let mut case = Case::new(0, &Device::flex(), dtype);
                kernels.scope(|| with_fixed_dropout(|| pass(&mut case)));
                case.results().to_vec()
            })
        };
        let alone = results(1);
        assert!(
            alone.len() > 1 && alone.iter().flat_map(|(_, values)| values).all(|value| value.is_finite()),
            "{name}"
        );
        for threads in counts {
            for ((result, values), (_, expected)) in results(*threads).iter().zip(&alone) {
                if values.iter().zip(expected).any(|(value, expected)| value.to_bits() != expected.to_bits())
                {
                    failures.push(format!("{name}: {result} differs on {threads} threads under {kernels:?}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_layer_gives_the_same_bits_on_any_number_of_threads() {
    if cube_device().is_some() {
        return burn_ddp_testkit::say_skipped("only the CPU has these threads");
    }
    for (kernels, ..) in subjects() {
        assert_equal_bits(kernels, DType::F32, &[2, 3, 4, 7, 40]);
        assert_equal_bits(kernels, DType::BF16, &[3]);
    }
}

/// Layers fall back on these, and models mix them with the kernels.
#[test]
fn burns_operations_in_the_layers_give_the_same_bits_on_any_number_of_threads() {
    if cube_device().is_some() {
        return burn_ddp_testkit::say_skipped("only the CPU has these threads");
    }
    assert_equal_bits(Kernels::Burn, DType::F32, &[2, 7]);
}

/// From 2^22 values on, Flex's `sum` adds in an order that depends on its threads.
#[test]
fn the_loss_of_millions_of_rows_has_the_same_bits_on_any_number_of_threads() {
    const ROWS: usize = 5 << 20;
    if cube_device().is_some() || subjects().is_empty() {
        return burn_ddp_testkit::say_skipped("only the CPU's kernels have these threads");
    }
    let device = Device::flex();
    let logits = Tensor::<2>::random([ROWS, 2], Distribution::Default, &device);
    let targets = Tensor::<1, Int>::zeros([ROWS], &device);
    let loss = || layers::cross_entropy(logits.clone(), targets.clone()).into_scalar::<f32>().to_bits();
    let losses = [1, 2, 3, 7].map(|threads| on_threads(threads, loss));
    assert_eq!(losses, [losses[0]; 4]);
}
