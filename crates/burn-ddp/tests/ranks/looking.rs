//! Looking at a loader does not move it.

use burn::data::dataset::InMemDataset;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::data::Keep;
use crate::dealt::Ranges;

type Loader = ShardedLoader<usize, Vec<usize>>;

/// Six batches a rank.
fn loader(group: &Group, config: ShardedLoaderConfig) -> Loader {
    config.init(group, InMemDataset::new((0..24).collect()), Keep).unwrap()
}

fn shuffled(group: &Group) -> Loader {
    loader(group, ShardedLoaderConfig::new(2).with_shuffle(1))
}

fn replica(group: &Group) -> Replica<Net> {
    config(Sharding::None).init(group, Net::new(&group.device().autodiff()), sgd()).unwrap()
}

fn step(replica: &mut Replica<Net>) -> Result<StepReport, DdpError> {
    replica.step(LR, replica.model().loss(batch(replica.group().rank())))
}

/// This rank's samples of a pass that is trained on.
fn train_on(
    replica: &mut Replica<Net>,
    batches: impl Iterator<Item = Result<Vec<usize>, DdpError>>,
) -> Vec<usize> {
    batches.flat_map(|samples| step(replica).and(samples).unwrap()).collect()
}

#[test]
fn a_run_has_all_its_steps_however_its_loader_was_looked_at() {
    let looks: [fn(&Loader); 6] = [
        |loader| assert_eq!(loader.iter().len(), 6),
        |loader| assert_eq!(loader.iter().count(), 6),
        |loader| assert!(loader.iter().next().is_some()),
        |loader| assert!(loader.cycle().next().is_some()),
        |loader| loader.iter().take(1).for_each(drop),
        |loader| loader.iter().for_each(drop),
    ];
    ranks(2, || {
        let (group, _) = join();
        for look in looks {
            let loader = shuffled(&group);
            let mut replica = replica(&group);
            look(&loader);
            let mut run =
                RunConfig::default().with_epochs(2).init(&mut replica, &[("loader", &loader)]).unwrap();
            for _ in run.batches(loader.cycle()) {
                step(&mut replica).unwrap();
                if loader.ends_epoch() {
                    assert_eq!(replica.evaluate(|_| loader.iter().flatten().flatten().count()).unwrap(), 12);
                }
                run.end_step(&mut replica).unwrap();
            }
            assert_eq!(replica.steps(), 12);
        }
    });
}

#[test]
fn each_sample_is_trained_on_once_although_rank_0_alone_has_looked_at_a_batch() {
    ranks(2, || {
        let (group, _) = join();
        let loader = shuffled(&group);
        let calm = shuffled(&group);
        let mut kept_open = loader.iter();
        let looked = (group.rank() == 0).then(|| kept_open.next().unwrap().unwrap());
        let mut replica = replica(&group);
        for _ in 0..2 {
            let own = train_on(&mut replica, loader.iter());
            assert_eq!(own, train_on(&mut replica, calm.iter()));
            let mut all = group.exchange(&own).unwrap().concat();
            all.sort();
            assert_eq!(all, Vec::from_iter(0..24));
            assert_eq!(looked.is_some(), (group.rank() == 0).then(|| loader.iter().next()).is_some());
        }
    });
}

#[test]
fn a_whole_pass_on_one_rank_is_an_error_before_any_update() {
    ranks(2, || {
        let (group, _) = join();
        let loader = shuffled(&group);
        let mut replica = replica(&group);
        loader.iter().filter(|_| true).take(99 * group.rank()).for_each(drop);
        let mut batches = loader.iter();
        batches.next();
        assert_mentions(step(&mut replica).unwrap_err(), &["different places of loader 1", "rank 1 epoch 1"]);
        assert_eq!(replica.steps(), 0);
    });
}

#[test]
fn every_pass_of_an_evaluation_loader_starts_at_its_first_sample() {
    ranks(2, || {
        let (group, _) = join();
        let loader = loader(&group, ShardedLoaderConfig::evaluation(2));
        let mut replica = replica(&group);
        let first = Vec::from_iter((0..4).map(|turn| 2 * turn + group.rank()));
        for _ in 0..3 {
            assert_eq!(Vec::from_iter(loader.iter().take(2).flatten().flatten()), first);
            step(&mut replica).unwrap();
            assert_eq!(Vec::from_iter(loader.iter().flatten().take(2).flatten()), first);
            step(&mut replica).unwrap();
        }
    });
}

fn lines(name: &str, group: &Group, order: impl Iterator<Item = usize>) -> TextLines {
    let file = scratch().join(name);
    group.barrier().unwrap();
    if group.rank() == 0 {
        std::fs::write(&file, String::from_iter(order.map(|line| format!("{line:03}\n")))).unwrap();
    }
    group.barrier().unwrap();
    TextLines::new([file]).unwrap()
}

