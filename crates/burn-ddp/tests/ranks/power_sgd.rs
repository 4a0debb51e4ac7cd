//! Gradients that travel as thin factors.

use std::ops::Range;

use burn::module::Param;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, ranks_on, scratch};

use crate::common::*;

/// The model of `tests/power-sgd/record.py`.
#[derive(Module, Debug)]
struct Model {
    first: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
    second: Param<Tensor<3>>,
}

impl Model {
    fn loss(&self, seed: usize) -> Tensor<1> {
        let device = self.bias.device();
        let hidden =
            (wave([8, 20], seed, &device).matmul(self.first.val()) + self.bias.val().unsqueeze()).tanh();
        (hidden.matmul(self.second.val().reshape([24, 18])) - wave([8, 18], seed + 50, &device))
            .square()
            .mean()
    }
}

fn replica(group: &Group, config: DdpConfig) -> Result<Replica<Model>, DdpError> {
    fn weight<const D: usize>(shape: [usize; D], seed: usize, device: &Device) -> Param<Tensor<D>> {
        Param::from_tensor((wave(shape, seed, device) * 0.3).detach())
    }
    let device = config.device(group);
    let model = Model {
        first: weight([20, 24], 1, &device),
        bias: weight([24], 2, &device),
        second: weight([24, 2, 9], 3, &device),
    };
    config.with_bucket_bytes(1000).init(group, model, FusedSgdConfig::new().with_momentum(0.9).init()?)
}

/// The ranks share out each step's `micro_batches`.
fn train(replica: &mut Replica<Model>, steps: Range<usize>, micro_batches: usize) -> Vec<f32> {
    let group = replica.group().clone();
    for step in steps {
        let own: Vec<_> = (group.rank()..micro_batches).step_by(group.world_size()).collect();
        let (last, first) = own.split_last().unwrap();
        first.iter().for_each(|number| replica.accumulate(replica.model().loss(10 * step + number)).unwrap());
        replica.step_deferred(0.5, replica.model().loss(10 * step + last)).unwrap();
    }
    agreed(replica)
}

fn pytorchs(rank: usize) -> Vec<f32> {
    let all: serde_json::Value = serde_json::from_str(include_str!("../power-sgd/weights.json")).unwrap();
    serde_json::from_value(all[rank.to_string()].clone()).unwrap()
}

#[test]
fn it_equals_pytorchs_hook_on_any_number_of_copies_and_sends_less() {
    for world_size in [3, 2] {
        ranks(world_size, || {
            let (group, _) = join();
            let plain = train(&mut replica(&group, DdpConfig::new()).unwrap(), 0..6, 3);
            for rank in [1, 4] {
                let mut replica = replica(&group, DdpConfig::new().with_power_sgd(rank)).unwrap();
                let ours = train(&mut replica, 0..6, 3);
                assert_close(&ours, &pytorchs(rank), 1e-4);
                assert!(ours.iter().zip(&plain).any(|(ours, plain)| (ours - plain).abs() > 1e-2));
                assert_eq!(replica.confirm().unwrap().unwrap().mode, StepMode::Waiting(WaitReason::PowerSgd));

                let before = group.counters().bytes;
                replica.step(0.5, replica.model().loss(0)).unwrap();
                let sent = (group.counters().bytes - before) as usize;
                assert!(sent <= 2 * 4 * (24 + rank * (20 + 24 + 24 + 18)), "{sent}");
            }
        });
    }
}

#[test]
fn between_hybrid_copies_nothing_is_lost_and_all_stages_agree() {
    ranks(6, || {
        let (group, _) = join();
        // Three shards cut the first matrix within its rows.
        let run = |sharding, rank: Option<usize>| {
            let config = DdpConfig::new().with_sharding(sharding).with_shard_size(3).with_power_sgd(rank);
            let mut replica = replica(&group, config).unwrap();
            (train(&mut replica, 0..4, 6), replica.bytes_across_copies())
        };
        let (plain, plain_bytes) = run(Sharding::Optimizer, None);
        let (compressed, bytes) = run(Sharding::Optimizer, Some(1));
        assert!(2 * bytes < plain_bytes && compressed != plain, "{bytes} of {plain_bytes}");
        assert_close(&run(Sharding::Parameters, Some(1)).0, &compressed, 1e-4);
        assert_close(&run(Sharding::Gradients, Some(50)).0, &plain, 1e-5);
    });
}

