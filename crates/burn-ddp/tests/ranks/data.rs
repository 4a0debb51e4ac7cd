//! What the loader hands to each rank.

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError, InMemDataset};
use burn::lr_scheduler::LrScheduler;
use burn::tensor::{Device, Int, Tensor, TensorData};
use burn_ddp::{Group, LrScalingConfig, Remainder, Resumable, ShardedLoader, ShardedLoaderConfig};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::{join, outputs};

pub struct Keep;

impl<I> Batcher<I, Vec<I>> for Keep {
    fn batch(&self, items: Vec<I>, _: &Device) -> Vec<I> {
        items
    }
}

fn loader(group: &Group, config: ShardedLoaderConfig, len: usize) -> ShardedLoader<usize, Vec<usize>> {
    config.init(group, InMemDataset::new((0..len).collect()), Keep).unwrap()
}

fn epoch(loader: &ShardedLoader<usize, Vec<usize>>) -> Vec<usize> {
    loader.iter().flat_map(Result::unwrap).collect()
}

fn sorted(shares: Vec<Vec<usize>>) -> Vec<usize> {
    let mut all = shares.concat();
    all.sort();
    all
}

#[test]
fn evaluation_counts_10_or_3_samples_on_4_ranks_exactly_once() {
    ranks(4, || {
        let (group, _) = join();
        for len in [10, 3, 0] {
            let own = epoch(&loader(&group, ShardedLoaderConfig::evaluation(2), len));
            assert_eq!(sorted(group.exchange(&own).unwrap()), Vec::from_iter(0..len));
            assert_eq!(group.sum(own.len() as f64).unwrap(), len as f64);
            let mean = group.mean(own.iter().sum::<usize>() as f64, own.len()).unwrap();
            assert!(len == 0 || mean == (len - 1) as f64 / 2.0);
        }
    });
}

#[test]
fn every_epoch_has_a_new_order_even_after_a_break_and_threads_do_not_change_it() {
    ranks(2, || {
        let (group, _) = join();
        let config = ShardedLoaderConfig::new(3).with_shuffle(7);
        let [threaded, inline] =
            [3, 0].map(|workers| loader(&group, config.clone().with_workers(workers), 40));
        let orders = [(); 3].map(|()| epoch(&inline));
        assert!(orders[0] != orders[1] && orders[1] != orders[2]);
        assert_eq!(threaded.iter().next().unwrap().unwrap(), orders[0][..3]);
        assert_eq!(epoch(&threaded), orders[1]);
        threaded.set_epoch(0);
        assert_eq!(epoch(&threaded), orders[0]);
    });
}

#[test]
fn augmentation_depends_on_the_sample_and_the_epoch_but_not_on_the_rank() {
    for world_size in [1, 3] {
        ranks(world_size, || {
            let (group, _) = join();
            let loader = loader(&group, ShardedLoaderConfig::new(2).with_shuffle(7), 12);
            let loader = loader.with_augmentation(|sample, rng| sample << 32 | rng.below(1 << 32));
            let mut draws = [(); 2].map(|()| sorted(group.exchange(&epoch(&loader)).unwrap())).concat();
            std::fs::write(scratch().join(format!("{world_size}-{}", group.rank())), format!("{draws:?}"))
                .unwrap();
            draws = sorted(vec![draws.iter().map(|draw| draw & 0xffff_ffff).collect()]);
            draws.dedup();
            assert_eq!(draws.len(), 24);
        });
    }
    let [one, three] = ["1-0", "3-2"].map(|name| std::fs::read(scratch().join(name)).unwrap());
    assert_eq!(one, three);
}

#[test]
fn the_schedule_ticks_once_a_step_at_any_world_size() {
    for (world_size, accumulation) in [(1, 4), (2, 2), (4, 1)] {
        ranks(world_size, || {
            let (group, _) = join();
            for (remainder, steps) in [(Remainder::Pad, 4), (Remainder::Drop, 3)] {
                let config =
                    ShardedLoaderConfig::new(2).with_accumulation(accumulation).with_remainder(remainder);
                let loader = loader(&group, config, 27);
                let mut lr = LrScalingConfig::new(1.0, 2)
                    .with_warmup_epochs(3.0 / steps as f64)
                    .init(loader.plan())
                    .unwrap();
                let rates: Vec<_> =
                    loader.iter().filter(|_| loader.ends_step()).map(|_| lr.step() as f32).collect();
                assert_eq!(rates, [1.0, 2.0, 3.0, 4.0][..steps]);
            }
        });
    }
}

