//! Cross-entropy, alone and joined to a projection.

use burn::tensor::activation::log_softmax;
use burn::tensor::module::linear;
use burn::tensor::{Device, Distribution, Int, Tensor};
use burn_ddp_layers::{self as layers, Kernels};

use crate::harness::{Case, check, distance, read, subjects};

fn composed(logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    let counts = targets.clone().greater_equal_elem(0).float().cast(logits.dtype());
    let picked = log_softmax(logits, 1).gather(1, targets.clamp_min(0).unsqueeze_dim(1)).squeeze_dim::<1>(1);
    -(picked * counts.clone()).sum() / counts.sum().clamp_min(1.0)
}

#[test]
fn cross_entropy_matches_burn() {
    check(60, |case| {
        let rows = case.pick(&[1, 2, 9, 70]);
        let classes = case.pick(&[1, 2, 10, 16, 33, 2500]);
        let logits = case.activation([rows, classes]);
        let targets = case.targets(rows, classes);
        let loss = if case.is_reference { composed } else { layers::cross_entropy };
        case.finish(loss(logits * 4.0, targets));
    });
}

#[test]
fn label_smoothing_matches_a_loss_against_the_mixed_distribution() {
    check(48, |case| {
        let rows = case.pick(&[1, 9, 70]);
        let classes = case.pick(&[1, 2, 16, 33, 2500]);
        let smoothing = case.pick(&[0.1, 0.5, 1.0]);
        let is_joined = case.flip();
        let x = case.activation([rows, if is_joined { 7 } else { classes }]);
        let weight = is_joined.then(|| case.matrix(7, classes).val());
        let targets = case.targets(rows, classes);
        case.finish(match weight {
            weight if case.is_reference => {
                smoothed(weight.into_iter().fold(x, Tensor::matmul), targets, smoothing)
            }
            Some(weight) => layers::linear_cross_entropy_smoothed(x, weight, None, targets, smoothing),
            None => layers::cross_entropy_smoothed(x, targets, smoothing),
        });
    });
}

fn smoothed(logits: Tensor<2>, targets: Tensor<1, Int>, smoothing: f64) -> Tensor<1> {
    let counts = targets.clone().greater_equal_elem(0).float().cast(logits.dtype());
    let means = log_softmax(logits.clone(), 1).mean_dim(1).squeeze_dim::<1>(1);
    let uniform = -(means * counts.clone()).sum() / counts.sum().clamp_min(1.0);
    composed(logits, targets) * (1.0 - smoothing) + uniform * smoothing
}

fn project(case: &mut Case, [rows, width, classes]: [usize; 3]) {
    let x = case.activation([rows, width]);
    let head = case.linear(width, classes);
    let targets = case.targets(rows, classes);
    let weight = head.weight.val();
    let bias = head.bias.map(|bias| bias.val());
    case.finish(if case.is_reference {
        composed(linear(x, weight, bias), targets)
    } else {
        layers::linear_cross_entropy(x, weight, bias, targets)
    });
}

#[test]
fn cross_entropy_joined_to_a_projection_matches_burn() {
    check(48, |case| {
        let sizes = [case.pick(&[1, 9, 70]), case.pick(&[1, 7, 40]), case.pick(&[1, 2, 10, 97])];
        project(case, sizes);
    });
}

#[test]
fn a_large_vocabulary_in_several_chunks_matches_burn() {
    check(3, |case| project(case, [270, 5, 17_001]));
}

#[test]
fn a_tiny_loss_keeps_its_digits() {
    for (kernels, device, _) in subjects() {
        let logits = Tensor::<2>::from_data([[0.0, 25.0]], &device);
        let targets = Tensor::from_data([1], &device);
        let loss = read(kernels.scope(|| layers::cross_entropy(logits, targets)))[0];
        assert!((loss / (-25f64).exp() - 1.0).abs() < 1e-5, "{loss}");
    }
}

#[test]
fn cross_entropy_on_burns_path_ignores_negative_targets() {
    let device = Device::flex();
    let logits = Tensor::<2>::random([4, 5], Distribution::Default, &device);
    for targets in [[0, -1, 4, -100], [-1; 4]].map(|targets| Tensor::<1, Int>::from_data(targets, &device)) {
        let loss = Kernels::Burn.scope(|| layers::cross_entropy(logits.clone(), targets.clone()));
        assert!(distance(&read(loss), &read(composed(logits.clone(), targets.clone()))) < 1e-6);
        let loss =
            Kernels::Burn.scope(|| layers::cross_entropy_smoothed(logits.clone(), targets.clone(), 0.2));
        assert!(distance(&read(loss), &read(smoothed(logits.clone(), targets, 0.2))) < 1e-6);
    }
}

#[test]
fn each_rows_cross_entropy_joined_to_a_projection_matches_burn() {
    check(24, |case| {
        let [rows, width, classes] =
            [case.pick(&[1, 9, 70]), case.pick(&[1, 7, 40]), case.pick(&[1, 10, 97])];
        let x = case.activation([rows, width]);
        let is_tied = case.flip();
        let weight = if is_tied {
            case.matrix(classes, width).val().transpose()
        } else {
            case.matrix(width, classes).val()
        };
        let targets = case.targets(rows, classes);
        case.finish(if case.is_reference {
            let picked =
                log_softmax(x.matmul(weight), 1).gather(1, targets.clone().clamp_min(0).unsqueeze_dim(1));
            -picked.squeeze_dim::<1>(1).mask_fill(targets.lower_elem(0), 0.0)
        } else {
            layers::linear_cross_entropies(x, weight, targets)
        });
    });
}
