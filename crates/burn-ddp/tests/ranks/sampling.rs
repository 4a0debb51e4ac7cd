//! Lazy shuffles, weights and token budgets.

use burn::data::dataset::{Dataset, DatasetError, InMemDataset};
use burn_ddp::{DistributedSampler, Group, Remainder, Resumable, ShardedLoader, ShardedLoaderConfig};
use burn_ddp_testkit::{assert_mentions, limit_memory, ranks, scratch};

use crate::common::join;
use crate::data::Keep;

/// The numbers below its own.
pub struct Numbers(pub usize);

impl Dataset<usize> for Numbers {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        Ok(index)
    }

    fn len(&self) -> usize {
        self.0
    }
}

type Loader = ShardedLoader<usize, Vec<usize>>;

fn batches(loader: &Loader) -> Vec<Vec<usize>> {
    loader.iter().map(Result::unwrap).collect()
}

/// These are what release 1abb1d2 gives.
#[test]
fn the_default_order_has_not_changed() {
    let sampler = DistributedSampler::new(12, 1, 2).unwrap().with_shuffle(7);
    assert_eq!([sampler.indices(0), sampler.indices(3)], [[6, 4, 3, 2, 5, 11], [11, 3, 1, 8, 0, 9]]);
}

#[test]
fn a_billion_samples_are_shuffled_lazily_in_50_mib_and_the_default_names_that_cure() {
    ranks(1, || {
        limit_memory(50 << 20);
        let sampler = DistributedSampler::new(1_000_000_000, 3, 8).unwrap();
        let indices = sampler.clone().with_lazy_shuffle(1).iter(0).unwrap();
        assert_eq!(indices.len(), 125_000_000);
        let mean = indices.take(100_000).sum::<usize>() / 100_000;
        assert!(mean.abs_diff(500_000_000) < 5_000_000, "{mean}");
        assert_mentions(sampler.with_shuffle(1).iter(0).err().unwrap(), &["1000000000", "with_lazy_shuffle"]);
    });
    ranks(2, || {
        let (group, _) = join();
        let config = ShardedLoaderConfig::new(4);
        let error = config.clone().with_shuffle(1).init(&group, Numbers(1 << 45), Keep).unwrap_err();
        assert_mentions(error, &["MiB are free", "with_lazy_shuffle"]);
        let loader = config.with_lazy_shuffle(1).init(&group, Numbers(1 << 45), Keep).unwrap();
        assert!(
            loader.iter().next().unwrap().unwrap().iter().all(|index| (1 << 30..1 << 45).contains(index))
        );
    });
}

fn lengths() -> Vec<usize> {
    (0..90).map(|index| 1 + index * index % 23).collect()
}

fn kinds(group: &Group, config: ShardedLoaderConfig) -> [Loader; 3] {
    let loader = || config.init(group, Numbers(90), Keep).unwrap();
    let weights: Vec<_> = (0..90).map(|index| f64::from(index % 3)).collect();
    [loader(), loader().with_weights(&weights).unwrap(), loader().with_token_budget(48, &lengths()).unwrap()]
}

#[test]
fn each_kind_of_order_goes_on_at_another_world_size_and_the_saved_shuffle_wins() {
    let file = |kind: usize| scratch().join(kind.to_string());
    let config = ShardedLoaderConfig::new(9).with_remainder(Remainder::Exact);
    let joined = |group: &Group, own: Vec<Vec<usize>>| {
        let mut all = group.exchange(&own).unwrap().concat().concat();
        all.sort();
        all
    };
    ranks(2, || {
        let (group, _) = join();
        for (kind, loader) in kinds(&group, config.clone().with_lazy_shuffle(5)).iter().enumerate() {
            let mut epoch = loader.iter().map(Result::unwrap);
            epoch.nth(1).unwrap();
            let saved = (loader.save().unwrap(), joined(&group, epoch.collect()));
            assert!((1..90).contains(&saved.1.len()));
            if group.rank() == 0 {
                std::fs::write(file(kind), serde_json::to_vec(&saved).unwrap()).unwrap();
            }
        }
    });
    ranks(3, || {
        let (group, _) = join();
        let read = |kind| {
            serde_json::from_slice::<(Vec<u8>, Vec<usize>)>(&std::fs::read(file(kind)).unwrap()).unwrap()
        };
        let mut loaders = kinds(&group, config.clone().with_shuffle(6));
        assert_mentions(loaders[0].restore(&read(2).0).unwrap_err(), &["token budget"]);
        for (kind, loader) in loaders.iter_mut().enumerate() {
            loader.restore(&read(kind).0).unwrap();
            assert_eq!(joined(&group, batches(loader)), read(kind).1, "kind {kind}");
        }
    });
}

#[test]
fn ranks_take_the_planned_steps_under_weights_and_a_token_budget() {
    ranks(3, || {
        let (group, _) = join();
        for remainder in [Remainder::Pad, Remainder::Drop] {
            let config =
                ShardedLoaderConfig::new(9).with_accumulation(2).with_shuffle(1).with_remainder(remainder);
            let [_, weighted, packed] = kinds(&group, config);
            for loader in [&weighted, &packed] {
                let steps = loader.cycle().map(|_| (loader.ends_step(), loader.epoch()));
                let steps = steps.take_while(|(_, epoch)| *epoch < 2).filter(|(ends, _)| *ends).count() + 1;
                assert_eq!(group.exchange(&steps).unwrap(), [2 * loader.plan().steps_per_epoch; 3]);
            }
            assert!(batches(&weighted).concat().iter().all(|index| index % 3 != 0));
            let first = batches(&packed);
            let lengths = lengths();
            assert!(first.iter().all(|batch| batch.iter().all(|index| lengths[*index] * batch.len() <= 48)));
            assert_ne!(batches(&packed), first);
        }
    });
}

#[test]
fn a_sample_that_is_drawn_twice_is_augmented_in_two_ways() {
    let (group, _) = join();
    let loader = ShardedLoaderConfig::new(2).init(&group, InMemDataset::new(vec![0, 0]), Keep).unwrap();
    let loader = loader.with_weights(&[0.0, 1.0]).unwrap().with_augmentation(|_, rng| rng.below(1 << 40));
    let [batch] = &batches(&loader)[..] else { panic!("one batch") };
    assert_ne!(batch[0], batch[1]);
}

#[test]
fn weights_and_lengths_that_differ_by_rank_or_do_not_fit_are_refused() {
    ranks(2, || {
        let (group, _) = join();
        let loader = || ShardedLoaderConfig::new(4).init(&group, Numbers(2), Keep).unwrap();
        for (refused, cause) in [
            (loader().with_weights(&[1.0, group.rank() as f64]), "weights` is"),
            (loader().with_token_budget(9, &[1, 1 + group.rank()]), "on rank 1"),
            (loader().with_token_budget(9, &[1, 10]), "sample 1 has 10 tokens"),
            (loader().with_token_budget(9, &[1]), "as many lengths"),
            (loader().with_weights(&[1.0; 2]).unwrap().with_token_budget(9, &[1, 1]), "both"),
        ] {
            assert_mentions(refused.unwrap_err(), &[cause]);
        }
    });
}