#[test]
fn another_world_size_finishes_the_epoch_with_no_sample_repeated_or_skipped() {
    let config = ShardedLoaderConfig::new(2).with_shuffle(1).with_remainder(Remainder::Exact);
    ranks(4, || {
        let (group, _) = join();
        let loader = loader(&group, config.clone(), 41);
        let mut batches = loader.iter();
        let seen = group.exchange(&[(); 2].map(|()| batches.next().unwrap().unwrap()).concat()).unwrap();
        if group.rank() == 0 {
            std::fs::write(
                scratch().join("saved"),
                serde_json::json!((seen, loader.save().unwrap())).to_string(),
            )
            .unwrap();
        }
    });
    ranks(3, || {
        let (group, _) = join();
        let (mut seen, saved): (Vec<Vec<usize>>, Vec<u8>) =
            serde_json::from_slice(&std::fs::read(scratch().join("saved")).unwrap()).unwrap();
        assert_mentions(loader(&group, config.clone(), 40).restore(&saved).unwrap_err(), &["41 samples"]);
        let mut loader = loader(&group, config.clone(), 41);
        loader.restore(&saved).unwrap();
        seen.extend(group.exchange(&epoch(&loader)).unwrap());
        assert_eq!((sorted(seen), loader.epoch()), (Vec::from_iter(0..41), 1));
    });
}

struct Broken;

impl Dataset<usize> for Broken {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        assert!(index != 2, "on purpose");
        if index == 1 { Err(DatasetError::new(std::io::Error::other("bad sector"))) } else { Ok(index) }
    }

    fn len(&self) -> usize {
        3
    }
}

#[test]
fn bad_datasets_are_errors() {
    ranks(2, || {
        let (group, _) = join();
        let init = |config: ShardedLoaderConfig, len| {
            config.init(&group, InMemDataset::new(vec![0; len]), Keep).unwrap_err()
        };
        assert_mentions(
            init(ShardedLoaderConfig::new(2), 5 + group.rank()),
            &["`dataset length` is 6 on rank 1"],
        );
        assert_mentions(
            init(ShardedLoaderConfig::new(4).with_remainder(Remainder::Drop), 7),
            &["7 samples", "batch of 8"],
        );
        let loader = ShardedLoaderConfig::evaluation(1).init(&group, Broken, Keep).unwrap();
        let error = loader.iter().find_map(Result::err).unwrap();
        assert_mentions(error, &[["panicked", "sample 1: bad sector"][group.rank()]]);
    });
}

#[test]
fn a_batch_larger_than_the_data_is_planned_as_the_data() {
    ranks(2, || {
        let (group, _) = join();
        for (size, accumulation, expected) in [(8000, 1, (100, 1)), (10, 800, (100, 1)), (30, 1, (60, 2))] {
            let config = ShardedLoaderConfig::new(size).with_accumulation(accumulation);
            let plan = config.init(&group, InMemDataset::new((0..100).collect()), Keep).unwrap().plan();
            assert_eq!((plan.global_batch, plan.steps_per_epoch), expected);
        }
    });
}

#[test]
fn uneven_outputs_are_gathered_in_rank_order() {
    ranks(3, || {
        let (group, device) = join();
        let rows = |range: std::ops::Range<usize>| {
            let values = Vec::from_iter(2 * range.start as i32..2 * range.end as i32);
            Tensor::<2, Int>::from_data(TensorData::new(values, [range.len(), 2]), &device)
        };
        let all = group.all_gather_uneven(rows([0..3, 3..3, 3..4][group.rank()].clone())).unwrap();
        assert_eq!(all.into_data(), rows(0..4).into_data());
        assert_eq!(group.all_gather_uneven(rows(0..0).float()).unwrap().dims(), [0, 2]);
    });
}

#[test]
fn a_resume_that_forgets_or_changes_the_sampling_weights_says_so() {
    let output = outputs(2, || {
        let (group, _) = join();
        let plain = || loader(&group, ShardedLoaderConfig::new(1), 2);
        let weighted = |first| plain().with_weights(&[first, 1.0]).unwrap();
        let saved = weighted(3.0).save().unwrap();
        for mut loader in [weighted(3.0), weighted(2.0), plain()] {
            loader.restore(&saved).unwrap();
        }
        let earlier_form = br#"{"position":{"epoch":0,"offset":0},"samples":2,"shuffle":null}"#;
        weighted(3.0).restore(earlier_form).unwrap();
    });
    assert!(output.is_none_or(|output| output.matches("sampling weights differ").count() == 2));
}
