//! Launchers and ranks that reach a job which is not theirs.

use burn_ddp_testkit::{
    Network, Running, Signal, assert_mentions, free_port, scratch, signal, this_test, wait_until,
};

use crate::{IS_RANK, LAUNCHER, join_if_rank, release, run, run_this_test, stoppable};

/// How every error about another job starts to name it.
const NAMED: &str = "belongs to the job of `";

fn assert_undisturbed(launchers: impl IntoIterator<Item = Running>) {
    for launcher in launchers {
        let output = launcher.finish().succeeded();
        assert!(output.matches("] up ").count() == 1 && !output.contains("asking the ranks"), "{output}");
    }
}

#[test]
fn a_second_job_fails_on_every_machine_and_names_the_first_which_runs_on() {
    let script = stoppable(&scratch());
    let flags = format!("--nnodes 2 --max-restarts 3 --master-port {}", free_port());
    let start = |node, more: &str, script: &str| run(&format!("{flags} --node-rank {node}{more}"), script);
    let mut job = [0, 1].map(|node| start(node, "", &script));
    job.iter_mut().for_each(|launcher| launcher.wait_for("] up "));
    let first = format!("(process {} on", job[0].pid());
    for (newcomer, reason) in [
        (start(0, "", &script), "is taken"),
        (start(1, "", &script), &format!("its --node-rank 1 is process {} on", job[1].pid())),
        (start(1, "", "exit 3"), "another command"),
        (start(1, " --nproc-per-node 2", &script), "this launcher has --nnodes 2 --nproc-per-node 2"),
    ] {
        let output = newcomer.finish().failed();
        assert_mentions(&output, &[NAMED, "sh -c trap", &first, reason, "--master-port"]);
        assert!(!output.contains("[rank"), "{output}");
    }
    release("stop-0");
    assert_undisturbed(job);
}

#[test]
fn a_free_place_goes_to_no_other_command_and_ctrl_c_on_a_launcher_without_ranks_stops_nothing() {
    let script = stoppable(&scratch());
    let flags = format!("--nnodes 1:2 --node-wait 0 --master-port {}", free_port());
    let mut first = run(&flags, &script);
    first.wait_for("up 0 of 1");
    let second = format!("{flags} --node-rank 1");
    assert_mentions(run(&second, "exit 3").finish().failed(), &[NAMED, "another command", "--rdzv-id"]);
    let mut waiting = run(&second, &script);
    waiting.wait_for("waiting for the job's next restart");
    signal(waiting.pid(), Signal::INT);
    assert_eq!(waiting.finish().status.code(), Some(130));
    release("stop-0");
    assert_undisturbed([first]);
}

#[test]
fn a_launcher_of_an_earlier_job_does_not_join_the_next_even_with_the_same_command() {
    let script = format!("{}; exit 1", stoppable(&scratch()));
    let flags = format!("--nnodes 2 --max-restarts 3 --master-port {}", free_port());
    let start = |node| run(&format!("{flags} --node-rank {node}"), &script);
    let [earlier, mut stale] = [0, 1].map(start);
    stale.wait_for("up 1");
    signal(stale.pid(), Signal::STOP);
    drop(earlier);
    let mut next = start(0);
    next.wait_for("is waiting for machine 1");
    signal(stale.pid(), Signal::CONT);
    release("stop-0");
    assert_mentions(stale.finish().failed(), &[NAMED, "this launcher's own job has ended"]);
    assert!(!next.output().contains("[rank"), "{}", next.output());
}

#[test]
fn a_script_can_start_its_next_job_as_soon_as_its_launcher_has_ended() {
    let flags = format!("--nnodes 2 --master-port {}", free_port());
    let machines = [0, 1].map(|node| {
        let launcher = format!("{LAUNCHER} {flags} --node-rank {node}");
        // Rank 0 outlasts the others, as it does while it writes the model.
        let script = format!("{launcher} sh -c '[ $RANK = 1 ] || sleep 1' && {launcher} echo the next job");
        Running::start(std::process::Command::new("sh").args(["-c", &script]))
    });
    for machine in machines {
        assert_mentions(machine.finish().succeeded(), &["the next job"]);
    }
}

fn is_waiting_rank() -> bool {
    let Some((_, session)) = join_if_rank() else { return false };
    wait_until(|| scratch().join("end").exists());
    session.check().unwrap();
    true
}

fn start_rank(port: u16, variables: &str) -> Running {
    let variables = format!("{IS_RANK}=1 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} {variables}");
    Running::start(this_test().envs(variables.split(' ').filter_map(|pair| pair.split_once('='))))
}

#[test]
fn ranks_without_a_launcher_cannot_enter_a_launchers_job() {
    if is_waiting_rank() {
        return;
    }
    let port = free_port();
    let mut job =
        [0, 1].map(|node| run_this_test(&format!("--nnodes 2 --master-port {port} --node-rank {node}")));
    job[1].wait_for("has joined");
    let first = format!("(process {} on", job[0].pid());
    for stranger in [0, 1].map(|rank| start_rank(port, &format!("RANK={rank} WORLD_SIZE=2"))) {
        assert_mentions(stranger.finish().failed(), &[NAMED, &first]);
    }
    release("end");
    job.into_iter().for_each(|launcher| drop(launcher.finish().succeeded()));
}

#[test]
fn a_rank_of_another_slurm_job_a_second_rank_1_and_a_launcher_are_all_turned_away_by_rank_0() {
    if is_waiting_rank() {
        return;
    }
    let port = free_port();
    let task = |job: usize, rank: usize| {
        start_rank(port, &format!("SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_PROCID={rank}"))
    };
    let first = task(7, 0);
    let named = [NAMED, &format!("(process {} on", first.pid())].map(String::from);
    let assert_refused = |stranger: Running, reason| {
        assert_mentions(stranger.finish().failed(), &[&named[0], &named[1], reason]);
    };
    assert_refused(task(8, 1), "this rank is no part of it");
    let mut second = task(7, 1);
    second.wait_for("has joined");
    assert_refused(task(7, 1), "it has a rank 1 already");
    let launcher = run(&format!("--nnodes 2 --node-rank 1 --master-port {port}"), "true");
    assert_refused(launcher, "this launcher is no part of it");
    release("end");
    [first, second].into_iter().for_each(|rank| drop(rank.finish().succeeded()));
}

#[test]
#[ignore = "needs network namespaces"]
fn of_two_machines_with_node_rank_0_only_the_one_at_the_master_address_stays() {
    let network = Network::new(2);
    let start = |machine: usize, node: &str| {
        let flags = ["--nnodes", "2", "--master-addr", Network::FIRST, "--node-rank", node];
        Running::start(network.on(machine).arg(LAUNCHER).args(flags).args(["echo", "up and away"]))
    };
    let [mistaken, first] = [1, 0].map(|machine| start(machine, "0"));
    let holder = format!("its --node-rank 0 is process {} on node0", first.pid());
    assert_mentions(mistaken.finish().failed(), &[NAMED, &holder]);
    assert_undisturbed([start(1, "1"), first]);
}
