//! Changing weights and gradients, and freezing, in the middle of a run.

use burn::module::{ModuleMapper, Param, ParamGroup};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::{GradientsParams, LambConfig, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;

/// Zeroes what is below a tensor's mean size, which only a whole tensor shows.
struct Prune;

fn prune<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    let mean: f32 = tensor.clone().abs().mean().into_scalar();
    tensor.clone().mask_fill(tensor.abs().lower_elem(mean), 0.0)
}

impl ModuleMapper for Prune {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| prune(tensor).detach().require_grad())
    }
}

enum Spoil {
    Noise,
    Nan,
    Shape,
}

impl ModuleMapper for Spoil {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| match self {
            Self::Noise => tensor.random_like(Distribution::Default),
            Self::Nan => tensor * f32::NAN,
            Self::Shape => tensor.narrow(0, 0, 1),
        })
    }
}

fn gradients(net: &Net, step: usize) -> GradientsParams {
    let loss = (net.loss(batch(10 * step)) + net.loss(batch(10 * step + 1))) / 2.0;
    GradientsParams::from_grads(loss.backward(), net)
}

fn own_loss(replica: &Replica<Net>, step: usize) -> Tensor<1> {
    replica.model().loss(batch(10 * step + replica.group().rank()))
}

/// A kind that is sliced, one that is fused, and one that needs whole tensors. Each has its plain form.
fn optimizers() -> [(Make<Optimizer>, Make<ModuleOptimizer>); 3] {
    let fused = || FusedAdamWConfig::new().with_epsilon(1e-3).with_weight_decay(0.1).init().unwrap().into();
    let lamb = || LambConfig::new().with_epsilon(1e-3).init();
    [
        (|| adamw().into(), adamw),
        (fused, adamw),
        (|| LambConfig::new().with_epsilon(1e-3).init().into(), lamb),
    ]
}

#[test]
fn pruning_weights_between_steps_equals_the_reference() {
    ranks(2, || {
        let (group, device) = join();
        for (optimizer, plain) in optimizers() {
            let mut net = Net::new(&device);
            let mut plain = plain();
            for step in 0..3 {
                let gradients = gradients(&net, step);
                net = plain.step(LR, net, gradients).map(&mut Prune);
            }
            for sharding in STAGES {
                let mut replica = config(sharding).init(&group, Net::new(&device), optimizer()).unwrap();
                for step in 0..3 {
                    replica.step(LR, own_loss(&replica, step)).unwrap();
                    replica.change_weights(&mut Prune).unwrap();
                }
                assert_close(&agreed(&mut replica), &values(&net), 1e-5);
            }
        }
    });
}

#[test]
fn averaged_gradients_are_changed_whole_and_then_clipped() {
    ranks(2, || {
        let (group, device) = join();
        let mut net = Net::new(&device);
        let mut plain = sgd();
        let mut norms = Vec::new();
        for step in 0..3 {
            let mut all = gradients(&net, step);
            let mut pruned = GradientsParams::new();
            for layer in [&net.stem, &net.block, &net.heads[0]] {
                let weight = layer.weight.id;
                let bias = layer.bias.as_ref().unwrap().id;
                pruned.register(weight, prune(all.remove::<2>(weight).unwrap()));
                pruned.register(bias, prune(all.remove::<1>(bias).unwrap()));
            }
            let norm = clip_global_norm(&net, &mut pruned, 0.1).unwrap();
            norms.push(norm as f32);
            net = plain.step(LR, net, pruned);
        }
        for sharding in STAGES {
            let mut replica =
                config(sharding).with_max_grad_norm(0.1).init(&group, Net::new(&device), sgd()).unwrap();
            for (step, norm) in norms.iter().enumerate() {
                // A rank without a mapper goes along with one that has it.
                let report = match (step, group.rank()) {
                    (1, 0) => replica.step(LR, own_loss(&replica, step)),
                    _ => replica.step_with(LR, own_loss(&replica, step), &mut Prune),
                };
                assert_close(&[report.unwrap().grad_norm.unwrap() as f32], &[*norm], 1e-5);
            }
            assert_close(&agreed(&mut replica), &values(&net), 1e-6);
        }
    });
}

#[test]
fn a_bad_change_is_refused_and_a_random_one_keeps_the_replicas_equal() {
    ranks(2, || {
        let (group, device) = join();
        for sharding in STAGES {
            let mut replica = config(sharding).init(&group, Net::new(&device), sgd()).unwrap();
            assert_mentions(
                replica.change_weights(&mut Spoil::Shape).unwrap_err(),
                &["`stem.weight`", "[5, 7]", "[1, 7]"],
            );
            assert_mentions(
                replica.step_with(LR, own_loss(&replica, 0), &mut Spoil::Shape).unwrap_err(),
                &["[1, 7]"],
            );
            assert_mentions(
                replica.step_with(LR, own_loss(&replica, 0), &mut Spoil::Nan).unwrap_err(),
                &["not finite"],
            );
            assert_eq!(agreed(&mut replica), values(&Net::new(&device)));
            replica.change_weights(&mut Spoil::Noise).unwrap();
            replica.step_with(LR, own_loss(&replica, 0), &mut Spoil::Noise).unwrap();
            assert_ne!(agreed(&mut replica), values(&Net::new(&device)));
        }
    });
}

