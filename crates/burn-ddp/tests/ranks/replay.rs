//! A replayed loss against ordinary passes. Only a GPU has graphs: CubeCL's CPU runtime runs all around them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_ddp::layers::{self, Kernels};
use burn_ddp::{Group, Replay, Replica, Sharding};
use burn_ddp_kernels::is_like_cuda;
use burn_ddp_testkit::{assert_mentions, ranks};

use crate::common::*;

#[derive(Module, Debug)]
struct Classifier {
    conv: Conv2d,
    norm: BatchNorm,
    unused: Linear,
    head: Linear,
}

type Samples = (Tensor<4>, Tensor<1, Int>);

fn start(group: &Group, sharding: Sharding) -> Replica<Classifier> {
    let device = group.device().autodiff();
    let model = settled(Classifier {
        conv: Conv2dConfig::new([4, 4], [3, 3]).init(&device),
        norm: BatchNormConfig::new(4).init(&device),
        unused: LinearConfig::new(2, 2).init(&device),
        head: LinearConfig::new(4, 3).init(&device),
    });
    config(sharding).init(group, model, fused()).unwrap()
}

fn samples(group: &Group, seed: usize, count: usize) -> Samples {
    let device = group.device().autodiff();
    let seed = 10 * seed + group.rank();
    let labels = Vec::from_iter((0..count).map(|sample| ((seed + sample) % 3) as i32));
    (wave([count, 4, 4, 4], seed, &device), Tensor::from_data(&labels[..], &device))
}

fn loss(model: &Classifier, (images, labels): Samples) -> Tensor<1> {
    let x = layers::batch_norm_relu(&model.norm, layers::conv2d(&model.conv, images));
    layers::cross_entropy(layers::linear(&model.head, layers::global_average_pool(x)), labels)
}

/// Each step has two micro-batches, of which the second is scaled. One step's has another shape.
fn weights_and_losses(
    group: &Group,
    sharding: Sharding,
    mut loss: impl FnMut(&Replica<Classifier>, Samples) -> Tensor<1>,
) -> Vec<f32> {
    let mut replica = start(group, sharding);
    let mut losses = Vec::new();
    for step in 0..5 {
        let first = loss(&replica, samples(group, 2 * step, 4));
        replica.accumulate((first.clone(), 4)).unwrap();
        let count = if step == 3 { 2 } else { 4 };
        let second = loss(&replica, samples(group, 2 * step + 1, count)) * 0.5;
        replica.step_deferred(LR, (second, count)).unwrap();
        losses.push(first.without_autodiff());
    }
    replica.confirm().unwrap();
    // They are read late, so a later replay must not have overwritten them.
    [agreed(&mut replica), losses.into_iter().map(Tensor::into_scalar).collect()].concat()
}

#[test]
fn replays_give_the_weights_buffers_and_losses_of_ordinary_passes() {
    ranks(2, || {
        let (group, device) = join();
        Kernels::Fused.scope(|| {
            let expected =
                weights_and_losses(&group, Sharding::None, |replica, samples| loss(replica.model(), samples));
            for sharding in STAGES {
                let mut replay = Replay::new(loss);
                let replayed = |replica: &_, samples| replay.loss(replica, samples).unwrap();
                assert_close(&weights_and_losses(&group, sharding, replayed), &expected, 1e-5);
                let has_graphs = is_like_cuda(&device) && sharding != Sharding::Parameters;
                assert_eq!(replay.replays(), if has_graphs { 7 } else { 0 }, "{sharding:?}");
            }
        });
    });
}

#[test]
#[ignore = "needs a test device"]
fn a_loss_with_dropout_is_not_replayed() {
    let Some(output) = outputs(1, || {
        let (group, device) = join();
        let replica = start(&group, Sharding::None);
        let mut replay = Replay::new(|_: &Classifier, x| DropoutConfig::new(0.5).init().forward(x));
        let mut mask = || replay.loss(&replica, Tensor::<1>::ones([64], &device)).unwrap().into_data();
        let masks = [(); 5].map(|()| mask());
        assert!(masks.windows(2).all(|pair| pair[0] != pair[1]));
        assert_eq!(replay.replays(), 0);
    }) else {
        return;
    };
    assert_mentions(output, &["not replayed", "random numbers"]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_a_loss_that_reads_a_changing_value_is_an_error() {
    static FACTOR: AtomicU32 = AtomicU32::new(1);
    ranks(1, || {
        let (group, _) = join();
        let replica = start(&group, Sharding::None);
        let mut replay = Replay::new(|model, samples| loss(model, samples) * FACTOR.load(Relaxed));
        let mut pass = || Kernels::Fused.scope(|| replay.loss(&replica, samples(&group, 0, 4)));
        (0..3).for_each(|_| drop(pass().unwrap()));
        FACTOR.store(2, Relaxed);
        assert_mentions(pass().unwrap_err(), &["a replay differs", "only on the model and the inputs"]);
    });
}
