//! A global batch that grows.

use burn::data::dataset::InMemDataset;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::data::Keep;
use crate::dealt::{Data, Outcome, Ranges, Training};

fn dataset(group: &Group, config: ShardedLoaderConfig) -> ShardedLoader<usize, Vec<usize>> {
    config.init(group, InMemDataset::new((0..40).collect()), Keep).unwrap()
}

fn first_size() -> ShardedLoaderConfig {
    ShardedLoaderConfig::new(2).with_global_batch(4).with_shuffle(3)
}

fn halving() -> LrScalingConfig {
    LrScalingConfig::new(1.0, 4).with_decay(Decay::Step { epochs: vec![0.4, 1.0, 1.4], factor: 0.5 })
}

#[test]
fn a_run_grows_its_batch_where_the_learning_rate_would_fall_and_records_and_plans_that() {
    let output = outputs(3, || {
        let (group, device) = join();
        let mut replica = DdpConfig::new().init(&group, Net::new(&device), sgd()).unwrap();
        let mut loader = dataset(&group, first_size());
        let schedule = Extra::new(loader.grow_batch(BatchGrowth::UpTo(16), &halving()).unwrap());
        assert_eq!(loader.iter().len(), 4 + 3 * [2, 1, 1][group.rank()]);
        assert_eq!(loader.iter().take(5).len(), 4 + [2, 1, 1][group.rank()]);
        let run = RunConfig::new(scratch().join("run")).with_epochs(2);
        let mut run = run.init(&mut replica, &[("loader", &loader), ("schedule", &schedule)]).unwrap();
        let mut metrics = Vec::new();
        for samples in run.batches(loader.cycle()) {
            let samples = samples.unwrap();
            let loss = (replica.model().loss(batch(samples[0])) * 1e-3, samples.len());
            if loader.ends_step() {
                metrics.extend(run.step(&mut replica, schedule.step(), loss).unwrap());
            } else {
                replica.accumulate(loss).unwrap();
            }
        }
        run.finish(&mut replica).unwrap();
        let sizes = [4, 4, 4, 4, 8, 8, 8, 16, 16, 8];
        assert_eq!(Vec::from_iter(metrics.iter().map(|step| step.samples.unwrap())), sizes);
        assert_eq!(Vec::from_iter(metrics.iter().map(|step| step.scalars["global_batch"] as usize)), sizes);
        assert_eq!(Vec::from_iter(metrics.iter().map(|step| step.lr.unwrap()))[6..], [1.0, 1.0, 0.5, 0.25]);
    });
    output.iter().for_each(|output| assert_mentions(output, &["step 1/10", "batch 4"]));
}

#[test]
fn max_steps_counts_steps_of_the_first_size_also_when_a_resume_raises_it() {
    ranks(1, || {
        let (group, device) = join();
        let steps_until = |base_steps| {
            let mut replica = DdpConfig::new().init(&group, Net::new(&device), sgd()).unwrap();
            let mut loader = dataset(&group, first_size());
            loader.grow_batch(BatchGrowth::UpTo(16), &halving()).unwrap();
            let run = RunConfig::new(scratch().join("run")).with_resume(true).with_max_steps(base_steps);
            let mut run = run.init(&mut replica, &[("loader", &loader)]).unwrap();
            for _ in run.batches(loader.cycle()) {
                let loss = replica.model().micro_batch(batch(0));
                if loader.ends_step() {
                    _ = run.step(&mut replica, LR, loss).unwrap()
                } else {
                    replica.accumulate(loss).unwrap()
                }
            }
            run.finish(&mut replica).unwrap();
            replica.steps()
        };
        assert_eq!([8, 8, 14].map(steps_until), [6, 6, 8]);
    });
}

#[test]
fn every_step_has_the_learning_rate_of_its_own_size_after_epochs_were_left_early() {
    ranks(1, || {
        let (group, device) = join();
        let mut replica = DdpConfig::new().init(&group, Net::new(&device), sgd()).unwrap();
        let mut loader = dataset(&group, first_size());
        let sizes = BatchGrowth::ByStep(vec![(1, 16)]);
        let schedule = Extra::new(loader.grow_batch(sizes, &LrScalingConfig::new(4.0, 4)).unwrap());
        for most_steps in [1, 9, 2, 9, 9] {
            let mut samples = 0;
            for items in loader.iter().take(most_steps) {
                samples += items.unwrap().len();
                let loss = replica.model().micro_batch(batch(0));
                if loader.ends_step() {
                    assert_eq!(schedule.step(), std::mem::take(&mut samples) as f64);
                    replica.step(0.0, loss).unwrap();
                } else {
                    replica.accumulate(loss).unwrap();
                }
            }
        }
    });
}

