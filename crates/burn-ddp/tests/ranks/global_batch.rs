//! A global batch that does not depend on the ranks.

use std::collections::BTreeSet;

use burn::data::dataset::InMemDataset;
use burn::nn::BatchNormConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::data::Keep;
use crate::dealt::{Data, MICRO_BATCHES, Outcome, Ranges, Training};

fn loader(group: &Group, config: ShardedLoaderConfig) -> Result<ShardedLoader<usize, Vec<usize>>, DdpError> {
    config.init(group, InMemDataset::new((0..50).collect()), Keep)
}

#[test]
fn without_exact_sums_any_number_of_ranks_agrees_to_rounding() {
    let plain = |sharding| {
        let exact = Training::new(sharding);
        Training { config: exact.config.clone().with_exact_sums(false), ..exact }
    };
    ranks(1, || Training::new(Sharding::None).outcome(&join().0).store("exact"));
    for world_size in [1, 4] {
        ranks(world_size, || {
            let (group, _) = join();
            let expected = Outcome::stored("exact");
            for sharding in STAGES {
                let outcome = plain(sharding).outcome(&group);
                assert_close(&outcome.values, &expected.values, 2e-5);
                let [ours, theirs] =
                    [&outcome, &expected].map(|run| run.metrics.map(|value| value.unwrap() as f32));
                assert_close(&ours[..2], &theirs[..2], 1e-4);
                // Under sharding a gradient may come late, and that step then gives the meter no reading.
                let is_metered_alike = (ours[2] / theirs[2] - 1.0).abs() < 1e-2;
                assert!(is_metered_alike || sharding != Sharding::None, "{ours:?}, not {theirs:?}");
            }
        });
    }
}

/// Trains for an epoch, and gives each micro-batch's samples and a number that it has drawn, by step and rank.
fn dealt_and_drawn(group: &Group, device: &Device) -> Vec<(Vec<usize>, u32)> {
    let mut replica = DdpConfig::new().with_seed(1).init(group, Net::new(device), sgd()).unwrap();
    let loader = loader(group, ShardedLoaderConfig::new(3).with_global_batch(20).with_shuffle(2)).unwrap();
    assert_eq!((loader.plan().global_batch, loader.plan().steps_per_epoch), (20, 3));
    let share = (7 - group.rank()).div_ceil(group.world_size());
    assert_eq!([loader.iter().len(), loader.iter().take(2).len()], [3 * share, 2 * share]);
    let mut all = Vec::new();
    let mut own = Vec::new();
    for samples in loader.iter().map(Result::unwrap) {
        let loss = (replica.model().loss(batch(samples[0])), samples.len());
        let drawn = Tensor::<1>::random([1], Distribution::Default, device).into_scalar::<f32>();
        own.push((samples, drawn.to_bits()));
        if !loader.ends_step() {
            replica.accumulate(loss).unwrap();
            continue;
        }
        let report = replica.step(LR, loss).unwrap();
        assert_eq!((report.samples, own.len()), (Some(if loader.ends_epoch() { 10 } else { 20 }), share));
        all.extend(group.exchange(&std::mem::take(&mut own)).unwrap().concat());
    }
    all
}

#[test]
fn ranks_share_each_step_unevenly_and_a_micro_batch_has_its_own_samples_and_draws_on_any() {
    let file = scratch().join("alone");
    ranks(1, || {
        let (group, device) = join();
        let all = dealt_and_drawn(&group, &device);
        std::fs::write(&file, format!("{all:?}")).unwrap();
        let (samples, draws): (Vec<_>, BTreeSet<_>) = all.into_iter().unzip();
        let mut samples = samples.concat();
        samples.sort();
        assert_eq!((samples, draws.len()), (Vec::from_iter(0..50), 21));
    });
    ranks(3, || {
        let (group, device) = join();
        assert_eq!(
            format!("{:?}", dealt_and_drawn(&group, &device)),
            std::fs::read_to_string(&file).unwrap()
        );
    });
}

#[test]
fn impossible_settings_are_refused_with_their_numbers() {
    ranks(3, || {
        let (group, _) = join();
        let refusal = |config| loader(&group, config).unwrap_err();
        let config = || ShardedLoaderConfig::new(8).with_global_batch(24);
        assert_mentions(refusal(config().with_global_batch(0)), &["global_batch", "from 1"]);
        assert_mentions(refusal(config().with_accumulation(2)), &["accumulation", "global_batch"]);
        assert_mentions(refusal(config().with_remainder(Remainder::Exact)), &["global_batch", "evaluation"]);
        assert_mentions(
            refusal(ShardedLoaderConfig::new(8).with_balance(true)),
            &["balance", "global_batch"],
        );
        let too_large = config().with_global_batch(64).with_remainder(Remainder::Drop);
        assert_mentions(refusal(too_large), &["50 samples", "global batch of 64"]);
        let stream = StreamLoaderConfig::new(8).with_workers(2000).init(&group, Ranges(4), Keep);
        assert_mentions(stream.unwrap_err(), &["workers", "at most 1024"]);
    });
}

