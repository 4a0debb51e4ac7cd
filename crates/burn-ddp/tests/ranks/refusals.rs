//! What would train wrongly is refused, on every rank and with its cause.

use burn::config::Config;
use burn::module::{Param, Reparameterization, Reparameterizer};
use burn::nn::LinearConfig;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks};

use crate::common::*;

#[test]
fn different_models_or_settings_are_named_at_start_up() {
    ranks(3, || {
        let (group, device) = join();
        let odd = usize::from(group.rank() == 2);
        for sharding in STAGES {
            let net = Net { block: LinearConfig::new(7, 7 + odd).init(&device), ..Net::new(&device) };
            let words =
                ["rank 2's model differs", "`block.weight` is f32 [7, 8] there, f32 [7, 7] on rank 0"];
            assert_mentions(config(sharding).init(&group, net, sgd()).unwrap_err(), &words);
        }
        let mut net = Net::new(&device);
        net.heads.truncate(2 - odd);
        assert_mentions(
            DdpConfig::new().init(&group, net, sgd()).unwrap_err(),
            &["`heads.1.weight` is missing there"],
        );
        let error = config(STAGES[odd]).init(&group, Net::new(&device), sgd()).unwrap_err();
        assert_mentions(error, &["`sharding` is \"optimizer\" on rank 2"]);
    });
}

#[derive(Module, Debug)]
struct Scaled {
    factor: f64,
}

impl Reparameterization for Scaled {
    const NAME: &'static str = "scaled";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        base * self.factor
    }
}

impl Reparameterizer for Scaled {
    type Reparam = Self;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Self>) {
        (param, Some(self.clone()))
    }
}

#[test]
fn models_that_cannot_train_as_meant_are_refused() {
    ranks(2, || {
        let (group, device) = join();
        let mut tied = Net::new(&device);
        tied.heads[1].weight = tied.heads[0].weight.clone();
        let refusal = |sharding, net| config(sharding).init(&group, net, sgd()).unwrap_err();
        assert_mentions(refusal(Sharding::None, tied), &["`heads.0.weight` and `heads.1.weight`"]);
        assert_mentions(refusal(Sharding::None, Net::new(&group.device())), &["autodiff"]);
        assert_mentions(refusal(Sharding::None, Net::new(&device).no_grad()), &["frozen"]);
        let doubled = || Net::new(&device).apply_reparameterization(Scaled { factor: 2.0 });
        assert_mentions(refusal(Sharding::Parameters, doubled()), &["`stem.weight`", "reparameterization"]);
        let mut replica = config(Sharding::Gradients).init(&group, doubled(), sgd()).unwrap();
        let before = agreed(&mut replica);
        train(&mut replica, &plain_schedule(0..2, 2));
        assert_ne!(agreed(&mut replica), before);
        let export = replica
            .export_safetensors(&burn_ddp::SafetensorsConfig::new(), burn_ddp_testkit::scratch().join("a"));
        assert_mentions(export.unwrap_err(), &["`stem.weight`", "cannot be merged"]);
    });
}

#[test]
fn a_step_that_makes_no_sense_changes_nothing() {
    ranks(2, || {
        let (group, device) = join();
        let mut replica = config(Sharding::None).init(&group, Net::new(&device), sgd()).unwrap();
        let stale = replica.model().clone();
        let schedule = plain_schedule(0..2, 2);
        train(&mut replica, &schedule[..1].to_vec());
        let net = replica.model().clone();
        let half_counted =
            if group.rank() == 0 { net.micro_batch(batch(1)) } else { net.loss(batch(1)).into() };
        for (lr, micro_batch, words) in [
            (LR, stale.loss(batch(1)).into(), "current weights"),
            (LR, half_counted, "rank 1 gave a loss with no sample count"),
            (LR * (1 + group.rank()) as f64, net.loss(batch(1)).into(), "0.1 on rank 1, but 0.05 on rank 0"),
            (f64::NAN, net.loss(batch(1)).into(), "rate is NaN"),
            (LR, net.loss(batch(1)).repeat_dim(0, 3).into(), "3 elements"),
            (LR, net.valid().loss(batch(1)).into(), "autodiff"),
        ] {
            assert_mentions(replica.step(lr, micro_batch).unwrap_err(), &[words]);
        }
        train(&mut replica, &schedule[1..].to_vec());
        assert_close(&agreed(&mut replica), &reference(Net::new(&device), sgd(), &schedule), 1e-5);
    });
}

#[test]
fn a_reducer_notices_a_parameter_that_was_unfrozen() {
    let (group, device) = join();
    let model = [false, true]
        .map(|trains| Param::from_tensor(Tensor::<1>::ones([1], &device)).set_require_grad(trains));
    let (model, mut reducer) = DdpConfig::new().init_reducer(&group, model).unwrap();
    let model = model.unfreeze();
    assert_mentions(
        reducer.backward(&model, model[0].val() * model[1].val()).unwrap_err(),
        &["`0` was frozen"],
    );
}

#[test]
fn configs_load_from_json_and_name_what_is_wrong() {
    fn check<C: Config>(good: &str, bad: &str, key: &str) {
        let saved =
            serde_json::to_string(&C::load_binary(format!("{{{good}}}").as_bytes()).unwrap()).unwrap();
        assert_eq!(serde_json::to_string(&C::load_binary(saved.as_bytes()).unwrap()).unwrap(), saved);
        for (extra, word) in [(bad, key), (r#""colour": 1"#, "colour")] {
            assert_mentions(
                C::load_binary(format!("{{{good}, {extra}}}").as_bytes()).err().unwrap(),
                &[word],
            );
        }
    }
    check::<DdpConfig>(r#""sharding": "gradients""#, r#""max_grad_norm": -1"#, "max_grad_norm");
    check::<DdpConfig>(r#""seed": 1"#, r#""sharding": "zero3""#, "sharding");
    check::<GroupConfig>(r#""ranks": 2"#, r#""timeout": 0"#, "timeout");
    check::<GroupConfig>(r#""first_step_timeout": 60"#, r#""first_step_timeout": 0"#, "first_step_timeout");
    check::<ShardedLoaderConfig>(r#""batch_size": 2"#, r#""accumulation": 0"#, "accumulation");
    check::<CheckpointConfig>(r#""folder": "x""#, r#""keep": -1"#, "keep");
    check::<LrScalingConfig>(
        r#""base_lr": 0.1, "reference_batch": 8"#,
        r#""warmup_epochs": -1"#,
        "warmup_epochs",
    );
    check::<FusedSgdConfig>(r#""nesterov": true"#, r#""momentum": 1"#, "momentum");
    check::<FusedAdamWConfig>(r#""beta_1": 0.8"#, r#""epsilon": 0"#, "epsilon");
}
