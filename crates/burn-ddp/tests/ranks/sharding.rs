//! Sharding changes where things are kept, and nothing else.

use burn::grad_clipping::GradientClipping;
use burn::module::{Param, ParamGroup};
use burn::optim::{AdafactorConfig, LambConfig, ModuleOptimizer, MuonConfig, RmsPropConfig, SgdConfig};
use burn::prelude::*;
use burn_ddp::{DdpConfig, FusedAdamWConfig, Sharding, Slicing, activation_bytes};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;

#[test]
fn every_optimizer_equals_the_reference_at_every_stage() {
    ranks(3, || {
        let (group, device) = join();
        let optimizers: [(&str, Make<ModuleOptimizer>); 7] = [
            ("SGD", sgd),
            ("AdamW", adamw),
            ("RMSProp", || RmsPropConfig::new().with_epsilon(1e-2).init()),
            ("LAMB", || LambConfig::new().init()),
            ("Adafactor", || AdafactorConfig::new().init()),
            ("Muon", || {
                adamw().with_group(ParamGroup::from_predicate("weight"), MuonConfig::new().build(), None)
            }),
            ("per-tensor clipping", || sgd().with_grad_clipping(GradientClipping::Norm(0.05))),
        ];
        let schedule = plain_schedule(0..3, 3);
        for (name, optimizer) in optimizers {
            let expected = reference(Net::new(&device), optimizer(), &schedule);
            for sharding in STAGES {
                println!("{name} under {sharding:?}");
                let mut replica = config(sharding).init(&group, Net::new(&device), optimizer()).unwrap();
                train(&mut replica, &schedule);
                assert_close(&agreed(&mut replica), &expected, 3e-5);
            }
        }
    });
}

#[test]
fn the_fused_optimizer_follows_parameter_groups() {
    ranks(2, || {
        let (group, device) = join();
        let schedule = plain_schedule(0..3, 2);
        let biases = || ParamGroup::from_predicate("bias");
        let undecayed = burn::optim::AdamWConfig::new().with_epsilon(1e-3).with_weight_decay(0.0).build();
        let expected = reference(Net::new(&device), adamw().with_group(biases(), undecayed, None), &schedule);
        for (sharding, slicing) in
            STAGES.into_iter().flat_map(|stage| [(stage, Slicing::Probe), (stage, Slicing::Never)])
        {
            let fused = FusedAdamWConfig::new().with_epsilon(1e-3).with_weight_decay(0.1).init().unwrap();
            let mut replica = config(sharding)
                .with_slicing(slicing)
                .init(&group, Net::new(&device), fused.without_decay(biases()))
                .unwrap();
            train(&mut replica, &schedule);
            assert_close(&agreed(&mut replica), &expected, 1e-5);
        }
    });
}

#[test]
fn a_gradient_of_3_and_4_is_clipped_as_one_even_if_ranks_outnumber_its_elements() {
    for world_size in [2, 5] {
        ranks(world_size, || {
            let (group, device) = join();
            for sharding in STAGES {
                let model = Param::from_tensor(Tensor::<2>::zeros([1, 2], &device));
                let mut replica = config(sharding)
                    .with_max_grad_norm(1.0)
                    .init(&group, model, SgdConfig::new().init())
                    .unwrap();
                let loss = (replica.model().val() * Tensor::from_data([[3.0, 4.0]], &device)).sum();
                assert!((replica.step(1.0, loss).unwrap().grad_norm.unwrap() - 5.0).abs() < 1e-5);
                assert_close(&agreed(&mut replica), &[-0.6, -0.8], 1e-6);
            }
        });
    }
}

#[test]
fn a_huge_embedding_is_shared_evenly_when_the_probe_allows_slices() {
    ranks(4, || {
        let (group, device) = join();
        let model = [[4000, 4], [2, 2]].map(|shape| Param::from_tensor(wave(shape, 1, &device)));
        let mut replica = config(Sharding::Parameters).init(&group, model, adamw()).unwrap();
        replica.step(LR, replica.model()[0].val().mean() + replica.model()[1].val().mean()).unwrap();
        let mut checkpoints = burn_ddp::CheckpointConfig::new(scratch()).init(&mut replica, &[]).unwrap();
        checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
    });
    for rank in 0..4 {
        let bytes = scratch().join(format!("step-00000001/rank-{rank}.bpk")).metadata().unwrap().len();
        assert!((48_000..52_000).contains(&bytes), "rank {rank} holds {bytes} bytes");
    }
}

#[test]
fn frozen_layers_stay_and_pass_gradients_through() {
    ranks(2, || {
        let (group, device) = join();
        let net = || Net::new(&device).freeze_group(ParamGroup::from_predicate("block"));
        let schedule = plain_schedule(0..3, 2);
        for (sharding, keep) in
            STAGES.map(|stage| (stage, false)).into_iter().chain([(Sharding::Parameters, true)])
        {
            let mut replica = config(sharding).with_keep_gathered(keep).init(&group, net(), adamw()).unwrap();
            train(&mut replica, &schedule);
            assert_close(&agreed(&mut replica), &reference(net(), adamw(), &schedule), 1e-5);
        }
    });
}

