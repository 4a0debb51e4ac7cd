//! Running statistics across ranks, and synchronised batch norm.

use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::layers::Kernels;
use burn_ddp::{MicroBatch, NonFinite, SyncBatchNorm};
use burn_ddp_testkit::{assert_mentions, ranks};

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
    // Each step's rows, by rank.
    let rows = [[1, 4, 2], [0, 3, 2], [2, 0, 0], [3, 1, 0]];
    ranks(3, || {
        let (group, device) = join();
        let share =
            |step: usize, rank: usize| wave([rows[step][rank], 3, 2], 5 * step + rank, &device) + rank as f32;
        let mut plain = (model(&device), model(&device).1);
        let mut optimizer = sgd();
        for (step, rows) in rows.iter().enumerate() {
            let joined =
                Tensor::cat((0..3).filter(|rank| rows[*rank] > 0).map(|rank| share(step, rank)).collect(), 0);
            let ((linear, first), second) = &plain;
            let loss = second.forward(first.forward(linear.forward(joined)).tanh()).tanh().mean();
            let gradients = GradientsParams::from_grads(loss.backward(), &plain);
            plain = optimizer.step(0.5, plain, gradients);
        }
        // Ranks on unlike devices may take different paths.
        let by_rank = [Kernels::Fused, Kernels::Burn][group.rank() % 2];
        let paths = [Kernels::Fused, Kernels::Burn, by_rank];
        for (sharding, kernels) in STAGES.into_iter().flat_map(|stage| paths.map(|kernels| (stage, kernels)))
        {
            println!("{sharding:?} {kernels:?}");
            let sync = || SyncBatchNorm::new(model(&device).1, &group);
            let model = ((model(&device).0, sync()), sync());
            let mut replica = config(sharding).with_bucket_bytes(8).init(&group, model, sgd()).unwrap();
            for (step, rows) in rows.iter().enumerate() {
                let ((linear, first), second) = replica.model();
                let x = share(step, group.rank());
                // Flex crashes on a batched product of no rows.
                let x = linear.forward(x.flatten::<2>(0, 1)).reshape([rows[group.rank()], 3, 2]);
                let y = kernels.scope(|| second.forward(first.forward(x).tanh()));
                let micro_batch = match (step, rows[group.rank()]) {
                    (2, 0) => MicroBatch::empty(),
                    (_, rows) => (y.tanh().mean(), rows).into(),
                };
                replica.step(0.5, micro_batch).unwrap();
            }
            assert_close(&agreed(&mut replica), &values(&plain), 1e-5);
        }
    });
}

#[test]
fn a_sub_groups_batch_norm_joins_only_its_own_ranks() {
    // In the second step the first pair has no rows.
    let rows = [[1, 4, 2, 3], [0, 0, 2, 1], [2, 0, 3, 1]];
    ranks(4, || {
        let (group, device) = join();
        let share =
            |step: usize, rank: usize| wave([rows[step][rank], 3, 2], 5 * step + rank, &device) + rank as f32;
        let mut plain = model(&device).1;
        let mut optimizer = sgd();
        let first_pairs = model(&device).1;
        for (step, rows) in rows.iter().enumerate() {
            let joined = |pair: usize| {
                let filled = Vec::from_iter(
                    (2 * pair..2 * pair + 2).filter(|rank| rows[*rank] > 0).map(|rank| share(step, rank)),
                );
                (!filled.is_empty()).then(|| Tensor::cat(filled, 0))
            };
            joined(0).into_iter().for_each(|x| _ = first_pairs.forward(x));
            let outputs = (0..2).filter_map(joined).map(|x| plain.forward(x)).collect();
            let gradients =
                GradientsParams::from_grads(Tensor::cat(outputs, 0).tanh().mean().backward(), &plain);
            plain = optimizer.step(0.5, plain, gradients);
        }
        // The weights, and then the statistics of rank 0's pair.
        let expected = [&values(&plain)[..6], &values(&first_pairs)[6..]].concat();
        let pair = group.split(group.rank() / 2).unwrap();
        for (sharding, kernels) in
            STAGES.into_iter().flat_map(|stage| [(stage, Kernels::Fused), (stage, Kernels::Burn)])
        {
            println!("{sharding:?} {kernels:?}");
            let mut replica =
                config(sharding).init(&group, SyncBatchNorm::new(model(&device).1, &pair), sgd()).unwrap();
            for (step, rows) in rows.iter().enumerate() {
                let y = kernels.scope(|| replica.model().forward(share(step, group.rank())));
                replica.step(0.5, (y.tanh().mean(), rows[group.rank()])).unwrap();
            }
            assert_close(&agreed(&mut replica), &expected, 1e-5);
        }
    });
}

#[test]
fn ranks_that_run_different_synchronised_layers_get_an_error() {
    for kernels in [Kernels::Fused, Kernels::Burn] {
        ranks(2, || {
            let (group, device) = join();
            let layers = Vec::from([(); 2].map(|()| SyncBatchNorm::new(model(&device).1, &group)));
            let mut replica = config(STAGES[0]).init(&group, layers, sgd()).unwrap();
            let y = kernels.scope(|| replica.model()[group.rank()].forward(wave([4, 3, 2], 1, &device)));
            let words = ["different collective calls", "SyncBatchNorm `0`", "SyncBatchNorm `1`"];
            assert_mentions(replica.step(LR, y.mean()).unwrap_err(), &words);
        });
    }
}