#[test]
fn every_pass_of_an_evaluation_stream_starts_anew() {
    ranks(2, || {
        let (group, _) = join();
        let loader =
            StreamLoaderConfig::evaluation(2).init(&group, lines("a", &group, 0..200), Keep).unwrap();
        let pass = |batches| Vec::from_iter(loader.iter().take(batches).flat_map(Result::unwrap).flatten());
        let first = pass(3);
        assert_eq!((first.len(), &first), (6, &pass(3)));
        assert_eq!([(); 2].map(|()| group.sum(pass(999).len() as f64).unwrap()), [200.0; 2]);
    });
}

#[test]
fn a_run_starts_a_stream_at_its_start_and_refuses_to_resume_it_reordered() {
    ranks(2, || {
        let (group, _) = join();
        let init = |stream| StreamLoaderConfig::new(2).init(&group, stream, Keep).unwrap();
        let loader = init(lines("a.txt", &group, 0..200));
        let mut replica = replica(&group);
        let first = loader.iter().next().unwrap().unwrap();
        RunConfig::default().init(&mut replica, &[("loader", &loader)]).unwrap();
        assert_eq!(loader.iter().next().unwrap().unwrap(), first);
        let refusal = init(lines("a.txt", &group, (0..200).rev())).restore(&loader.save().unwrap());
        assert_mentions(refusal.unwrap_err(), &["a.txt has changed", "weights"]);
    });
}

#[test]
fn epochs_that_are_cut_short_resume_with_the_same_batches() {
    ranks(2, || {
        let (group, _) = join();
        let loader = shuffled(&group);
        let mut replica = replica(&group);
        let mut seen = Vec::new();
        let mut saves = Vec::new();
        for _ in 0..4 {
            for samples in loader.iter().take(2) {
                step(&mut replica).unwrap();
                seen.extend(samples.unwrap());
                saves.push((seen.len(), loader.save().unwrap()));
            }
            saves.push((seen.len(), loader.save().unwrap()));
        }
        assert_eq!(loader.epoch(), 4);
        for (done, saved) in saves {
            let mut resumed = shuffled(&group);
            let mut rest = Vec::new();
            resumed.restore(&saved).unwrap();
            while resumed.epoch() < 4 {
                rest.extend(train_on(&mut replica, resumed.iter().take(2)));
            }
            assert_eq!(rest, seen[done..]);
        }
    });
}

/// Trains on `batches` as `loader` says, until the first error.
fn follow(
    replica: &mut Replica<Net>,
    loader: &impl burn_ddp::Loader,
    batches: impl Iterator<Item = impl Sized>,
) -> Result<(), DdpError> {
    for _ in batches {
        if loader.ends_step() {
            step(replica).map(drop)
        } else {
            replica.accumulate(replica.model().loss(batch(0)))
        }?;
    }
    Ok(())
}

/// The items of `batches`, with a look at the next one before each.
fn peeking<T>(batches: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    let mut batches = batches.peekable();
    std::iter::from_fn(move || batches.next().inspect(|_| _ = batches.peek()))
}

fn assert_refuses_peeking(group: &Group, loader: &impl burn_ddp::Loader) {
    let mut replica = replica(group);
    let before = agreed(&mut replica);
    let error = follow(&mut replica, loader, peeking(loader.cycle().take(12))).unwrap_err();
    assert_mentions(error, &["`peekable()`", "`loader.ends_epoch()`"]);
    assert_eq!((replica.steps(), agreed(&mut replica)), (0, before));
}

#[test]
fn looking_ahead_under_a_global_batch_is_an_error_before_any_update() {
    ranks(2, || {
        let (group, _) = join();
        // One and a half, three, and one micro-batch a rank.
        for global_batch in [6, 12, 4] {
            let config = ShardedLoaderConfig::new(2).with_global_batch(global_batch);
            assert_refuses_peeking(&group, &loader(&group, config));
            let config = StreamLoaderConfig::new(2).with_global_batch(global_batch);
            assert_refuses_peeking(&group, &config.init(&group, Ranges(12), Keep).unwrap());
        }
        let loader = loader(&group, ShardedLoaderConfig::new(2).with_global_batch(12));
        let mut replica = replica(&group);
        let collected = Vec::from_iter(loader.iter());
        assert_mentions(follow(&mut replica, &loader, collected.iter()).unwrap_err(), &["`peekable()`"]);
        loader.iter().nth(1).unwrap().unwrap();
        follow(&mut replica, &loader, loader.iter()).unwrap();
        assert_eq!(replica.steps(), 2);
    });
}

#[test]
fn looking_ahead_under_accumulation_is_an_error_but_collecting_a_steps_batches_is_not() {
    let config = ShardedLoaderConfig::new(2).with_accumulation(3);
    ranks(2, || {
        let (group, _) = join();
        assert_refuses_peeking(&group, &loader(&group, config.clone()));
    });
    ranks(2, || {
        let (group, _) = join();
        let loader = loader(&group, config.clone());
        let mut replica = replica(&group);
        let mut batches = loader.iter();
        while batches.by_ref().take(3).count() == 3 {
            (0..2).for_each(|_| replica.accumulate(replica.model().loss(batch(0))).unwrap());
            step(&mut replica).unwrap();
        }
        assert_eq!(replica.steps(), 2);
    });
}