#[test]
fn sharded_parameters_evaluate_unevenly_and_leave_only_as_a_whole_model() {
    ranks(3, || {
        let (group, device) = join();
        // Only rank 0 has the pretrained weights.
        let pretrained = if group.rank() == 0 { Net::new(&device) } else { Net::new(&device).map(&mut Zero) };
        let mut replica = config(Sharding::Parameters).init(&group, pretrained, sgd()).unwrap();
        assert_eq!(agreed(&mut replica), values(&Net::new(&device)));
        train(&mut replica, &plain_schedule(0..2, 3));

        let losses = |net: &Net| {
            (0..2 * group.rank()).map(|seed| net.loss(batch(seed)).into_scalar()).collect::<Vec<f32>>()
        };
        assert_eq!(replica.evaluate(losses).unwrap(), losses(&replica.whole_model().unwrap()));

        let refused = replica.model().clone().save_file(scratch().join(format!("shards-{}", group.rank())));
        assert_mentions(refused.unwrap_err(), &["is sharded", "whole_model"]);
        assert!(Net::new(&device).try_load_record(replica.model().clone().into_record()).is_err());
        replica.export(scratch().join("whole")).unwrap();
        assert_eq!(values(&Net::new(&device).load_file(scratch().join("whole"))), agreed(&mut replica));
    });
}

struct Zero;

impl burn::module::ModuleMapper for Zero {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| tensor.zeros_like().require_grad())
    }
}

fn large(device: &Device) -> Vec<burn::nn::Linear> {
    let layer = burn::nn::LinearConfig::new(1024, 1024)
        .with_initializer(burn::module::Initializer::Constant { value: 1e-3 });
    (0..32).map(|_| layer.init(device)).collect()
}

/// 34M parameters need 537 MB under Adam, and a quarter of that on each of four ranks.
#[test]
#[cfg(target_os = "linux")]
fn under_one_memory_cap_a_model_fails_unsharded_and_trains_sharded() {
    let run = |sharding| {
        burn_ddp_testkit::ranks_ending(4, || {
            burn_ddp_testkit::limit_memory(400 << 20);
            let group = burn_ddp::GroupConfig::new().init().unwrap();
            let config = DdpConfig::new().with_sharding(sharding);
            let device = config.device(&group);
            let estimate = config.estimate_memory(&large(&device), 4, 2).unwrap();
            println!("estimate fits: {}", estimate.total() < 400 << 20);
            let mut replica =
                config.init(&group, large(&device), FusedAdamWConfig::new().init().unwrap()).unwrap();
            for _ in 0..2 {
                let output = replica
                    .model()
                    .iter()
                    .fold(wave([1, 2, 1024], group.rank(), &device), |x, layer| layer.forward(x).tanh());
                assert!(!replica.step(1e-4, output.mean()).unwrap().skipped);
            }
        })
    };
    let (Some(unsharded), Some(sharded)) = (run(Sharding::None), run(Sharding::Parameters)) else { return };
    assert!(unsharded.iter().all(|rank| !rank.status.success()));
    assert_mentions(
        unsharded.into_iter().map(|rank| rank.output).collect::<String>(),
        &["estimate fits: false", "memory allocation"],
    );
    sharded.into_iter().for_each(|rank| assert_mentions(rank.succeeded(), &["estimate fits: true"]));
}

#[test]
fn the_estimate_follows_the_formulas_and_initialises_nothing() {
    let model = large(&Device::flex().autodiff());
    let p = model.num_params() as f64;
    for (sharding, bytes) in STAGES.into_iter().zip([16.0, 8.0 + 8.0 / 4.0, 4.0 + 12.0 / 4.0, 16.0 / 4.0]) {
        let estimate = DdpConfig::new().with_sharding(sharding).estimate_memory(&model, 4, 2).unwrap();
        assert!(
            ((estimate.total() - estimate.buckets) as f64 / (bytes * p) - 1.0).abs() < 0.01,
            "{estimate:?}"
        );
        assert_eq!(estimate.largest_micro_batch(estimate.total() + 1050, 100), 10);
        assert_eq!(estimate.largest_micro_batch(0, 100), 0);
    }
    assert!(!model[0].weight.is_initialized());
}

#[test]
#[cfg(target_os = "linux")]
fn activations_are_measured_per_sample() {
    ranks(1, || {
        let (_group, device) = join();
        let gain = Param::from_tensor(Tensor::<2>::ones([1, 50_000], &device));
        // Each of the 8 products keeps its input, of 200 kB a sample.
        let loss =
            |size| (0..8).fold(Tensor::<2>::ones([size, 50_000], &device), |x, _| x * gain.val()).mean();
        // After a fused layer has run, the heap keeps what the first measurement frees.
        burn_ddp::layers::gelu(gain.val());
        for _ in 0..2 {
            let bytes = activation_bytes(&device, loss).unwrap();
            assert!((1_400_000..2_100_000).contains(&bytes), "{bytes}");
        }
    });
}
