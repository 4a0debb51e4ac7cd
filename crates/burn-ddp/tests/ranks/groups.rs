//! A setting that matches nothing is an error.

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Lora, ParamGroup};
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

/// Gives `name` to a group of each kind, which must all be refused with `cure`.
fn assert_refused(group: &Group, model: impl Fn() -> Normed, name: &str, cure: &str) {
    let named = || ParamGroup::from_predicate(name);
    let init = |optimizer: Optimizer| DdpConfig::new().init(group, model(), optimizer);
    let mut replica = init(fused()).unwrap();
    let x = wave([2, 3], group.rank(), &group.device().autodiff());
    let loss = replica.model().linear.forward(x).square().mean();
    for error in [
        replica.step(ModuleLrScheduler::new(0.1).with_group(named(), 1.6).step(), loss).unwrap_err(),
        replica.freeze(named()).unwrap_err(),
        init(FusedAdamWConfig::new().init().unwrap().without_decay(named()).into()).unwrap_err(),
        init(adamw().with_group(named(), SgdConfig::new().build(), None).into()).unwrap_err(),
    ] {
        assert_mentions(error, &["matches no", cure]);
    }
}

#[test]
fn every_kind_of_group_that_names_an_adapter_as_its_file_does_is_refused() {
    ranks(2, || {
        let (group, device) = join();
        let adapted = || apply_lora(normed(&device), Lora::new(2, 4.0));
        assert_refused(&group, adapted, "lora_B", "`linear.weight.lora.b` for `linear.lora_B.weight`");
        assert_refused(&group, adapted, "lora_A", "`linear.weight.lora.a` for `linear.lora_A.weight`");
        assert_refused(&group, adapted, "base_model.model.linear", "`base_model.model.linear.lora_A.weight`");

        let mut replica = DdpConfig::new().init(&group, adapted(), sgd()).unwrap();
        let rates = ModuleLrScheduler::new(0.1).with_group(ParamGroup::from_predicate("lora.b"), 0.0).step();
        let loss = replica.model().linear.forward(wave([2, 3], group.rank(), &device)).square().mean();
        replica.step(rates, loss).unwrap();
        let up = replica.whole_model().unwrap().linear.weight.adapter().unwrap().b.val();
        assert_eq!(up.abs().sum().into_scalar::<f32>(), 0.0);
    });
}

#[test]
fn every_kind_of_group_that_names_a_weight_as_the_file_that_it_came_from_is_refused() {
    ranks(2, || {
        let (group, device) = join();
        let files = SafetensorsConfig::new().with_rename("^linear", "q_proj");
        let file = scratch().join(group.rank().to_string());
        files.save(&normed(&device), &file).unwrap();
        let loaded = || files.load(&file, normed(&device)).unwrap();
        assert_refused(&group, loaded, "q_proj", "`linear.weight` for `q_proj.weight`");
        let adapted = || apply_lora(loaded(), Lora::new(2, 4.0));
        assert_refused(&group, adapted, "q_proj.lora_B", "`linear.weight.lora.b` for `q_proj.lora_B.weight`");
    });
}
