//! A setting that matches nothing is an error.

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::ParamGroup;
use burn::nn::{LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;

#[derive(Module, Debug)]
struct Normed {
    linear: Linear,
    norm: LayerNorm,
}

fn normed(device: &Device) -> Normed {
    Normed { linear: LinearConfig::new(3, 3).init(device), norm: LayerNormConfig::new(3).init(device) }
}

const CURE: [&str; 2] = ["matches no", "`norm.gamma` for `norm.weight`"];

#[test]
fn every_kind_of_group_that_names_a_gain_as_pytorch_does_is_refused() {
    ranks(2, || {
        let (group, device) = join();
        let init = |optimizer: Optimizer| DdpConfig::new().init(&group, normed(&device), optimizer);
        let exempt = |name| {
            FusedAdamWConfig::new().init().unwrap().without_decay(ParamGroup::from_predicate(name)).into()
        };
        let own = |name| {
            adamw().with_group(ParamGroup::from_predicate(name), SgdConfig::new().build(), None).into()
        };
        assert_mentions(init(exempt("norm.weight")).unwrap_err(), &CURE);
        assert_mentions(init(exempt("typo")).unwrap_err(), &["matches no"]);
        assert_mentions(init(own("norm.weight")).unwrap_err(), &CURE);
        init(own("weight")).unwrap();

        let mut replica = init(exempt("norm.gamma")).unwrap();
        assert_mentions(replica.freeze(ParamGroup::from_path("norm.weight")).unwrap_err(), &CURE);
        let mut step = |name| {
            let rates = ModuleLrScheduler::new(0.1).with_group(ParamGroup::from_predicate(name), 0.01).step();
            let Normed { linear, norm } = replica.model();
            let loss = norm.forward(linear.forward(wave([2, 3], 0, &device))).square().mean();
            replica.step(rates, loss)
        };
        assert_mentions(step("norm.weight").unwrap_err(), &CURE);
        assert_eq!(step("weight").unwrap().step, 1);
    });
}

#[test]
fn a_rule_for_names_that_matches_none_is_refused() {
    let files = SafetensorsConfig::new().with_rename("^blocks", "layers");
    let file = scratch().join("file");
    assert_mentions(files.save(&normed(&Device::flex()), &file).unwrap_err(), &["`^blocks` matches no"]);
    assert!(!file.exists());
}