/// With a gradient that never changes, what the steps have applied lags behind by no more than the error memory.
#[test]
fn what_is_left_out_of_one_step_comes_in_later_ones() {
    ranks(4, || {
        let (group, device) = join();
        let gradient = wave([33, 20], 1, &device);
        let config = DdpConfig::new().with_sharding(Sharding::Gradients).with_shard_size(2).with_power_sgd(2);
        let weight = Param::from_tensor(Tensor::<2>::zeros([33, 20], &device));
        let mut replica = config.init(&group, weight, FusedSgdConfig::new().init().unwrap()).unwrap();
        // A gradient of zero must not leave the factors at zero.
        replica.step(1.0, (replica.model().val() * 0.0).sum()).unwrap();
        for _ in 0..200 {
            replica.step(1.0 / 200.0, -(replica.model().val() * gradient.clone()).sum()).unwrap();
        }
        assert_close(&agreed(&mut replica), &Vec::from_iter(gradient.into_data().iter::<f32>()), 0.1);
    });
}

#[test]
fn a_skipped_step_leaves_the_memory_as_it_was() {
    ranks(3, || {
        let (group, _) = join();
        let mut replica =
            replica(&group, DdpConfig::new().with_power_sgd(4).with_non_finite(NonFinite::Skip)).unwrap();
        train(&mut replica, 0..3, 3);
        let spoiled = replica.model().loss(0) * if group.rank() == 1 { f32::NAN } else { 1.0 };
        assert!(replica.step(0.5, spoiled).unwrap().skipped);
        assert_close(&train(&mut replica, 3..6, 3), &pytorchs(4), 1e-4);
    });
}

#[test]
fn the_memory_resumes_exactly_and_on_any_number_of_ranks() {
    let open = |group: &Group, folder: &str, config: DdpConfig| {
        let mut replica = replica(group, config).unwrap();
        let checkpoints =
            CheckpointConfig::new(scratch().join(folder)).with_resume(true).init(&mut replica, &[]);
        (replica, checkpoints.unwrap())
    };
    let flat = DdpConfig::new().with_power_sgd(4);
    let hybrid = DdpConfig::new().with_power_sgd(1).with_sharding(Sharding::Parameters).with_shard_size(2);
    for (world_size, folder, config, micro_batches) in [(3, "flat", &flat, 3), (4, "hybrid", &hybrid, 4)] {
        ranks(world_size, || {
            let (group, _) = join();
            let (mut first, mut checkpoints) = open(&group, folder, config.clone());
            train(&mut first, 0..3, micro_batches);
            checkpoints.save(&mut first).and_then(|()| checkpoints.wait()).unwrap();
            let mut resumed = open(&group, folder, config.clone()).0;
            assert_eq!(train(&mut resumed, 3..6, micro_batches), train(&mut first, 3..6, micro_batches));
        });
    }
    let output = outputs(2, || {
        let (group, _) = join();
        assert_close(&train(&mut open(&group, "flat", flat.clone()).0, 3..6, 3), &pytorchs(4), 1e-4);
        assert!(
            train(&mut open(&group, "hybrid", flat.clone()).0, 3..6, 4).iter().all(|value| value.is_finite())
        );
        open(&group, "flat", DdpConfig::new());
    });
    output.iter().for_each(|output| assert_eq!(output.matches("error memory").count(), 1, "{output}"));
}

#[test]
fn settings_under_which_power_sgd_would_mislead_are_refused() {
    ranks(2, || {
        let (group, _) = join();
        let config = DdpConfig::new().with_power_sgd(4);
        for (config, words) in [
            (config.clone().with_noise_scale(true), ["`noise_scale`", "`power_sgd`"]),
            (config.with_power_sgd(0), ["`power_sgd`", "at least 1"]),
        ] {
            assert_mentions(replica(&group, config).unwrap_err(), &words);
        }
    });
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn a_run_that_waits_for_the_network_between_machines_is_told_of_it() {
    ranks_on(&[0, 1], || {
        let (group, device) = join();
        for (folder, rank) in [("plain", None), ("compressed", Some(1))] {
            let weight = Param::from_tensor(Tensor::<2>::zeros([30, 30], &device));
            let optimizer = FusedSgdConfig::new().init().unwrap();
            let mut replica = DdpConfig::new().with_power_sgd(rank).init(&group, weight, optimizer).unwrap();
            let mut run = RunConfig::new(scratch().join(folder)).init(&mut replica, &[]).unwrap();
            group.simulate_link(Some(5e3));
            for _ in 0..3 {
                let loss = replica.model().val().sum();
                run.step(&mut replica, LR, loss).unwrap();
            }
            group.simulate_link(None);
            run.finish(&mut replica).unwrap();
            let report = std::fs::read_to_string(scratch().join(folder).join("report.html")).unwrap();
            assert_eq!(
                report.contains("with_power_sgd") && report.contains("changes the optimisation"),
                rank.is_none()
            );
        }
    });
}
