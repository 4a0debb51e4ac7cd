//! What the layers promise besides their values: paths, messages, empty tensors and NaN.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::Module;
use burn::nn::conv::Conv2dConfig;
use burn::nn::{BatchNormConfig, LayerNormConfig, LinearConfig, RmsNormConfig, RotaryEncodingConfig};
use burn::tensor::{DType, Device, Distribution, Int, Shape, Tensor};
use burn_ddp_layers::{self as layers, Kernels, Path, Reason, paths};

use crate::harness::{distance, has_cudnn, read, subjects};

fn ones<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::ones(Shape::new(shape), device)
}

fn classes(targets: &[i32], device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(targets, device)
}

#[test]
fn what_no_kernel_covers_takes_burns_path_and_says_why() {
    let device = Device::flex();
    let x = Tensor::<4>::random([2, 4, 5, 5], Distribution::Default, &device);
    let pool = burn::nn::pool::MaxPool2dConfig::new([2, 2]);
    let rounding_up = pool.clone().with_ceil_mode(true);
    for (config, kernels, reason) in
        [(rounding_up, Kernels::Auto, Reason::Module), (pool, Kernels::Burn, Reason::Setting)]
    {
        let pool = config.init();
        let (y, calls) = kernels.scope(|| paths(|| layers::max_pool2d(&pool, x.clone())));
        assert_eq!((calls[0].layer, calls[0].path), ("max_pool2d", Path::Burn(reason)));
        assert_eq!(read(y), read(pool.forward(x.clone())));
    }
    let ((_, inner), outer) = paths(|| paths(|| layers::gelu(x.cast(DType::F64))));
    assert_eq!((inner[0].path, &inner), (Path::Burn(Reason::Dtype), &outer));
    assert_eq!(" AVX2\n".parse(), Ok(Kernels::Avx2));
    assert_eq!("fast".parse::<Kernels>(), Err("\"fast\" is not auto, fused, cubecl, burn or avx2".into()));
}

#[test]
fn cubecl_kernels_wait_for_a_trial_or_the_setting() {
    for (_, device, path) in subjects() {
        let (_, calls) = Kernels::Auto.scope(|| paths(|| layers::gelu(ones([3], &device))));
        assert_eq!(calls[0].path == Path::Burn(Reason::Setting), path == Path::CubeCl);
    }
}

