//! A loader's workers augment and run its batcher, and change no result.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{ThreadId, current};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::{DropoutConfig, LinearConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::data::Keep;
use crate::dealt::Ranges;

/// Gives a batch, and the thread that made it.
struct Stack {
    adds_noise: bool,
}

impl Batcher<usize, (Tensor<2>, ThreadId)> for Stack {
    fn batch(&self, samples: Vec<usize>, device: &Device) -> (Tensor<2>, ThreadId) {
        assert!(!samples.contains(&1000), "on purpose");
        let x = Tensor::cat(samples.iter().map(|sample| wave([1, 5], *sample, device)).collect(), 0);
        (if self.adds_noise { x.random_like(Distribution::Default) + x } else { x }, current().id())
    }
}

type Loader = ShardedLoader<usize, (Tensor<2>, ThreadId)>;

fn loader(group: &Group, config: ShardedLoaderConfig, adds_noise: bool) -> Loader {
    config.init(group, InMemDataset::new((0..96).collect()), Stack { adds_noise }).unwrap()
}

/// How many of `threads` are not this one, and how many different ones those are.
fn on_workers(mut threads: Vec<ThreadId>) -> (usize, usize) {
    threads.retain(|thread| *thread != current().id());
    (threads.len(), HashSet::<&ThreadId>::from_iter(&threads).len())
}

#[test]
fn eight_workers_run_the_batcher_unless_it_draws_and_the_weights_stay_the_same() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        let train = |loading: ShardedLoaderConfig, adds_noise| {
            let loader = loader(&group, loading.with_shuffle(1), adds_noise);
            let config = config(Sharding::Parameters).with_seed(3);
            let model = LinearConfig::new(5, 3).init(&config.device(&group));
            let mut replica = config.init(&group, model, sgd()).unwrap();
            let mut threads = Vec::new();
            for batch in loader.iter() {
                let (x, thread) = batch.unwrap();
                threads.push(thread);
                let loss = DropoutConfig::new(0.3).init().forward(replica.model().forward(x)).square().mean();
                if loader.ends_step() { replica.step(LR, loss).map(drop) } else { replica.accumulate(loss) }
                    .unwrap();
            }
            (agreed(&mut replica), on_workers(threads))
        };
        let per_rank = ShardedLoaderConfig::new(2).with_accumulation(3);
        for loading in [per_rank, ShardedLoaderConfig::new(2).with_global_batch(12)] {
            // Of the 24 batches, the first step's are made before the batcher has been tried.
            for (adds_noise, expected) in [(false, (21, 8)), (true, (0, 0))] {
                let (weights, _) = train(loading.clone().with_workers(0), adds_noise);
                assert_eq!(train(loading.clone().with_workers(8), adds_noise), (weights, expected));
            }
        }
    });
}

#[test]
fn workers_run_the_batcher_without_a_replica_and_in_an_evaluation() {
    ranks(1, || {
        let group = GroupConfig::new().init().unwrap();
        let check = || {
            for (adds_noise, expected) in [(false, (47, 8)), (true, (0, 0))] {
                let [inline, threaded] = [0, 8].map(|workers| {
                    let loader =
                        loader(&group, ShardedLoaderConfig::evaluation(2).with_workers(workers), adds_noise);
                    group.device().seed(1);
                    let (batches, threads): (Vec<_>, _) = loader.iter().map(Result::unwrap).unzip();
                    (Tensor::cat(batches, 0).into_data(), on_workers(threads))
                });
                assert_eq!(threaded, (inline.0, expected));
            }
        };
        check();
        let mut replica = DdpConfig::new().init(&group, Net::new(&group.device().autodiff()), sgd()).unwrap();
        replica.evaluate(|_| check()).unwrap();
    });
}

#[test]
fn batches_that_workers_made_before_the_replica_was_built_follow_its_device() {
    ranks(1, || {
        let group = GroupConfig::new().init().unwrap();
        let loader = loader(&group, ShardedLoaderConfig::new(2).with_workers(2), false);
        let mut batches = loader.iter().map(Result::unwrap);
        batches.nth(2).unwrap();
        let config = config(Sharding::Parameters);
        let device = config.device(&group);
        let _replica = config.init(&group, Net::new(&device), sgd()).unwrap();
        let (x, _) = batches.next().unwrap();
        assert_eq!(x.device().gradient_checkpointing_strategy(), device.gradient_checkpointing_strategy());
        assert_eq!(x.into_data(), Stack { adds_noise: false }.batch(vec![6, 7], &device).0.into_data());
    });
}

#[test]
fn a_batcher_that_panics_on_a_worker_is_an_error() {
    ranks(1, || {
        let group = GroupConfig::new().init().unwrap();
        let samples = InMemDataset::new(vec![0, 1000]);
        let loader = ShardedLoaderConfig::new(1)
            .with_workers(2)
            .init(&group, samples, Stack { adds_noise: false })
            .unwrap();
        assert_mentions(loader.iter().find_map(Result::err).unwrap(), &["batcher panicked"]);
    });
}

/// Gives the number of its calls so far.
struct Counting(AtomicUsize);

impl Batcher<usize, usize> for Counting {
    fn batch(&self, _: Vec<usize>, _: &Device) -> usize {
        self.0.fetch_add(1, Relaxed)
    }
}