#[test]
fn a_loop_that_ignores_the_end_of_a_step_is_told_so_on_every_rank() {
    ranks(2, || {
        let (group, device) = join();
        let mut replica = DdpConfig::new().init(&group, Net::new(&device), sgd()).unwrap();
        let before = agreed(&mut replica);
        let loader = loader(&group, ShardedLoaderConfig::new(4).with_global_batch(12)).unwrap();
        let loss = |replica: &Replica<Net>| replica.model().micro_batch(batch(group.rank()));

        loader.iter().next().unwrap().unwrap();
        let error = replica.step(LR, loss(&replica)).unwrap_err();
        assert_mentions(error, &["on rank 0", "accumulate until `loader.ends_step()`"]);

        for _ in loader.iter().take(2) {
            replica.accumulate(loss(&replica)).unwrap();
        }
        assert_mentions(replica.step(LR, MicroBatch::empty()).unwrap_err(), &["next global batch"]);
        assert_eq!(agreed(&mut replica), before);
        replica.step(LR, loss(&replica)).unwrap();
    });
}

#[test]
fn a_layer_that_joins_ranks_needs_one_micro_batch_on_each() {
    ranks(2, || {
        let (group, device) = join();
        let norm = SyncBatchNorm::new(BatchNormConfig::new(5).init(&device), &group);
        let mut replica = DdpConfig::new().init(&group, norm, sgd()).unwrap();
        let mut step_on = |global_batch| {
            let loader = loader(&group, ShardedLoaderConfig::new(4).with_global_batch(global_batch)).unwrap();
            let first = loader.iter().next().unwrap().unwrap()[0];
            let loss = replica.model().forward(wave([4, 5], first, &device)).powi_scalar(3).mean();
            if loader.ends_step() { replica.step(LR, loss).map(drop) } else { replica.accumulate(loss) }
        };
        step_on(8).unwrap();
        assert_mentions(step_on(4).unwrap_err(), &["SyncBatchNorm", "spare batch"]);
        assert_mentions(step_on(12).unwrap_err(), &["SyncBatchNorm", "has 3 and the job 2 ranks"]);
    });
}

#[test]
fn an_idle_rank_adds_nothing_to_a_second_step_on_its_batch_and_counts_again_after_the_epoch() {
    ranks(3, || {
        let (group, device) = join();
        let mut replica = DdpConfig::new().init(&group, Net::new(&device), sgd()).unwrap();
        let mut samples_of_step = |first| {
            let loss = replica.model().loss(batch(first));
            replica.step(LR, (loss, 4)).unwrap().samples.unwrap()
        };
        let per_rank = loader(&group, ShardedLoaderConfig::new(4)).unwrap();
        let global = loader(&group, ShardedLoaderConfig::new(4).with_global_batch(8)).unwrap();
        for (turn, samples) in global.iter().take(2).map(Result::unwrap).enumerate() {
            assert_eq!([samples_of_step(samples[0]), samples_of_step(samples[0])], [8, 8]);
            if turn == 0 {
                assert_eq!(samples_of_step(per_rank.iter().next().unwrap().unwrap()[0]), 12);
            }
        }
        assert_eq!(samples_of_step(group.rank()), 12);
    });
}

#[test]
fn an_idle_rank_of_a_stream_brings_no_rows_to_sync_batch_norm() {
    for world_size in [2, 3] {
        ranks(world_size, || {
            let (group, device) = join();
            let norm = SyncBatchNorm::new(BatchNormConfig::new(5).init(&device), &group);
            let mut replica = DdpConfig::new().init(&group, norm, sgd()).unwrap();
            let loader =
                StreamLoaderConfig::new(4).with_global_batch(8).init(&group, Ranges(4), Keep).unwrap();
            for items in loader.iter().take(2) {
                let items = items.unwrap().unwrap_or_default();
                let x = wave([items.len(), 5], items.iter().sum(), &device);
                let loss = replica.model().forward(x).powi_scalar(3).sum() / items.len().max(1) as f32;
                replica.step(LR, (loss, items.len())).unwrap();
            }
            let outcome = Outcome { values: agreed(&mut replica), metrics: [None; 3] };
            if world_size == 2 && group.rank() == 0 {
                outcome.store("busy");
            }
            group.barrier().unwrap();
            assert_close(&outcome.values, &Outcome::stored("busy").values, 1e-6);
        });
    }
}

