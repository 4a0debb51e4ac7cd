//! Work that is shared out by speed.

use std::time::Duration;

use burn_ddp::Sharding;
use burn_ddp_testkit::{ranks, scratch};

use crate::common::*;
use crate::dealt::{Data, MICRO_BATCHES, Outcome, Training};

const STEPS: u64 = 10;
const CHANGE: u64 = 5;

/// Rank 1 is slow at first, and then rank 0.
fn delay(rank: usize, steps: u64) -> Duration {
    let slow = usize::from(steps < CHANGE);
    Duration::from_millis(if rank == slow { 200 } else { 0 })
}

#[test]
fn the_faster_rank_takes_more_also_after_a_change_and_the_bits_stay() {
    for (data, folder) in [(Data::Shuffled, "dataset"), (Data::Stream, "stream")] {
        let even = Training { data, steps: STEPS, ..Training::new(Sharding::Optimizer) };
        ranks(1, || even.outcome(&join().0).store("alone"));
        ranks(2, || {
            let (group, _) = join();
            let balanced = Training { balance: true, delay, folder: Some(folder), ..even.clone() };
            let (outcome, shares) = balanced.run(&group);
            assert_eq!(outcome, Outcome::stored("alone"));
            let first = &group.exchange(&shares).unwrap()[0];
            let half = MICRO_BATCHES / 2;
            assert!(
                first[0] == half && first[CHANGE as usize] > half && first[STEPS as usize - 1] < half,
                "{first:?}"
            );

            let summary = std::fs::read(scratch().join(folder).join("summary.json")).unwrap();
            let summary: serde_json::Value = serde_json::from_slice(&summary).unwrap();
            let share = first[1..].iter().sum::<usize>() as f64 / (MICRO_BATCHES * (first.len() - 1)) as f64;
            assert!((summary["share_by_rank"][0].as_f64().unwrap() - share).abs() < 0.05, "{summary}");
        });
    }
}
