//! A run says why it is slow.

use std::time::Duration;

use burn::data::dataset::{Dataset, DatasetError};
use burn_ddp::{GroupConfig, ShardedLoaderConfig};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};
use serde_json::Value;

use crate::common::*;
use crate::data::Keep;
use crate::run::{in_folder, lines, start, step, text};

const DELAY: Duration = Duration::from_millis(50);
const STEPS: usize = 30;

struct Sleepy(Duration);

impl Dataset<usize> for Sleepy {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        std::thread::sleep(self.0);
        Ok(index)
    }

    fn len(&self) -> usize {
        3 * STEPS
    }
}

/// The number that follows `words`.
fn number_after(text: &str, words: &str) -> f64 {
    let rest = text.split_once(words).unwrap_or_else(|| panic!("`{words}` is missing from:\n{text}")).1;
    rest.split([' ', '%']).next().unwrap().parse().unwrap()
}

/// `delays` gives a rank's in its loader and in its loop.
fn train_with(folder: &str, delays: impl Fn(usize) -> [bool; 2]) {
    let (group, _) = join_with(GroupConfig::new().with_trace(scratch().join(folder)));
    let [in_loader, in_loop] = delays(group.rank()).map(|is_delayed| DELAY * is_delayed.into());
    let loader = ShardedLoaderConfig::new(1).with_workers(0).init(&group, Sleepy(in_loader), Keep).unwrap();
    let (mut replica, mut run) = start(&group, in_folder(folder));
    for _ in loader.iter() {
        std::thread::sleep(in_loop);
        step(&mut replica);
        if replica.steps() == 9 && group.rank() == 1 {
            replica.evaluate(|_| std::thread::sleep(40 * DELAY)).unwrap();
        } else if replica.steps() == 9 {
            replica.evaluate(|_| {}).unwrap();
        }
        run.end_step(&mut replica).unwrap();
    }
    run.finish(&mut replica).unwrap();
}

/// Other tests share the cores, so the delay is held only loosely. A long evaluation on rank 1 must not count.
#[test]
fn the_report_and_the_trace_name_a_delayed_rank_and_tell_its_loader_from_its_compute() {
    for (cause, delayed) in [("data loading", [true, false]), ("compute", [false, true])] {
        let Some(output) = outputs(3, || train_with(cause, |rank| delayed.map(|here| here && rank == 2)))
        else {
            continue;
        };
        let page = text(cause, "report.html");
        assert_mentions(&page, &[&format!("behind the others, in {cause}")]);
        assert_mentions(&output, &[&format!("ms behind in {cause}, on average")]);
        for delay in [number_after(&page, "Rank 2 is "), number_after(&output, "rank 2 was ")] {
            assert!((35.0..80.0).contains(&delay), "{delay}");
        }
        assert!(lines(cause).iter().filter(|line| line["slow_rank"] == 2).count() > 2 * STEPS / 3);

        let spans = |rank: usize, is_wanted: &dyn Fn(&str) -> bool| {
            let trace: Value =
                serde_json::from_str(&text(cause, &format!("trace-rank-{rank}.json"))).unwrap();
            let spans = trace["traceEvents"].as_array().unwrap().iter();
            let wanted = spans.filter(|span| is_wanted(span["name"].as_str().unwrap()));
            Vec::from_iter(wanted.map(|span| span["dur"].as_f64().unwrap() / 1e3))
        };
        assert!(
            spans(0, &|name| name.starts_with("rank 2 is ") && name.ends_with(cause)).len() > 2 * STEPS / 3
        );
        let slept =
            spans(2, &|name| name == "data").iter().filter(|milliseconds| **milliseconds >= 50.0).count();
        assert_eq!(slept > STEPS / 2, delayed[0]);
    }
}

#[test]
fn a_loader_that_is_slow_on_all_ranks_gets_advice_on_workers() {
    ranks(3, || {
        train_with("out", |_| [true, false]);
        let page = text("out", "report.html");
        assert_mentions(&page, &["of each step waits for data: add workers"]);
        assert!(lines("out").iter().all(|line| line["data_seconds"].as_f64().unwrap() >= 0.05));
    });
}
