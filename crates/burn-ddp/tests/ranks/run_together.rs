//! Several replicas in one run.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::{
    CheckpointConfig, Decay, Extra, Group, GroupConfig, LrScalingConfig, ShardedLoaderConfig, Sharding,
    load_checkpoint,
};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::checkpoints::copy_fixture;
use crate::common::*;
use crate::data::Keep;
use crate::run::{in_folder, lines};
use crate::sampling::Numbers;

fn generator(device: &Device) -> Linear {
    settled(LinearConfig::new(3, 5).init(device))
}

/// A GAN whose critic takes two steps a turn, on data from each kind of order. It gives the sum of each step's
/// indices on this rank, and the generator's and the critic's weights.
fn gan(group: &Group, folder: &str, steps: u64) -> (Vec<usize>, [Vec<f32>; 2]) {
    let device = group.device().autodiff();
    let mut generator = config(Sharding::None).with_seed(1).init(group, generator(&device), fused()).unwrap();
    let mut critic =
        config(Sharding::Optimizer).with_seed(2).init(group, Net::new(&device), adamw()).unwrap();
    let loader = || ShardedLoaderConfig::new(4).with_lazy_shuffle(5).init(group, Numbers(70), Keep).unwrap();
    let lazy = loader();
    let weighted = loader().with_weights(&Vec::from_iter((0..70).map(f64::from))).unwrap();
    let packed = loader().with_token_budget(12, &Vec::from_iter((0..70).map(|index| index % 7))).unwrap();
    let stream = crate::streams::loader(group);
    let lr = LrScalingConfig::new(LR, 8).with_decay(Decay::LinearBySteps { steps: 9 });
    let lr = Extra::new(lr.init(lazy.plan()).unwrap());

    let config = in_folder(folder).with_max_steps(steps).with_resume(true);
    let run = config.init(
        generator.with(&mut critic),
        &[("lazy", &lazy), ("weighted", &weighted), ("packed", &packed), ("stream", &stream), ("lr", &lr)],
    );
    let mut run = run.unwrap();
    let mut sums = Vec::new();
    for (((a, b), c), d) in
        run.batches(lazy.cycle().zip(weighted.cycle()).zip(packed.cycle()).zip(stream.cycle()))
    {
        let seed = [a.unwrap(), b.unwrap(), c.unwrap(), d.unwrap().unwrap()].concat().iter().sum();
        sums.push(seed);
        let fake =
            |model: &Linear| model.forward(Tensor::<2>::random([4, 3], Distribution::Default, &device));
        for _ in 0..2 {
            let judged = critic.model().stem.forward(fake(generator.model()).detach()).tanh().mean();
            critic.step(LR, critic.model().loss(batch(seed)) + judged).unwrap();
        }
        let loss = critic.model().stem.forward(fake(generator.model())).tanh().mean().neg();
        generator.step_deferred(lr.step(), loss).unwrap();
        run.end_step(generator.with(&mut critic)).unwrap();
    }
    run.finish(generator.with(&mut critic)).unwrap();
    (sums, [agreed(&mut generator), agreed(&mut critic)])
}

#[test]
fn a_gan_is_one_checkpoint_and_resumes_bit_for_bit() {
    ranks(2, || {
        let (group, device) = join();
        gan(&group, "pieces", 3);
        let (sums, weights) = gan(&group, "pieces", 6);
        assert_eq!((sums.len(), &weights), (3, &gan(&group, "whole", 6).1));
        assert!(lines("pieces").iter().all(|line| line["loss_2"].is_f64() && line["lr_2"] == LR));

        let out = scratch().join("pieces");
        let checkpoints = scratch().join("pieces/checkpoints");
        assert_eq!(values(&load_checkpoint(&checkpoints, generator(&device)).unwrap()), weights[0]);
        assert_eq!(values(&load_checkpoint(&checkpoints, Net::new(&device)).unwrap()), weights[1]);
        assert_eq!(values(&Net::new(&device).try_load_file(out.join("model-2.bpk")).unwrap()), weights[1]);

        let mut alone = config(Sharding::None).init(&group, generator(&device), fused()).unwrap();
        let error = CheckpointConfig::new(checkpoints).with_resume(true).init(&mut alone, &[]).unwrap_err();
        assert_mentions(error, &["holds 2 replicas"]);
    });
}

#[test]
fn replicas_that_share_a_loss_both_report_it_and_twins_are_not_confused() {
    let (group, device) = join();
    let [mut first, mut second] =
        [(); 2].map(|()| config(Sharding::None).init(&group, Net::new(&device), sgd()).unwrap());
    let mut run = in_folder("out").with_checkpoint_every(1).init(first.with(&mut second), &[]).unwrap();
    let loss = first.model().loss(batch(1)) + second.model().loss(batch(2));
    first.with(&mut second).step([LR, LR], loss.clone()).unwrap();
    assert_mentions(run.log("loss_2", 0.0).unwrap_err(), &["itself"]);
    assert_mentions(run.end_step(second.with(&mut first)).unwrap_err(), &["in their order"]);
    run.finish(first.with(&mut second)).unwrap();
    let loss = f64::from(loss.into_scalar::<f32>());
    assert!(lines("out")[0]["loss"] == loss && lines("out")[0]["loss_2"] == loss);
    assert_mentions(
        load_checkpoint(scratch().join("out/checkpoints"), Net::new(&device)).unwrap_err(),
        &["both fit"],
    );
}

/// The fixture is the first three steps of that GAN, on two ranks. Neither it nor the sums may ever be
/// rewritten: they hold the loaders to their orders.
#[test]
fn format_version_3_still_resumes() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        copy_fixture(&group, "format-3", "out/checkpoints/step-00000003");
        let (sums, resumed) = gan(&group, "out", 6);
        assert_eq!(group.exchange(&sums).unwrap(), [[2917, 2814, 3009], [642, 1130, 644]]);
        assert_close(&resumed.concat(), &gan(&group, "undisturbed", 6).1.concat(), 1e-4);
    });
}
