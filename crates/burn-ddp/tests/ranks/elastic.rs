//! A job loses a machine for good, and finishes on the rest.
//!
//! These are simulations: the machines are network namespaces, or under torchrun two of its agents.

use std::process::Command;

use burn::data::dataset::InMemDataset;
use burn::module::Param;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_ddp::*;
use burn_ddp_testkit::{Network, Running, Signal, assert_mentions, free_port, signal, this_test_under};

use crate::common::*;
use crate::data::Keep;

const SAMPLES: usize = 126;
/// Its five micro-batches divide evenly among neither three ranks nor two.
const GLOBAL_BATCH: usize = 10;
const EPOCHS: usize = 3;
const STALLING_STEP: u64 = 16;
const STALLED: &str = "stalled in the second epoch";
const IS_RANK: &str = "IS_ELASTIC_RANK";

/// Trains a model whose weights count how often each epoch's samples were used. The first attempt stalls.
fn count_samples(ddp: DdpConfig) -> Result<(), DdpError> {
    let (group, device) = join_with(GroupConfig::new().with_heartbeat_timeout(3.0));
    let counts = Param::from_tensor(Tensor::<1>::zeros([EPOCHS * SAMPLES], &device));
    let mut replica = ddp.init(&group, counts, SgdConfig::new().init())?;
    let config =
        RunConfig::new(burn_ddp_testkit::scratch().join("run")).with_epochs(EPOCHS as u64).with_resume(true);
    // With one copy of each shard, the survivors of a fault cannot save.
    let has_one_copy = ddp.shard_count(&group)? == group.world_size() && group.world_size() > 1;
    let config = if has_one_copy { config.with_checkpoint_every(STALLING_STEP / 2) } else { config };
    let loader = ShardedLoaderConfig::new(2).with_global_batch(GLOBAL_BATCH);
    let loader = loader.with_shuffle(1).init(&group, InMemDataset::new((0..SAMPLES).collect()), Keep)?;
    let mut run = config.init(&mut replica, &[("loader", &loader)])?;
    let is_first_attempt = replica.steps() == 0;
    while !run.is_over() {
        let epoch = loader.epoch() as usize;
        let mut in_step = 0;
        for samples in run.batches(loader.iter()) {
            if is_first_attempt && replica.steps() == STALLING_STEP {
                group.barrier()?;
                println!("{STALLED}");
                burn_ddp_testkit::wait_until(|| group.check().is_err());
            }
            let places: Vec<_> = samples?.iter().map(|sample| (epoch * SAMPLES + sample) as i64).collect();
            in_step += places.len();
            let loss = (
                -replica.model().val().select(0, Tensor::<1, Int>::from_data(&places[..], &device)).mean(),
                places.len(),
            );
            if !loader.ends_step() {
                replica.accumulate(loss)?;
                continue;
            }
            let lr = group.sum(std::mem::take(&mut in_step) as f64)?;
            run.step(&mut replica, lr, loss)?;
        }
    }
    for epoch in agreed(&mut replica).chunks(SAMPLES) {
        let counts: Vec<_> = epoch.iter().map(|count| count.round() as usize).collect();
        assert_eq!(counts, [1; SAMPLES]);
    }
    assert_eq!(replica.steps(), (EPOCHS * SAMPLES.div_ceil(GLOBAL_BATCH)) as u64);
    println!("{} ranks saw every sample once", group.world_size());
    run.finish(&mut replica).map(drop)
}

/// Whether this process was a rank, and has done its part.
fn is_rank(ddp: DdpConfig) -> bool {
    let is_rank = std::env::var(IS_RANK).is_ok();
    if is_rank {
        count_samples(ddp).unwrap_or_else(|error| {
            println!("{error}");
            std::process::exit(1)
        });
    }
    is_rank
}

/// Cargo builds it for the launcher's own tests.
fn launcher() -> std::path::PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().with_file_name("burn-ddp-run")
}

#[test]
#[ignore = "needs burn-ddp-run"]
fn a_job_with_a_shard_size_of_3_shrinks_to_2_ranks_but_may_not_start_on_them() {
    if is_rank(DdpConfig::new().with_sharding(Sharding::Optimizer).with_shard_size(3)) {
        return;
    }
    let start = |flags: String| {
        Running::start(this_test_under(Command::new(launcher()).args(flags.split(' ')).env(IS_RANK, "1")))
    };
    let misfit = start("--nproc-per-node 2 --max-restarts 1".into()).finish().failed();
    let (_, restarted) = misfit.split_once("restart 1 of 1").expect(&misfit);
    assert_mentions(restarted, &["a shard size of 3 does not divide the world size, which is 2"]);

    let flags = format!("--nnodes 2:3 --node-wait 5 --max-restarts 1 --master-port {}", free_port());
    let [last, mut lost, first] = [2, 1, 0].map(|node| start(format!("{flags} --node-rank {node}")));
    lost.wait_for(STALLED);
    drop(lost);
    let words = ["resumed at step", "its shard size is 2, not 3", "2 ranks saw every sample once"];
    assert_mentions(first.finish().succeeded(), &words);
    last.finish().succeeded();
}

#[test]
#[ignore = "needs MPICH and network namespaces"]
fn three_machines_lose_the_second_and_finish_on_two() {
    if is_rank(DdpConfig::new()) {
        return;
    }
    let network = Network::new(3);
    let start = |node: usize| {
        let mut command = network.on(node);
        command.arg(launcher()).args("--nnodes 3 --min-nodes 2 --node-wait 5 --max-restarts 1".split(' '));
        command.args(["--node-rank", &node.to_string(), "--master-addr", Network::FIRST]);
        Running::start(this_test_under(command.env(IS_RANK, "1")))
    };
    let [last, mut lost, first] = [2, 1, 0].map(start);
    lost.wait_for(STALLED);
    network.cut(1);
    drop(lost);
    let output = first.finish().succeeded();
    let (_, second_attempt) = output.split_once("without machine 1").expect(&output);
    assert_mentions(second_attempt, &["resumed at step", "2 ranks saw every sample once"]);
    last.finish().succeeded();
}

#[test]
#[ignore = "needs torchrun"]
fn torchruns_elastic_mode_finishes_on_one_of_two() {
    if is_rank(DdpConfig::new()) {
        return;
    }
    let port = free_port();
    let start = |is_host: u8| {
        let flags = format!(
            "--no-python --nnodes 1:2 --max-restarts 3 --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-id elastic \
             --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf is_host={is_host},last_call_timeout=20"
        );
        Running::start(this_test_under(
            Command::new("torchrun")
                .args(flags.split(' '))
                .env(IS_RANK, "1")
                .env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1"),
        ))
    };
    let [first, mut lost] = [1, 0].map(start);
    lost.wait_for(STALLED);
    [vec![lost.pid()], lost.children()].concat().into_iter().for_each(|pid| signal(pid, Signal::KILL));
    let words = ["saved step", "resumed at step", "1 ranks saw every sample once"];
    assert_mentions(first.finish().succeeded(), &words);
}
