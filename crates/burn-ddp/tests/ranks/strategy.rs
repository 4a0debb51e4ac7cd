//! Every pair of settings trains rightly or is refused by name, and a run says how it trains.

use burn::grad_clipping::GradientClipping;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks};
use serde_json::{Value, json};

use crate::common::*;
use crate::data::Keep;
use crate::run::{in_folder, text};
use crate::sampling::Numbers;

/// A key of the config's JSON form and its value, or under `update` a way to take the steps.
fn settings() -> Vec<(&'static str, Value)> {
    let config = [
        ("sharding", json!("optimizer")),
        ("sharding", json!("gradients")),
        ("sharding", json!("parameters")),
        ("shard_size", json!(2)),
        ("slicing", json!("always")),
        ("slicing", json!("never")),
        ("keep_gathered", json!(true)),
        ("bucket_bytes", json!(200)),
        ("overlap", json!(false)),
        ("max_grad_norm", json!(1e3)),
        ("non_finite", json!("skip")),
        ("non_finite", json!("ignore")),
        ("drift_check_every", json!(1)),
        ("precision", json!("bf16")),
        ("bf16_wire", json!(true)),
        // The model's matrices are too small for this rank to leave anything out.
        ("power_sgd", json!(4)),
        ("exact_sums", json!(true)),
        ("noise_scale", json!(true)),
        ("noise_smoothing", json!(0.5)),
        ("seed", json!(1)),
        ("ema_decay", json!(0.5)),
        ("allow_same_batches", json!(true)),
    ];
    let updates = ["fused", "deferred", "clipping", "reducer"].map(|update| ("update", json!(update)));
    config.into_iter().chain(updates).collect()
}

/// The pairs that are refused, each as the names that its error must have.
const REFUSED: [[&str; 2]; 6] = [
    ["power_sgd", "noise_scale"],
    ["power_sgd", "exact_sums"],
    ["bf16_wire", "exact_sums"],
    ["sharding", "reducer"],
    ["precision", "reducer"],
    ["ema_decay", "reducer"],
];

fn weights_after(
    group: &Group,
    config: &DdpConfig,
    update: &str,
    steps: &Schedule,
) -> Result<Vec<f32>, DdpError> {
    let net = Net::new(&config.device(group));
    if update == "reducer" {
        let (mut net, mut reducer) = config.init_reducer(group, net)?;
        let mut optimizer = sgd();
        for step in steps {
            let (last, first) = step[group.rank()].split_last().unwrap();
            first.iter().try_for_each(|batch| reducer.accumulate(&net, net.micro_batch(*batch)))?;
            let gradients = reducer.backward(&net, net.micro_batch(*last))?;
            net = optimizer.step(LR, net, gradients);
        }
        return Ok(values(&net));
    }
    let optimizer: Optimizer = match update {
        "fused" | "deferred" => {
            FusedSgdConfig::new().with_momentum(0.9).with_weight_decay(0.01).init()?.into()
        }
        "clipping" => sgd().with_grad_clipping(GradientClipping::Norm(1e3)).into(),
        _ => sgd().into(),
    };
    let mut replica = config.init(group, net, optimizer)?;
    if update == "deferred" {
        train_deferred(&mut replica, steps)
    } else {
        train(&mut replica, steps)
    };
    Ok(agreed(&mut replica))
}