#[test]
fn mismatched_shapes_are_both_named() {
    let device = &Device::flex();
    let conv = Conv2dConfig::new([3, 8], [3, 3]).init(device);
    let norm = BatchNormConfig::new(3).init(device);
    let head = LinearConfig::new(4, 6).init(device);
    let rotary = RotaryEncodingConfig::new(9, 4).init(device);
    let attend = |q, k, v| drop(layers::causal_attention(ones(q, device), ones(k, device), ones(v, device)));
    let mistakes: [(&dyn Fn(), [&str; 2]); 16] = [
        (&|| drop(layers::conv2d(&conv, ones([1, 4, 5, 5], device))), ["[1, 4, 5, 5]", "[8, 3, 3, 3]"]),
        (&|| drop(layers::conv2d(&conv, ones([1, 3, 2, 5], device))), ["[1, 3, 2, 5]", "[8, 3, 3, 3]"]),
        (&|| drop(layers::batch_norm(&norm, ones([2, 5], device))), ["[2, 5]", "[3]"]),
        (
            &|| drop(layers::batch_norm_add(&norm, ones([2, 3], device), ones([1, 3], device))),
            ["[2, 3]", "[1, 3]"],
        ),
        (&|| drop(layers::linear(&head, ones([2, 5], device))), ["[2, 5]", "[4, 6]"]),
        (
            &|| drop(layers::layer_norm(&LayerNormConfig::new(3).init(device), ones([2, 5], device))),
            ["[2, 5]", "[3]"],
        ),
        (
            &|| drop(layers::rms_norm(&RmsNormConfig::new(3).init(device), ones([2, 5], device))),
            ["[2, 5]", "[3]"],
        ),
        (&|| drop(layers::silu_mul(ones([2, 5], device), ones([5, 2], device))), ["[2, 5]", "[5, 2]"]),
        (&|| drop(layers::rotary(&rotary, ones([2, 6], device), 0)), ["[2, 6]", "[9, 4]"]),
        (&|| drop(layers::rotary(&rotary, ones([2, 4], device), 8)), ["[2, 4]", "start at 8"]),
        (&|| attend([1, 3, 2, 4], [1, 2, 2, 4], [1, 2, 2, 4]), ["[1, 3, 2, 4]", "[1, 2, 2, 4]"]),
        (&|| attend([1, 2, 3, 4], [1, 2, 2, 4], [1, 2, 2, 4]), ["[1, 2, 3, 4]", "[1, 2, 2, 4]"]),
        (&|| attend([1, 2, 2, 4], [1, 2, 2, 4], [1, 2, 5, 4]), ["[1, 2, 2, 4]", "[1, 2, 5, 4]"]),
        (&|| drop(layers::cross_entropy(ones([2, 5], device), classes(&[1], device))), ["[2, 5]", "[1]"]),
        (&|| drop(layers::cross_entropy(ones([1, 5], device), classes(&[7], device))), ["is 7", "5 classes"]),
        (
            &|| {
                drop(layers::linear_cross_entropy(
                    ones([1, 5], device),
                    head.weight.val(),
                    None,
                    classes(&[1], device),
                ))
            },
            ["[1, 5]", "[4, 6]"],
        ),
    ];
    for (mistake, parts) in mistakes {
        let message = *catch_unwind(AssertUnwindSafe(mistake)).unwrap_err().downcast::<String>().unwrap();
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn an_empty_batch_gives_an_empty_result_and_gradients_of_zero() {
    fn check<const D: usize, const W: usize>(y: Tensor<D>, shape: [usize; D], weight: Tensor<W>) {
        assert_eq!(y.dims(), shape);
        let gradient = weight.grad(&y.sum().backward()).unwrap();
        assert_eq!(gradient.dims(), weight.dims());
        assert!(read(gradient).iter().all(|value| *value == 0.0));
    }
    for (kernels, device, path) in subjects() {
        let device = &device.autodiff();
        kernels.scope(|| {
            let conv = Conv2dConfig::new([3, 8], [3, 3]).init(device);
            let head = LinearConfig::new(4, 6).init(device);
            if path != Path::CubeCl || has_cudnn() {
                check(layers::conv2d(&conv, ones([0, 3, 5, 5], device)), [0, 8, 3, 3], conv.weight.val());
            }
            check(layers::linear(&head, ones([2, 0, 4], device)), [2, 0, 6], head.weight.val());
            let norm = BatchNormConfig::new(3).init(device);
            check(layers::batch_norm_relu(&norm, ones([0, 3, 2], device)), [0, 3, 2], norm.gamma.val());
            assert_eq!(read(norm.running_var.value_sync()), [1.0; 3]);
            let layer = LayerNormConfig::new(4).init(device);
            let rms = RmsNormConfig::new(4).init(device);
            check(layers::layer_norm(&layer, ones([0, 4], device)), [0, 4], layer.gamma.val());
            check(layers::rms_norm(&rms, ones([0, 4], device)), [0, 4], rms.gamma.val());

            let empty = || ones([1, 2, 0, 4], device).require_grad();
            let x = empty();
            let key = ones([1, 1, 3, 4], device).require_grad();
            check(layers::causal_attention(x, key.clone(), key.clone()), [1, 2, 0, 4], key);
            let rotary = RotaryEncodingConfig::new(9, 4).init(device);
            let pointwise: [&dyn Fn(Tensor<4>) -> Tensor<4>; 3] =
                [&layers::gelu, &|x| layers::silu_mul(x.clone(), x), &|x| layers::rotary(&rotary, x, 0)];
            for (layer, x) in pointwise.map(|layer| (layer, empty())) {
                check(layer(x.clone()), [1, 2, 0, 4], x);
            }

            let none = classes(&[], device);
            let logits = ones([0, 4], device).require_grad();
            let loss =
                layers::linear_cross_entropy(ones([0, 4], device), head.weight.val(), None, none.clone());
            assert_eq!(read(loss.clone()), [0.0]);
            check(loss, [1], head.weight.val());
            check(layers::cross_entropy(logits.clone(), none), [1], logits);
        });
    }
}

#[test]
fn a_linear_layer_without_inputs_gives_its_bias() {
    let device = Device::flex();
    let mut linear = LinearConfig::new(1, 3).init(&device);
    linear.weight = linear.weight.map(|_| ones([0, 3], &device));
    let bias = read(linear.bias.as_ref().unwrap().val());
    assert_eq!(read(layers::linear(&linear, ones([2, 0], &device))), bias.repeat(2));
}

#[test]
fn nan_is_never_lost() {
    for (kernels, device, _) in subjects() {
        let device = &device.autodiff();
        let x = || Tensor::<2>::from_data([[1.0, f32::NAN], [2.0, -3.0]], device);
        let heads = || x().unsqueeze::<4>();
        let sums = kernels.scope(|| {
            [
                layers::batch_norm_relu(&BatchNormConfig::new(2).init(device), x()).sum(),
                layers::layer_norm(&LayerNormConfig::new(2).init(device), x()).sum(),
                layers::gelu(x()).sum(),
                layers::gelu_approximate(x()).sum(),
                layers::silu_mul(x(), ones([2, 2], device)).sum(),
                layers::causal_attention(heads(), ones([1, 1, 2, 2], device), ones([1, 1, 2, 2], device))
                    .sum(),
                layers::cross_entropy(x(), classes(&[0, 0], device)),
            ]
        });
        assert_eq!(sums.map(|sum| read(sum)[0].is_nan()), [true; 7]);
    }
}

#[test]
fn evaluation_uses_the_running_statistics_and_leaves_them() {
    for (kernels, device, _) in subjects() {
        let x = Tensor::<3>::random([4, 3, 5], Distribution::Normal(2.0, 3.0), &device);
        let norm = BatchNormConfig::new(3).init(&device.clone().autodiff());
        kernels.scope(|| layers::batch_norm(&norm, Tensor::from_inner(x.clone())));
        let norm = norm.valid();
        let before = read(norm.running_mean.value_sync());
        let y = kernels.scope(|| layers::batch_norm(&norm, x.clone()));
        assert!(!y.device().is_autodiff() && before != [0.0; 3]);
        assert!(distance(&read(y), &read(norm.forward(x))) < 1e-5);
        assert_eq!(read(norm.running_mean.value_sync()), before);
    }
}
