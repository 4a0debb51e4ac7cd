//! Machines that freeze, die, or lose their cable.

use std::time::{Duration, Instant};

use burn_ddp_testkit::{Network, Running, Signal, assert_mentions, free_port, scratch, signal, wait_until};

use crate::{HEARTBEAT, LAUNCHER, join_if_rank, release, run, run_this_test, stoppable};

#[test]
fn when_machine_0_freezes_the_others_save_and_end_within_the_heartbeat_timeout_and_10_s() {
    if let Some((rank, session)) = join_if_rank() {
        if rank == 0 {
            session.ask_for_grace(Duration::from_secs(100));
            println!("asked for time");
        }
        wait_until(|| session.check().is_err());
        // Rank 2 exits at once, and a launcher that has lost rank 0's request would end this save after 3 s.
        if rank == 3 {
            std::thread::sleep(Duration::from_secs(4));
            println!("saved");
        }
        std::process::exit(1);
    }
    let flags = format!("--nnodes 2 --nproc-per-node 2 --max-restarts 20 --master-port {}", free_port());
    let [mut first, mut second] = [0, 1].map(|node| run_this_test(&format!("{flags} --node-rank {node}")));
    first.wait_for("asked for time");
    ["rank 2 has joined", "rank 3 has joined"].iter().for_each(|line| second.wait_for(line));
    // The request takes two reports to get there.
    std::thread::sleep(Duration::from_secs(2));
    [first.children(), vec![first.pid()]].concat().into_iter().for_each(|pid| signal(pid, Signal::STOP));
    let frozen_at = Instant::now();
    let output = second.finish().failed();
    assert!(
        frozen_at.elapsed() < HEARTBEAT + Duration::from_secs(10),
        "{:?}:\n{output}",
        frozen_at.elapsed()
    );
    assert_mentions(
        output,
        &["[rank 3] saved", "rank 0 has been silent", "its launcher is frozen", "--node-rank 0"],
    );
}

#[test]
fn a_job_of_fixed_size_waits_for_a_killed_machine_and_takes_the_same_command_in_its_place() {
    let script = format!("{}; [ $TORCHELASTIC_RESTART_COUNT = 1 ]", stoppable(&scratch()));
    let flags = format!("--nnodes 2 --max-restarts 1 --master-port {}", free_port());
    let start = |node| run(&format!("{flags} --node-rank {node}"), &script);
    let [first, mut killed] = [0, 1].map(start);
    killed.wait_for("up 1");
    drop(killed);
    let back = start(1);
    ["stop-0", "stop-1"].into_iter().for_each(release);
    for machine in [first, back] {
        assert_mentions(machine.finish().succeeded(), &["restart 1 of 1"]);
    }
}

#[test]
fn a_machine_whose_ranks_have_finished_stays_for_the_restart_that_rank_0_needs() {
    let script = "echo attempt $TORCHELASTIC_RESTART_COUNT; [ $RANK$TORCHELASTIC_RESTART_COUNT != 00 ] || { sleep 1; false; }";
    let flags = format!("--nnodes 2 --max-restarts 1 --master-port {}", free_port());
    for machine in [0, 1].map(|node| run(&format!("{flags} --node-rank {node}"), script)) {
        assert_mentions(machine.finish().succeeded(), &["attempt 1"]);
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn machines_wait_for_a_cable_that_is_out_unless_no_restart_is_left() {
    let network = Network::new(2);
    let script = format!("{}; false", stoppable(&scratch()));
    let mut job = [0, 1].map(|node| {
        let flags =
            format!("--nnodes 2 --max-restarts 1 --master-addr {} --node-rank {node}", Network::FIRST);
        Running::start(network.on(node).arg(LAUNCHER).args(flags.split(' ')).args(["sh", "-c", &script]))
    });
    job[1].wait_for("up 1");
    network.cut(1);
    release("stop-0");
    job[0].wait_for("machine 0 is waiting for machine 1");
    job[1].wait_for("machine 1 is waiting for machine 0");
    network.mend(1);
    job[1].wait_for("restart 1 of 1");
    job[0].wait_for("restart 1 of 1");

    network.cut(1);
    release("stop-1");
    let [first, second] = job.map(|launcher| launcher.finish().failed());
    assert_eq!([&first, &second].map(|output| output.matches("] up ").count()), [2, 2]);
    assert_mentions(second, &["machine 0 at 192.0.2.1:29500 is lost", "no restart left"]);
}
