//! Data without a length.

use std::path::PathBuf;

use burn_ddp::{
    Extra, Group, Items, MicroBatch, Resumable, RunConfig, Sharding, Stream, StreamLoader,
    StreamLoaderConfig, TextLines,
};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};

use crate::common::*;
use crate::data::Keep;
use crate::dealt::Ranges;

pub type Loader = StreamLoader<usize, Vec<usize>>;
const LINES: usize = 500;

/// The numbers below [`LINES`], in files of very different sizes and in lines of very different lengths.
pub fn numbers(group: &Group) -> impl Stream<Item = usize> + use<> {
    let write = |lines: std::ops::Range<usize>| -> PathBuf {
        let file = scratch().join(format!("{}-{lines:?}.txt", group.rank()));
        std::fs::write(&file, String::from_iter(lines.map(|line| format!("{line:0$}\n", line / 20))))
            .unwrap();
        file
    };
    TextLines::new([0..3, 3..3, 3..LINES].map(write)).unwrap().map(|line| line.trim().parse().unwrap())
}

pub fn loader(group: &Group) -> Loader {
    let config = StreamLoaderConfig::new(7).with_accumulation(2).with_shuffle(3).with_buffer(20);
    config.init(group, numbers(group), Keep).unwrap()
}

fn epoch(loader: &Loader) -> Vec<Option<Vec<usize>>> {
    loader.iter().map(Result::unwrap).collect()
}

#[test]
fn each_line_goes_to_one_rank_in_a_new_order_and_ranks_have_equally_many_batches() {
    for world_size in [1, 3] {
        ranks(world_size, || {
            let (group, _) = join();
            let loader = loader(&group);
            let epochs = [epoch(&loader), epoch(&loader)];
            assert!(
                epochs[0] != epochs[1] && loader.epoch() == 2 && loader.ends_epoch() && loader.ends_step()
            );
            for own in epochs {
                let all = group.exchange(&own).unwrap();
                assert!(all.iter().all(|theirs| theirs.len() == own.len()));
                assert!(all.iter().any(|theirs| theirs.iter().all(Option::is_some)));
                let mut lines: Vec<_> = all.into_iter().flatten().flatten().flatten().collect();
                assert!(!lines[..7].is_sorted());
                lines.sort();
                assert_eq!(lines, Vec::from_iter(0..LINES));
            }
        });
    }
}

fn train_until(group: &Group, folder: &str, max_steps: Option<u64>) -> (u64, Vec<f32>) {
    let config = config(Sharding::Parameters);
    let mut replica = config.init(group, Net::new(&config.device(group)), sgd()).unwrap();
    let loader = loader(group);
    let run =
        RunConfig::new(scratch().join(folder)).with_epochs(2).with_max_steps(max_steps).with_resume(true);
    let mut run = run.init(&mut replica, &[("loader", &loader)]).unwrap();
    for lines in run.batches(loader.cycle()) {
        let loss = lines.unwrap().map_or(MicroBatch::empty(), |lines| {
            replica.model().micro_batch(Batch { size: lines.len(), ..batch(lines.iter().sum()) })
        });
        if loader.ends_step() {
            replica.step(LR, loss).unwrap();
        } else {
            replica.accumulate(loss).unwrap();
        }
        run.end_step(&mut replica).unwrap();
    }
    run.finish(&mut replica).unwrap();
    (replica.steps(), agreed(&mut replica))
}

#[test]
fn a_run_on_a_stream_resumes_exactly_and_ends_after_its_epochs() {
    ranks(3, || {
        let (group, _) = join();
        let (steps, weights) = train_until(&group, "whole", None);
        for stop in [1, 5, steps / 2, steps - 1] {
            assert_eq!(train_until(&group, "pieces", Some(stop)).0, stop);
        }
        assert_eq!(train_until(&group, "pieces", None), (steps, weights));
        let samples = crate::run::lines("pieces").into_iter().map(|line| line["samples"].as_u64().unwrap());
        assert_eq!(samples.sum::<u64>(), 2 * LINES as u64);
    });
}

#[test]
fn a_place_within_an_epoch_needs_those_of_all_the_ranks_that_saved() {
    ranks(2, || {
        let (group, _) = join();
        let loader = loader(&group);
        let store = |name: &str| {
            std::fs::write(scratch().join(format!("{name}-{}", group.rank())), loader.save().unwrap())
        };
        loader.iter().next().unwrap().unwrap();
        store("within").unwrap();
        epoch(&loader);
        store("between").unwrap();
    });
    ranks(1, || {
        let (group, _) = join();
        let read = |name: &str| std::fs::read(scratch().join(format!("{name}-0"))).unwrap();
        let mut resumed = loader(&group);
        let fresh = loader(&group);
        assert_mentions(resumed.restore(&read("within")).unwrap_err(), &["partway", "other ranks"]);
        resumed.restore(&read("between")).unwrap();
        epoch(&fresh);
        assert_eq!(epoch(&resumed), epoch(&fresh));

        let mut other = StreamLoaderConfig::new(1).init(&group, Faulty(9), Keep).unwrap();
        assert_mentions(other.restore(&read("between")).unwrap_err(), &["3 files", "this one has 1 parts"]);
    });
}

