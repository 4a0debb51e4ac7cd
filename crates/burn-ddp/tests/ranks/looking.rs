//! Looking at a loader does not move it.

use burn::data::dataset::InMemDataset;
use burn_ddp::*;
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::data::Keep;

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
    replica.step(LR, replica.model().loss(batch(0)))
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