/// All ranks' items in each step of an epoch.
fn steps_of(group: &Group, loader: &impl Loader<Batch: Into<Option<Vec<usize>>>>) -> Vec<Vec<usize>> {
    let mut steps = Vec::new();
    let mut own = Vec::new();
    for items in loader.iter() {
        own.extend(items.unwrap().into().unwrap_or_default());
        if loader.ends_step() {
            steps.push(group.exchange(&std::mem::take(&mut own)).unwrap().concat());
        }
    }
    steps
}

#[test]
fn own_sizes_give_every_sample_of_a_dataset_or_a_stream_once_an_epoch() {
    ranks(2, || {
        let (group, _) = join();
        let sizes = BatchGrowth::ByStep(vec![(2, 12), (4, 8)]);
        let constant = LrScalingConfig::new(1.0, 4);
        let mut samples = dataset(&group, first_size());
        samples.grow_batch(sizes.clone(), &constant).unwrap();
        let stream = StreamLoaderConfig::new(2).with_global_batch(4).with_shuffle(1).with_buffer(12);
        let mut stream = stream.init(&group, Ranges(12), Keep).unwrap();
        stream.grow_batch(sizes, &constant).unwrap();
        for first_sizes in [[4, 4, 12, 12, 8], [8; 5]] {
            for (steps, count) in
                [(steps_of(&group, &samples), 40), (steps_of(&group, &stream), Ranges(12).items())]
            {
                assert_eq!(Vec::from_iter(steps.iter().map(Vec::len))[..5], first_sizes);
                let mut all = steps.concat();
                all.sort();
                assert_eq!(all, Vec::from_iter(0..count));
            }
        }
    });
}

#[test]
fn a_batch_that_grows_gives_the_same_bits_across_resumes_on_other_ranks() {
    let variants = |sharding| {
        [(Data::Shuffled, "dataset"), (Data::Budgeted, "budget"), (Data::Stream, "stream")].map(
            |(data, name)| {
                (
                    name,
                    Training {
                        data,
                        steps: 16,
                        growth: Some(BatchGrowth::UpTo(70)),
                        ..Training::new(sharding)
                    },
                )
            },
        )
    };
    ranks(1, || {
        let (group, _) = join();
        for (name, training) in variants(Sharding::None) {
            let (outcome, micro_batches) = training.run(&group);
            assert!(micro_batches[0] == 6 && micro_batches.contains(&18), "{micro_batches:?}");
            outcome.store(name);
        }
    });
    for (world_size, sharding, steps) in
        [(2, Sharding::None, 3), (7, Sharding::Parameters, 8), (3, Sharding::Gradients, 16)]
    {
        ranks(world_size, || {
            let (group, _) = join();
            for (name, training) in variants(sharding) {
                let folder = Some(&*format!("run-{name}").leak());
                let outcome = Training { steps, folder, balance: true, ..training }.outcome(&group);
                assert!(steps < 16 || outcome == Outcome::stored(name), "{name}");
            }
        });
    }
}

#[test]
fn growth_needs_a_global_batch_and_resumes_only_from_the_same_first_size() {
    ranks(1, || {
        let (group, _) = join();
        let grown = |config| {
            let mut loader = dataset(&group, config);
            loader.grow_batch(BatchGrowth::UpTo(16), &halving()).map(|_| loader)
        };
        assert_mentions(grown(ShardedLoaderConfig::new(2)).unwrap_err(), &["with_global_batch"]);
        let saved = grown(first_size()).unwrap().save().unwrap();
        let error = grown(first_size().with_global_batch(8)).unwrap().restore(&saved).unwrap_err();
        assert_mentions(error, &["began at 4", "grows from 8"]);
        assert_mentions(
            dataset(&group, first_size()).restore(&saved).unwrap_err(),
            &["`grow_batch` as before"],
        );

        // A dataset's batch can start to grow at a resume.
        let fixed = dataset(&group, first_size());
        fixed.set_epoch(1);
        let mut late = grown(first_size()).unwrap();
        late.restore(&fixed.save().unwrap()).unwrap();
        assert_eq!(steps_of(&group, &late)[0].len(), 16);
    });
}