#[test]
fn by_default_a_batcher_with_state_is_called_once_for_each_batch_that_the_loop_takes() {
    ranks(1, || {
        let (group, device) = join();
        let samples = InMemDataset::new((0..96).collect());
        let loader = ShardedLoaderConfig::new(2).init(&group, samples, Counting(0.into())).unwrap();
        let mut replica = DdpConfig::new().init(&group, Net::new(&device), sgd()).unwrap();
        for (step, calls) in (0..2).flat_map(|_| Iterator::take(loader.iter(), 5)).enumerate() {
            assert_eq!(calls.unwrap(), step);
            replica.step(LR, replica.model().loss(batch(step))).unwrap();
        }
    });
}

#[test]
fn a_streams_workers_run_the_batcher_unless_it_draws_and_the_weights_stay_the_same_across_resumes() {
    ranks(2, || {
        let group = GroupConfig::new().init().unwrap();
        // Each of the `stops` ends a run, which the next resumes.
        let train = |folder: String, loading: StreamLoaderConfig, adds_noise, stops: &[u64]| {
            let mut threads = Vec::new();
            let mut run_until = |steps: &u64| {
                let loading = loading.clone().with_shuffle(1).with_buffer(12);
                let loader = loading.init(&group, Ranges(9), Stack { adds_noise }).unwrap();
                let loader = loader.with_augmentation(|item, rng| item + rng.below(50));
                let config = config(Sharding::Parameters).with_seed(3);
                let model = settled(LinearConfig::new(5, 3).init(&config.device(&group)));
                let mut replica = config.init(&group, model, sgd()).unwrap();
                let run = RunConfig::new(scratch().join(&folder)).with_resume(true).with_max_steps(*steps);
                let mut run = run.init(&mut replica, &[("loader", &loader)]).unwrap();
                for batch in run.batches(loader.cycle()) {
                    let loss = batch.unwrap().map(|(x, thread)| {
                        threads.push(thread);
                        DropoutConfig::new(0.3).init().forward(replica.model().forward(x)).square().mean()
                    });
                    if loader.ends_step() {
                        run.step(&mut replica, LR, loss).unwrap();
                    } else {
                        replica.accumulate(loss).unwrap();
                    }
                }
                run.finish(&mut replica).unwrap();
                (loader.epoch(), agreed(&mut replica))
            };
            let ends = Vec::from_iter(stops.iter().map(&mut run_until));
            (ends.last().unwrap().clone(), on_workers(threads).0 > 0)
        };
        let per_rank = StreamLoaderConfig::new(2).with_accumulation(3);
        let global = StreamLoaderConfig::new(2).with_global_batch(12);
        for (name, loading) in [("per-rank", per_rank), ("global", global)] {
            for adds_noise in [false, true] {
                let with = |workers, stops| {
                    let folder = format!("{name}-{adds_noise}-{workers}");
                    train(folder, loading.clone().with_workers(workers), adds_noise, stops)
                };
                let (end, used_workers) = with(0, &[24]);
                assert!(end.0 > 0 && !used_workers);
                assert_eq!(with(1, &[4, 24]), (end.clone(), false));
                assert_eq!(with(3, &[1, 7, 24]), (end, !adds_noise));
            }
        }
    });
}

#[test]
fn a_streams_augmentation_depends_on_the_epoch_and_the_item_and_not_on_the_ranks_or_the_workers() {
    // With two parts, three ranks must share one.
    for (world_size, workers) in [(1, 0), (3, 1), (2, 4)] {
        ranks(world_size, || {
            let (group, _) = join();
            let config = StreamLoaderConfig::new(2).with_shuffle(1).with_workers(workers);
            let loader = config.init(&group, Ranges(2).map(|item| (item, 0)), Keep).unwrap();
            let main = current().id();
            let loader = loader.with_augmentation(move |(item, _), rng| {
                assert_eq!(current().id() == main, workers == 0);
                (item, rng.bits())
            });
            let epochs = [(); 2].map(|()| {
                let own = Vec::from_iter(loader.iter().flat_map(Result::unwrap).flatten());
                BTreeMap::from_iter(group.exchange(&own).unwrap().concat())
            });
            let draws = HashSet::<&u64>::from_iter(epochs.iter().flat_map(BTreeMap::values));
            assert_eq!(draws.len(), 2 * Ranges(2).items());
            let file = scratch().join("alone");
            if world_size == 1 {
                std::fs::write(&file, format!("{epochs:?}")).unwrap();
            }
            assert_eq!(format!("{epochs:?}"), std::fs::read_to_string(file).unwrap());
        });
    }
}

#[test]
fn batches_that_a_streams_workers_made_follow_a_new_replicas_device() {
    ranks(1, || {
        let group = GroupConfig::new().init().unwrap();
        let loading = StreamLoaderConfig::new(2).with_workers(2);
        let loader = loading.init(&group, Ranges(9), Stack { adds_noise: false }).unwrap();
        let mut batches = loader.iter().flat_map(Result::unwrap);
        let mut first = DdpConfig::new().init(&group, Net::new(&group.device().autodiff()), sgd()).unwrap();
        batches.next().unwrap();
        first.step(LR, first.model().loss(batch(0))).unwrap();
        assert_ne!(batches.nth(9).unwrap().1, current().id());
        let config = config(Sharding::Parameters);
        let device = config.device(&group);
        let _second = config.init(&group, Net::new(&device), sgd()).unwrap();
        let (x, _) = batches.next().unwrap();
        assert_eq!(x.device().gradient_checkpointing_strategy(), device.gradient_checkpointing_strategy());
        assert_eq!(x.into_data(), Stack { adds_noise: false }.batch(vec![22, 23], &device).0.into_data());
    });
}