#[test]
fn more_ranks_than_micro_batches_end_on_the_same_bits_across_resumes_and_say_so_once() {
    let variants = |sharding| {
        [(Data::Shuffled, "dataset"), (Data::Budgeted, "budget"), (Data::Stream, "stream")]
            .map(|(data, name)| (name, Training { data, steps: 9, ..Training::new(sharding) }))
    };
    ranks(1, || {
        let (group, _) = join();
        variants(Sharding::None).iter().for_each(|(name, training)| training.outcome(&group).store(name));
    });
    let resume = |world_size: usize, sharding, steps: u64| {
        outputs(world_size, || {
            let (group, _) = join();
            for (name, training) in variants(sharding) {
                let folder = Some(&*format!("run-{name}").leak());
                let outcome = Training { steps, folder, balance: true, ..training }.outcome(&group);
                assert!(steps < 9 || outcome == Outcome::stored(name), "{name}");
            }
        })
    };
    let jobs = [
        resume(MICRO_BATCHES + 1, Sharding::None, 1),
        resume(2, Sharding::Optimizer, 2),
        resume(MICRO_BATCHES + 2, Sharding::Parameters, 7),
        resume(MICRO_BATCHES + 1, Sharding::Gradients, 9),
    ];
    let Some(jobs) = jobs.into_iter().collect::<Option<Vec<_>>>() else { return };
    assert_eq!(Vec::from_iter(jobs.iter().map(|output| output.matches("up are idle").count())), [1, 0, 1, 1]);
    let needless = |output: &String| output.matches("`balance` has no effect").count();
    assert_eq!(Vec::from_iter(jobs.iter().map(needless)), [1, 0, 1, 1]);
    assert_mentions(&jobs[2], &["ranks from 6 up", "no micro-batch for them"]);
}

#[test]
fn a_resume_on_other_ranks_warns_only_if_that_changes_the_global_batch() {
    let resume = |world_size, global_batch: Option<usize>, steps: u64| {
        outputs(world_size, || {
            let (group, device) = join();
            let mut replica = DdpConfig::new().init(&group, Net::new(&device), sgd()).unwrap();
            let loader = loader(&group, ShardedLoaderConfig::new(4).with_global_batch(global_batch)).unwrap();
            let run = RunConfig::new(scratch().join("run")).with_resume(true).with_max_steps(steps);
            let mut run = run.init(&mut replica, &[("loader", &loader)]).unwrap();
            for _ in run.batches(loader.cycle()) {
                let loss = replica.model().micro_batch(batch(group.rank()));
                if loader.ends_step() {
                    run.step(&mut replica, LR, loss).unwrap();
                } else {
                    replica.accumulate(loss).unwrap();
                }
            }
            run.finish(&mut replica).unwrap();
            // As an earlier release left it in the folder of an elastic run.
            std::fs::write(scratch().join("run/elastic.json"), r#"{"first_world_size": 2}"#).unwrap();
        })
    };
    let [first, kept, changed] = [resume(2, None, 1), resume(1, Some(8), 2), resume(3, None, 3)];
    let (Some(first), Some(kept), Some(changed)) = (first, kept, changed) else { return };
    assert!(!(first + &kept).contains("to keep it"));
    assert_mentions(
        changed,
        &["world size was 1 and is now 3", "1.50 times", "began on 2 ranks", "--global-batch"],
    );
}

#[test]
fn a_resume_that_forgets_or_changes_the_global_batch_gives_both_sizes_in_one_line() {
    let output = outputs(2, || {
        let (group, _) = join();
        let samples = || InMemDataset::new((0..256).collect());
        let config = || ShardedLoaderConfig::new(16);
        let dataset = |config: ShardedLoaderConfig| config.init(&group, samples(), Keep).unwrap();
        let saved = dataset(config().with_global_batch(64)).save().unwrap();
        for config in [
            config(),
            config().with_global_batch(128),
            config().with_accumulation(3),
            config().with_accumulation(2),
            ShardedLoaderConfig::new(8).with_global_batch(64),
        ] {
            dataset(config).restore(&saved).unwrap();
        }

        let budgeted = |tokens| dataset(config()).with_token_budget(tokens, &[1; 256]).unwrap();
        let saved = budgeted(8).save().unwrap();
        budgeted(4).restore(&saved).unwrap();
        let mut earlier_form: serde_json::Value = serde_json::from_slice(&saved).unwrap();
        earlier_form["step"].as_object_mut().unwrap().remove("mean_samples").unwrap();
        budgeted(8).restore(earlier_form.to_string().as_bytes()).unwrap();

        let stream = |config: StreamLoaderConfig| config.init(&group, Ranges(9), Keep).unwrap();
        let saved = stream(StreamLoaderConfig::new(2).with_global_batch(12)).save().unwrap();
        stream(StreamLoaderConfig::new(2)).restore(&saved).unwrap();
    });
    let Some(output) = output else { return };
    let sizes = |line: &str| Some(line.split_once("the global batch was ")?.1.split(',').next()?.to_owned());
    let expected = [(64, 32), (64, 128), (64, 96), (16, 8), (12, 4)];
    assert_eq!(
        Vec::from_iter(output.lines().filter_map(sizes)),
        expected.map(|(before, now)| format!("{before} and is now {now}"))
    );
}