#[test]
fn a_run_resumes_within_an_epoch_on_any_ranks_and_batch_and_has_each_item_once() {
    let jobs = [(3, None), (2, None), (5, None), (2, Some(14)), (1, None), (4, Some(9)), (3, None)];
    for (number, (world_size, global_batch)) in jobs.into_iter().enumerate() {
        ranks(world_size, || {
            let (group, device) = join();
            let mut replica = config(Sharding::None).init(&group, Net::new(&device), sgd()).unwrap();
            let config =
                StreamLoaderConfig::new(2).with_global_batch(global_batch).with_shuffle(3).with_buffer(5);
            let loader = config.init(&group, Ranges(11), Keep).unwrap();
            let seen = Extra::new(Seen::default());
            let is_last = number + 1 == jobs.len();
            let run =
                RunConfig::new(scratch().join("run")).with_epochs(1).with_resume(true).with_rescue(false);
            let run = run.with_max_steps((!is_last).then_some(2 * number as u64 + 2));
            let mut run = run.init(&mut replica, &[("loader", &loader), ("seen", &seen)]).unwrap();
            let mut own = Vec::new();
            for items in run.batches(loader.cycle()) {
                own.extend(items.unwrap().unwrap_or_default());
                let loss = replica.model().micro_batch(batch(group.rank()));
                if loader.ends_step() {
                    let all = group.exchange(&std::mem::take(&mut own)).unwrap().concat();
                    seen.with(|seen| seen.0.extend(all));
                    run.step(&mut replica, LR, loss).unwrap();
                } else {
                    replica.accumulate(loss).unwrap();
                }
            }
            run.finish(&mut replica).unwrap();
            assert_eq!(loader.epoch(), u64::from(is_last));
            let mut seen = seen.into_inner().0;
            seen.sort();
            assert!(!is_last || seen == Vec::from_iter(0..Ranges(11).items()), "{seen:?}");
        });
    }
}

#[derive(Default)]
struct Seen(Vec<usize>);

impl Resumable for Seen {
    fn save(&self) -> Result<Vec<u8>, String> {
        Ok(serde_json::to_vec(&self.0).unwrap())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        self.0 = serde_json::from_slice(saved).unwrap();
        Ok(())
    }
}

/// One part, which fails after so many items, or is empty.
struct Faulty(usize);

impl Stream for Faulty {
    type Item = usize;

    fn parts(&self) -> usize {
        1
    }

    fn read(&self, _: usize) -> std::io::Result<Items<'_, usize>> {
        let fault = (self.0 > 0).then(|| Err(std::io::Error::other("the disk is gone")));
        Ok(Box::new((0..self.0).map(Ok).chain(fault)))
    }
}

#[test]
fn a_stream_that_fails_or_is_empty_ends_in_an_error_and_not_in_a_short_epoch() {
    let (group, _) = join();
    for (items, cause) in [(9, "the disk is gone"), (0, "no items")] {
        let loader = StreamLoaderConfig::new(2).with_buffer(2).init(&group, Faulty(items), Keep).unwrap();
        assert_mentions(loader.cycle().take(99).last().unwrap().unwrap_err(), &[cause]);
        assert_mentions(loader.save().unwrap_err(), &[cause]);
    }
}

#[test]
fn workers_that_read_ahead_give_every_batch_before_a_streams_error_and_a_panic_is_an_error() {
    let (group, _) = join();
    let config = |workers| StreamLoaderConfig::new(2).with_buffer(2).with_workers(workers);
    let [inline, ahead] = [0, 4].map(|workers| {
        let loader = config(workers).init(&group, Faulty(9), Keep).unwrap();
        Vec::from_iter(loader.iter().map(|batch| batch.map_err(|error| error.to_string())))
    });
    assert_eq!((ahead.len(), &ahead), (4, &inline));

    let loader = config(1).init(&group, Ranges(3), Keep).unwrap();
    let loader = loader.with_augmentation(|item, _| if item < 4 { item } else { panic!("on purpose") });
    assert_mentions(loader.iter().nth(2).unwrap().unwrap_err(), &["augmentation", "panicked"]);
}