/// The stem is built frozen. Before each step, a part may be set to train or not.
const SWITCHES: [Option<(&str, bool)>; 8] = [
    None,
    Some(("block", false)),
    Some(("stem", true)),
    None,
    Some(("stem", false)),
    Some(("block", true)),
    Some(("stem", true)),
    None,
];

fn with_frozen_stem(device: &Device) -> Net {
    Net::new(device).freeze_group(ParamGroup::from_predicate("stem"))
}

#[test]
fn freezing_keeps_the_optimizers_state_equals_the_reference_and_resumes() {
    ranks(2, || {
        let (group, device) = join();
        for (number, (optimizer, plain)) in optimizers().into_iter().enumerate() {
            let mut net = with_frozen_stem(&device);
            let mut plain = plain();
            for (step, switch) in SWITCHES.into_iter().enumerate() {
                net = match switch.map(|(part, trains)| (ParamGroup::from_predicate(part), trains)) {
                    Some((part, true)) => net.unfreeze_group(part),
                    Some((part, false)) => net.freeze_group(part),
                    None => net,
                };
                let gradients = gradients(&net, step);
                net = plain.step(LR, net, gradients);
            }
            for sharding in STAGES {
                let run = |folder: &str, until: usize| {
                    let mut replica =
                        config(sharding).init(&group, with_frozen_stem(&device), optimizer()).unwrap();
                    let folder = scratch().join(format!("{folder}-{number}-{sharding:?}"));
                    let mut checkpoints =
                        CheckpointConfig::new(folder).with_resume(true).init(&mut replica, &[]).unwrap();
                    let first = replica.steps() as usize;
                    for (step, switch) in SWITCHES.into_iter().enumerate().take(until).skip(first) {
                        match switch.map(|(part, trains)| (ParamGroup::from_predicate(part), trains)) {
                            Some((part, true)) => replica.unfreeze(part).unwrap(),
                            Some((part, false)) => replica.freeze(part).unwrap(),
                            None => {}
                        }
                        replica.step(LR, own_loss(&replica, step)).unwrap();
                    }
                    checkpoints.save(&mut replica).and_then(|()| checkpoints.wait()).unwrap();
                    (first, agreed(&mut replica))
                };
                let whole = run("whole", 8).1;
                assert_close(&whole, &values(&net), 2e-5);
                assert_eq!([3, 5].map(|until| run("parts", until).0), [0, 3]);
                assert_eq!(run("parts", 8), (5, whole), "{number} {sharding:?}");
            }
        }
    });
}

#[test]
fn a_frozen_batch_norm_stops_moving_and_what_cannot_be_frozen_is_refused() {
    ranks(2, || {
        let (group, device) = join();
        let model: (Net, BatchNorm) = (Net::new(&device), BatchNormConfig::new(7).init(&device));
        let mut replica = config(Sharding::Parameters).init(&group, model, sgd()).unwrap();
        let loss = |(net, norm): &(Net, BatchNorm)| {
            norm.forward(net.stem.forward(wave([4, 5], group.rank(), &device))).tanh().mean()
        };
        let norm = ParamGroup::ids_from_module(replica.model().1.clone());
        let moves = |replica: &mut Replica<(Net, BatchNorm)>| {
            let before = values(&replica.whole_model().unwrap().1);
            replica.step(LR, loss(replica.model())).unwrap();
            values(&replica.whole_model().unwrap().1) != before
        };
        replica.freeze(norm.clone()).unwrap();
        assert!(!moves(&mut replica));
        replica.unfreeze(norm.clone()).unwrap();
        assert!(moves(&mut replica) && replica.model().1.training.is_enabled());

        assert_mentions(
            replica.freeze(ParamGroup::from_predicate("typo")).unwrap_err(),
            &["matches no parameter"],
        );
        assert_mentions(replica.freeze(ParamGroup::all()).unwrap_err(), &["every parameter"]);
        let own = ParamGroup::from_predicate(["stem", "block"][group.rank()]);
        assert_mentions(replica.freeze(own).unwrap_err(), &["0.block.bias", "rank 1"]);
        replica.accumulate(loss(replica.model())).unwrap();
        assert_mentions(replica.freeze(norm).unwrap_err(), &["after a step"]);
        assert!(moves(&mut replica));
    });
}
