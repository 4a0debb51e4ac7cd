//! Jobs that start their own ranks, from their first wait to their last exit.

use std::time::Duration;

use burn::tensor::Tensor;
use burn_ddp_allreduce::{Group, GroupConfig, Reduce};
use burn_ddp_testkit::{
    Running, Signal, assert_mentions, free_port, is_alive, scratch, signal, signal_self, this_test,
    this_test_under,
};

const ROLE: &str = "BURN_DDP_TEST_ROLE";

/// In a job that [`launch`] started, its group and what it is to do.
fn in_job(ranks: usize) -> Option<(Group, String)> {
    let role = std::env::var(ROLE).ok()?;
    Some((
        GroupConfig::new().with_ranks(ranks).with_timeout(4.0).with_heartbeat_timeout(3.0).init().unwrap(),
        role,
    ))
}

fn launch(role: &str) -> Running {
    Running::start(this_test().env(ROLE, role))
}

#[test]
fn a_rank_that_freezes_after_the_last_collective_is_ended_and_a_busy_one_is_not() {
    if let Some((group, role)) = in_job(3) {
        group.barrier().unwrap();
        let rank = group.rank();
        let _kept = (role != "dropped").then_some(group);
        if rank == 2 && role != "kept" {
            std::thread::sleep(Duration::from_secs(8));
            println!("the busy rank is done");
        } else if rank == 1 && role != "busy" {
            std::thread::sleep(Duration::from_millis(500));
            signal_self(Signal::STOP);
        }
        return;
    }
    let [kept, mut dropped, busy] = ["kept", "dropped", "busy"].map(launch);
    dropped.wait_for("[rank 1]");
    let frozen = dropped.children();
    assert_mentions(kept.finish().failed(), &["burn-ddp: rank 1 has been silent", "frozen"]);
    assert_mentions(
        dropped.finish().failed(),
        &["the busy rank is done", "burn-ddp: rank 1 has been silent"],
    );
    assert!(!frozen.into_iter().any(is_alive));
    assert_mentions(busy.finish().succeeded(), &["the busy rank is done"]);
}

#[test]
fn a_job_that_is_suspended_past_its_deadlines_goes_on() {
    let done = scratch().join("done");
    if let Some((group, _)) = in_job(3) {
        println!("running");
        while group.sum(f64::from(u8::from(done.exists()))).unwrap() == 0.0 {
            // The others are inside a call most of the time.
            std::thread::sleep(Duration::from_millis(if group.rank() == 1 { 100 } else { 0 }));
            group.all_reduce(Tensor::<1>::ones([1000], &group.device()), Reduce::Sum).wait().unwrap();
        }
        return;
    }
    let mut job = launch("run");
    (0..3).for_each(|rank| job.wait_for(&format!("[rank {rank}] running\n")));
    let all = [job.children(), vec![job.pid()]].concat();
    all.iter().for_each(|pid| signal(*pid, Signal::STOP));
    std::thread::sleep(Duration::from_secs(7));
    all.iter().for_each(|pid| signal(*pid, Signal::CONT));
    std::thread::sleep(Duration::from_secs(1));
    std::fs::write(done, "").unwrap();
    job.finish().succeeded();
}

#[test]
fn a_rank_that_waits_on_leftover_variables_says_so() {
    if in_job(2).is_some() {
        return;
    }
    let waiting = ["0", "1"].map(|rank| {
        let port = free_port().to_string();
        let leftovers = [("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "::1"), ("MASTER_PORT", &port)];
        Running::start(this_test().env(ROLE, "wait").envs(leftovers))
    });
    for (mut rank, whom) in waiting.into_iter().zip(["waiting for rank 1", "waiting for rank 0"]) {
        rank.wait_for("unset them");
        assert_mentions(rank.output(), &[whom, "because RANK is", "WORLD_SIZE is 2"]);
    }
}

#[test]
fn a_low_limit_on_open_files_is_raised_or_named() {
    if std::env::var_os(ROLE).is_some() {
        let sum = GroupConfig::new().with_ranks(40).init().and_then(|group| group.sum(1.0));
        return println!("{:?}", sum.map_err(|error| error.to_string()));
    }
    let limited = |flag: &str| {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &format!("ulimit {flag} 64 && exec \"$0\" \"$@\"")]).env(ROLE, "sum");
        Running::start(this_test_under(&mut shell)).finish().succeeded()
    };
    assert_eq!(limited("-Sn").matches("Ok(40.0)").count(), 40);
    assert_mentions(limited("-n"), &["run 40 ranks", "the limit is 64", "ulimit -n"]);
}

#[test]
fn a_rank_0_that_freezes_before_the_others_have_joined_is_named() {
    if std::env::var_os(ROLE).is_some() {
        if std::env::var("RANK").as_deref() == Ok("0") {
            signal_self(Signal::STOP);
        }
        let joined = GroupConfig::new().with_ranks(2).with_join_timeout(1.0).init();
        std::process::exit(joined.is_err().into());
    }
    assert_mentions(
        launch("join").finish().failed().lines().last().unwrap(),
        &["burn-ddp: could not join rank 0"],
    );
}
