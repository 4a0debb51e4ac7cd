//! Running statistics across ranks, and synchronised batch norm.

use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::layers::Kernels;
use burn_ddp::{MicroBatch, NonFinite, SyncBatchNorm};
use burn_ddp_testkit::ranks;

use crate::common::*;

fn model(device: &Device) -> (Linear, BatchNorm) {
    settled((LinearConfig::new(2, 2).init(device), BatchNormConfig::new(3).init(device)))
}

fn loss((linear, norm): &(Linear, BatchNorm), x: Tensor<3>) -> Tensor<1> {
    norm.forward(linear.forward(x)).tanh().mean()
}

#[test]
fn evaluation_sees_rank_0s_statistics_and_the_next_pass_starts_from_them() {
    ranks(2, || {
        let (group, device) = join();
        let mean = |model: &(Linear, BatchNorm)| {
            model.1.running_mean.value_sync().into_data().iter().collect::<Vec<f32>>()
        };
        for sharding in STAGES {
            let mut replica = config(sharding).init(&group, model(&device), sgd()).unwrap();
            replica.step(LR, loss(replica.model(), wave([4, 3, 2], group.rank(), &device))).unwrap();
            let own = group.exchange(&mean(replica.model())).unwrap();
            assert_ne!(own[0], own[1]);
            assert_eq!(replica.evaluate(mean).unwrap(), own[0]);
            replica.step(LR, loss(replica.model(), wave([4, 3, 2], 9, &device))).unwrap();
            let next = group.exchange(&mean(replica.model())).unwrap();
            assert!(next[0] == next[1] && next[0] != own[0]);
        }
    });
}

#[test]
fn neither_a_skipped_step_nor_an_empty_micro_batch_touches_the_statistics() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in STAGES {
            let run = |disturbed: bool| {
                let config = config(sharding).with_non_finite(NonFinite::Skip);
                let mut replica = config.init(&group, model(&device), adamw()).unwrap();
                let x = |seed: usize| wave([4, 3, 2], seed + group.rank(), &device);
                replica.step(LR, loss(replica.model(), x(0))).unwrap();
                if disturbed {
                    replica.accumulate(loss(replica.model(), x(5))).unwrap();
                    let poison = if group.rank() == 0 { f32::NAN } else { 1.0 };
                    assert!(replica.step(LR, loss(replica.model(), x(7) * poison)).unwrap().skipped);
                    replica
                        .accumulate(MicroBatch::from((loss(replica.model(), x(8) * f32::NAN), 0)))
                        .unwrap();
                }
                replica.step(LR, loss(replica.model(), x(2))).unwrap();
                agreed(&mut replica)
            };
            assert_eq!(run(true), run(false));
        }
    });
}

#[test]
fn synchronised_batch_norm_equals_batch_norm_on_the_joined_batch() {
    ranks(3, || {
        let (group, device) = join();
        let share =
            |step: usize, rank: usize| wave([[1, 4, 2][rank], 3, 2], 5 * step + rank, &device) + rank as f32;
        let (mut plain, mut optimizer) = (model(&device), sgd());
        for step in 0..3 {
            let joined = Tensor::cat((0..3).map(|rank| share(step, rank)).collect(), 0);
            let gradients = GradientsParams::from_grads(loss(&plain, joined).backward(), &plain);
            plain = optimizer.step(0.5, plain, gradients);
        }
        for (sharding, kernels) in
            STAGES.into_iter().flat_map(|stage| [(stage, Kernels::Fused), (stage, Kernels::Burn)])
        {
            let (linear, norm) = model(&device);
            let model = (linear, SyncBatchNorm::new(norm, &group));
            let mut replica = config(sharding).with_bucket_bytes(8).init(&group, model, sgd()).unwrap();
            for step in 0..3 {
                let ((linear, norm), x) = (replica.model(), share(step, group.rank()));
                let samples = x.dims()[0];
                let y = kernels.scope(|| norm.forward(linear.forward(x)));
                replica.step(0.5, (y.tanh().mean(), samples)).unwrap();
            }
            assert_close(&agreed(&mut replica), &values(&plain), 1e-5);
        }
    });
}