#[test]
fn every_pair_of_settings_trains_rightly_or_is_refused_by_name() {
    ranks(4, || {
        let (group, device) = join();
        let mut steps = plain_schedule(0..2, 4);
        steps[1][1].push(Batch { size: 3, ..batch(77) });
        let expected = reference(Net::new(&device), sgd(), &steps);
        let settings = settings();
        let mut untried = json!(DdpConfig::new());
        untried.as_object_mut().unwrap().retain(|key, _| settings.iter().all(|(tried, _)| tried != key));
        assert_eq!(untried, json!({}));

        for (position, first) in settings.iter().enumerate() {
            for second in settings[..position].iter().filter(|second| second.0 != first.0) {
                let mut pair = Value::from_iter([first.clone(), second.clone()]);
                let case = pair.to_string();
                let update = pair.as_object_mut().unwrap().remove("update").unwrap_or(json!("burn"));
                let config = serde_json::from_value(pair).unwrap();
                let outcome = weights_after(&group, &config, update.as_str().unwrap(), &steps);
                if let Some(names) = REFUSED.iter().find(|names| names.iter().all(|name| case.contains(name)))
                {
                    assert_mentions(outcome.unwrap_err(), names);
                    continue;
                }
                let tolerance = if case.contains("bf16") { 2e-3 } else { 1e-6 };
                let weights = outcome.unwrap_or_else(|error| panic!("{case}: {error}"));
                let is_near = |(ours, expected): (&f32, &f32)| (ours - expected).abs() <= tolerance;
                assert!(
                    weights.len() == expected.len() && weights.iter().zip(&expected).all(is_near),
                    "{case}"
                );
            }
        }
    });
}

#[test]
fn a_setting_that_has_no_effect_is_reported_once() {
    let output = outputs(2, || {
        let (group, _) = join();
        let plain =
            DdpConfig::new().with_shard_size(3).with_keep_gathered(true).with_slicing(Slicing::Always);
        let plain = plain.with_power_sgd(4).with_bf16_wire(true).with_noise_smoothing(0.5);
        let sharded = config(Sharding::Optimizer);
        for config in [plain, sharded.clone().with_power_sgd(4), sharded.with_shard_size(1)] {
            weights_after(&group, &config, "burn", &plain_schedule(0..1, 2)).unwrap();
        }
    });
    let Some(output) = output else { return };
    for name in "shard_size keep_gathered slicing bf16_wire noise_smoothing power_sgd sharding".split(' ') {
        assert_eq!(output.matches(&format!("`{name}` has no effect")).count(), 1, "{output}");
    }
}

#[test]
fn a_lasting_reason_to_wait_is_named_before_that_of_the_first_step() {
    ranks(1, || {
        let (group, device) = join();
        for (is_exact, reason) in [(false, WaitReason::FirstStep), (true, WaitReason::ExactSums)] {
            let config = DdpConfig::new().with_exact_sums(is_exact);
            let mut replica = config.init(&group, Net::new(&device), fused()).unwrap();
            assert_eq!(
                train_deferred(&mut replica, &plain_schedule(0..1, 1))[0].mode,
                StepMode::Waiting(reason)
            );
        }
    });
}

#[test]
fn start_up_prints_the_strategy_and_the_summary_and_the_report_keep_it() {
    const STRATEGY: &str = "2 ranks, gradients sharded, exact sums, a fused optimizer";
    const OPTIMIZER: &str = "AdamW, betas 0.9 and 0.999, epsilon 1e-3, weight decay 0.1";
    let output = outputs(2, || {
        let (group, device) = join();
        let config = config(Sharding::Gradients).with_exact_sums(true);
        let mut replica = config.init(&group, Net::new(&device), fused()).unwrap();
        let loader = ShardedLoaderConfig::new(3).init(&group, Numbers(12), Keep).unwrap();
        let run = in_folder("out").init(&mut replica, &[("loader", &loader)]).unwrap();
        run.finish(&mut replica).unwrap();
        let summary: Value = serde_json::from_str(&text("out", "summary.json")).unwrap();
        let command = Vec::from_iter(std::env::args());
        let expected =
            json!({"strategy": STRATEGY, "optimizer": OPTIMIZER, "global_batch": 6, "command": command});
        assert_eq!(summary["run_setup"], expected);
        assert_mentions(text("out", "report.html"), &[STRATEGY, OPTIMIZER, "global_batch: 6", &command[0]]);
    });
    output.iter().for_each(|output| assert_eq!(output.matches(STRATEGY).count(), 1, "{output}"));
}
