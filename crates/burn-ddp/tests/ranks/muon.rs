//! Muon beside AdamW.

use burn::module::{Param, ParamGroup};
use burn::nn::Linear;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks};

use crate::common::*;
use crate::dealt::{Outcome, Training};

/// `muon/record.py` has the same.
#[derive(Module, Debug)]
struct Shapes {
    filter: Param<Tensor<4>>,
    tall: Linear,
    table: Param<Tensor<2>>,
}

impl Shapes {
    fn new(device: &Device) -> Self {
        let bias = Some(Param::from_tensor(wave([7], 2, device)));
        Self {
            filter: Param::from_tensor(wave([4, 2, 3, 3], 0, device)),
            tall: Linear { weight: Param::from_tensor(wave([3, 7], 1, device)), bias },
            table: Param::from_tensor(wave([5, 3], 3, device)),
        }
    }

    fn loss(&self, step: usize) -> Tensor<1> {
        fn distance<const D: usize>(weight: &Param<Tensor<D>>, step: usize) -> Tensor<1> {
            let weight = weight.val();
            (weight.clone() - wave(weight.dims(), 10 + step, &weight.device())).square().mean()
        }
        let of_linear = distance(&self.tall.weight, step) + distance(self.tall.bias.as_ref().unwrap(), step);
        distance(&self.filter, step) + of_linear + distance(&self.table, step)
    }
}

fn muon(config: FusedMuonConfig, names: Vec<&str>) -> FusedOptimizer {
    let adamw = FusedAdamWConfig::new().with_epsilon(1e-3).with_weight_decay(0.1).init().unwrap();
    let config = config.with_momentum(0.9).with_lr_factor(2.0).with_weight_decay(0.2);
    config.init(ParamGroup::from_any_predicates(names), adamw).unwrap()
}

fn replica(group: &Group, config: DdpConfig, own: FusedMuonConfig) -> Replica<Shapes> {
    let optimizer = muon(own, vec!["filter", "tall"]).with_group_decay(ParamGroup::from_path("table"), 0.5);
    let config = config.with_max_grad_norm(1.0).with_allow_same_batches(true);
    config.init(group, Shapes::new(&config.device(group)), optimizer.unwrap()).unwrap()
}

#[test]
fn muon_agrees_with_pytorch_at_every_stage_and_in_deferred_steps() {
    let expected: [Vec<f32>; 2] = serde_json::from_str(include_str!("../muon/weights.json")).unwrap();
    let settings = [FusedMuonConfig::new(), FusedMuonConfig::new().with_nesterov(false).with_rescale(true)];
    for world_size in [1, 4] {
        ranks(world_size, || {
            let (group, _) = join();
            let hybrid = config(Sharding::Parameters).with_shard_size(world_size.min(2));
            for config in STAGES.map(config).into_iter().chain([hybrid]) {
                for (defers, (own, expected)) in
                    [false, true].into_iter().zip(settings.into_iter().zip(&expected))
                {
                    let mut replica = replica(&group, config.clone(), own);
                    for step in 0..4 {
                        let loss = replica.model().loss(step);
                        if defers {
                            _ = replica.step_deferred(LR, loss).unwrap()
                        } else {
                            _ = replica.step(LR, loss).unwrap()
                        }
                    }
                    assert_eq!(
                        replica.confirm().unwrap().map(|report| report.mode),
                        defers.then_some(StepMode::Deferred)
                    );
                    assert_close(&agreed(&mut replica), expected, 1e-4);
                }
            }
        });
    }
}

#[test]
fn a_skipped_deferred_step_and_a_freeze_leave_muons_weights_and_velocity_as_they_were() {
    ranks(2, || {
        let (group, _) = join();
        let outcome = |is_disturbed: bool| {
            let config = config(Sharding::None).with_non_finite(NonFinite::Skip);
            let mut replica = replica(&group, config, FusedMuonConfig::new().with_rescale(true));
            for step in 0..4 {
                if is_disturbed && step == 2 {
                    replica.step_deferred(LR, replica.model().loss(9) * f32::NAN).unwrap();
                    assert_eq!(
                        replica.confirm().unwrap().map(|report| (report.skipped, report.mode)),
                        Some((true, StepMode::Deferred))
                    );
                    replica.freeze(ParamGroup::from_path("filter")).unwrap();
                    replica.unfreeze(ParamGroup::from_path("filter")).unwrap();
                }
                replica.step_deferred(LR, replica.model().loss(step)).unwrap();
            }
            agreed(&mut replica)
        };
        assert_close(&outcome(true), &outcome(false), 1e-5);
    });
}

#[test]
fn muon_gives_the_same_bits_across_resumes_on_other_ranks_and_stages() {
    let training = |sharding| Training {
        optimizer: || muon(FusedMuonConfig::new().with_rescale(true), vec!["stem", "block", "rare"]).into(),
        ..Training::new(sharding)
    };
    ranks(1, || training(Sharding::None).outcome(&join().0).store("alone"));
    for (world_size, sharding, steps) in
        [(3, Sharding::None, 2), (2, Sharding::Parameters, 4), (2, Sharding::None, 6)]
    {
        ranks(world_size, || {
            let outcome = Training { steps, folder: Some("run"), ..training(sharding) }.outcome(&join().0);
            assert!(steps < 6 || outcome == Outcome::stored("alone"));
        });
    }
}

#[test]
fn muon_is_refused_with_a_group_of_no_matrix_and_under_power_sgd() {
    ranks(2, || {
        let (group, device) = join();
        let refusal = |config: DdpConfig, name| {
            config.init(&group, Shapes::new(&device), muon(FusedMuonConfig::new(), vec![name])).unwrap_err()
        };
        assert_mentions(refusal(DdpConfig::new(), "bias"), &["Muon's group", "two dimensions"]);
        assert_mentions(refusal(DdpConfig::new().with_power_sgd(2), "tall"), &["Muon", "power_sgd"]);
    });
}
