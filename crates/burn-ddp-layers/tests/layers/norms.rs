//! Batch norm, layer norm, RMS norm and group norm.

use burn::module::{Param, RunningState};
use burn::nn::{BatchNormConfig, GroupNormConfig, LayerNormConfig, RmsNorm};
use burn::tensor::Tensor;
use burn::tensor::activation::relu;
use burn_ddp_layers as layers;

use crate::harness::{Case, check};

fn normalize<const D: usize>(case: &mut Case, shape: [usize; D]) {
    let x = case.activation(shape);
    let channels = shape[1];
    let mut norm = BatchNormConfig::new(channels).with_momentum(0.25).init(&case.device);
    norm.gamma = case.param([channels]);
    norm.beta = case.param([channels]);
    norm.running_mean = RunningState::new(case.constant(channels, true));
    norm.running_var = RunningState::new(case.constant(channels, false).abs() + 0.5);
    norm.training = Param::from_bool(case.pick(&[true, true, false]));
    let residual = case.flip().then(|| case.weight(shape));
    let rectifies = case.flip();
    let y = match (residual, rectifies) {
        (residual, _) if case.is_reference => {
            let y = residual.into_iter().fold(norm.forward(x), Tensor::add);
            if rectifies { relu(y) } else { y }
        }
        (None, false) => layers::batch_norm(&norm, x),
        (None, true) => layers::batch_norm_relu(&norm, x),
        (Some(residual), false) => layers::batch_norm_add(&norm, x, residual),
        (Some(residual), true) => layers::batch_norm_add_relu(&norm, x, residual),
    };
    case.compare_also("running mean", norm.running_mean.value_sync());
    case.compare_also("running variance", norm.running_var.value_sync());
    case.finish(y);
}

#[test]
fn batch_norm_of_images_matches_burn() {
    check(120, |case| {
        let batch = case.pick(&[1, 2, 5, 9]);
        let channels = case.pick(&[1, 3, 16, 21]);
        let [height, width] = case.pick(&[[1, 1], [1, 3], [4, 4], [5, 7], [16, 16], [33, 37]]);
        normalize(case, [batch, channels, height, width]);
    });
}

#[test]
fn batch_norm_of_vectors_matches_burn() {
    check(30, |case| {
        let shape = [case.pick(&[1, 2, 4, 37, 3000]), case.pick(&[1, 5, 40])];
        normalize(case, shape);
    });
}

fn rows(case: &mut Case) -> Tensor<3> {
    let shape = [case.pick(&[1, 3]), case.pick(&[1, 5, 47]), case.pick(&[1, 2, 7, 16, 33, 96, 1500])];
    case.activation(shape)
}

#[test]
fn layer_norm_matches_burn() {
    check(90, |case| {
        let x = rows(case);
        let width = x.dims()[2];
        let mut norm =
            LayerNormConfig::new(width).with_epsilon(case.pick(&[1e-5, 1e-12, 0.3])).init(&case.device);
        norm.gamma = case.param([width]);
        norm.beta = case.flip().then(|| case.param([width]));
        case.finish(if case.is_reference { norm.forward(x) } else { layers::layer_norm(&norm, x) });
    });
}

#[test]
fn rms_norm_matches_burn() {
    check(90, |case| {
        let x = rows(case);
        let norm = RmsNorm { gamma: case.param([x.dims()[2]]), epsilon: case.pick(&[1e-5, 0.3]) };
        case.finish(match (case.is_reference, x.dtype().size()) {
            // Burn's layer rounds f64 to f32.
            (true, 8) => {
                x.clone() / (x.square().mean_dim(2) + norm.epsilon).sqrt() * norm.gamma.val().unsqueeze()
            }
            (true, _) => norm.forward(x),
            (false, _) => layers::rms_norm(&norm, x),
        });
    });
}

#[test]
fn group_norm_matches_burn() {
    check(90, |case| {
        let groups = case.pick(&[1, 2, 8]);
        let channels = groups * case.pick(&[1, 2, 5]);
        let [height, width] = case.pick(&[[1, 1], [1, 3], [4, 4], [5, 7], [33, 37]]);
        let x = case.activation([3, channels, height, width]);
        let config = GroupNormConfig::new(groups, channels).with_epsilon(case.pick(&[1e-5, 0.3]));
        let mut norm = config.with_affine(case.pick(&[true, true, false])).init(&case.device);
        norm.gamma = norm.gamma.map(|_| case.param([channels]));
        norm.beta = norm.beta.map(|_| case.param([channels]));
        case.finish(if case.is_reference { norm.forward(x) } else { layers::group_norm(&norm, x) });
    });
}
