//! `burn-ddp-run` as a user meets it, with shell scripts for ranks.

mod lost;
mod strangers;

use std::process::Command;
use std::time::Duration;

use burn_ddp_launch::internal::{Job, Merger, Session, StopSignal, Timeouts};
use burn_ddp_testkit::{
    Running, Signal, assert_mentions, free_port, is_alive, scratch, signal, this_test_under, wait_until,
};

const LAUNCHER: &str = env!("CARGO_BIN_EXE_burn-ddp-run");
const HEARTBEAT: Duration = Duration::from_secs(3);
const IS_RANK: &str = "IS_A_LAUNCHED_RANK";

fn run(flags: &str, script: &str) -> Running {
    Running::start(Command::new(LAUNCHER).args(flags.split(' ')).args(["sh", "-c", script]))
}

/// Starts the calling test as the ranks of a launcher.
fn run_this_test(flags: &str) -> Running {
    Running::start(this_test_under(Command::new(LAUNCHER).args(flags.split(' ')).env(IS_RANK, "1")))
}

/// If this process is a rank, joins its job and waits for the others. Its failure to do so ends it.
fn join_if_rank() -> Option<(usize, Session)> {
    std::env::var_os(IS_RANK)?;
    let job = Job::from_env(None).unwrap().unwrap();
    let timeouts = Timeouts { join: Duration::from_secs(200), heartbeat: HEARTBEAT };
    let session = Session::join(&job, timeouts).unwrap_or_else(|error| {
        println!("{error}");
        std::process::exit(1)
    });
    session.collect(&session.post("arrival".into(), Vec::new(), Merger::CONCAT, timeouts.join)).unwrap();
    println!("rank {} has joined", job.rank);
    Some((job.rank, session))
}

/// Lets the ranks that wait for `name` go on.
fn release(name: &str) {
    std::fs::write(scratch().join(name), "").unwrap();
}

#[test]
fn ranks_get_torchruns_variables_and_labelled_output_in_both_spellings() {
    for flags in ["--nproc-per-node 2 --max-restarts 0", "--nproc_per_node=2 --node_rank=0"] {
        let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR";
        let lines = ["[rank 0] 0 0 2 2 127.0.0.1", "[rank 1] 1 1 2 2 127.0.0.1"];
        assert_mentions(run(flags, script).finish().succeeded(), &lines);
    }
}

#[test]
fn one_failed_rank_ends_the_job_with_its_exit_code_or_signal() {
    for (failure, words, code) in [
        ("exit 7", "burn-ddp: rank 1 failed with exit code 7", 7),
        ("kill -9 $$", "burn-ddp: rank 1 was killed by signal 9 (SIGKILL)", 137),
    ] {
        let script = format!("if [ $RANK = 1 ]; then {failure}; fi; exec sleep 1000");
        let ended = run("--nproc-per-node 2", &script).finish();
        assert_eq!(ended.status.code(), Some(code));
        assert_mentions(ended.output, &[words]);
    }
}

#[test]
fn a_failed_job_restarts_as_often_as_allowed() {
    let script = "[ $TORCHELASTIC_RESTART_COUNT = 2 ]";
    assert_mentions(run("--max-restarts 2", script).finish().succeeded(), &["restart 2 of 2"]);
    assert_mentions(run("--max-restarts 1", script).finish().failed(), &["exit code 1"]);
}

#[test]
fn no_rank_outlives_a_signalled_launcher() {
    for which in [Signal::INT, Signal::TERM, Signal::KILL] {
        let mut job = run("--nproc-per-node 2", "echo up $RANK; exec sleep 1000");
        job.wait_for("up 0");
        job.wait_for("up 1");
        let ranks = job.children();
        assert_eq!(ranks.len(), 2);
        signal(job.pid(), which);
        job.finish().failed();
        wait_until(|| !ranks.iter().copied().any(is_alive));
    }
}

#[test]
fn a_second_signal_kills_ranks_that_ignore_the_first() {
    let mut job = run("--nproc-per-node 1", "trap '' TERM; echo up; exec sleep 1000");
    job.wait_for("up");
    let rank = job.children()[0];
    signal(job.pid(), Signal::TERM);
    job.wait_for("a second signal");
    std::thread::sleep(Duration::from_millis(400));
    assert!(is_alive(rank));
    signal(job.pid(), Signal::TERM);
    job.finish().failed();
    wait_until(|| !is_alive(rank));
}

/// Ctrl-C reaches a rank from the terminal, and again from its launcher, which may be slow.
#[test]
fn a_rank_that_is_saving_survives_its_launchers_late_copy_of_a_signal() {
    if let Some(_joined) = join_if_rank() {
        let stop = StopSignal::listen().unwrap();
        println!("listening");
        wait_until(|| stop.received().is_some());
        println!("saving");
        wait_until(|| scratch().join("saved").exists());
        return println!("the checkpoint is whole");
    }
    let mut job = run_this_test("--nproc-per-node 1");
    job.wait_for("listening");
    signal(job.children()[0], Signal::TERM);
    job.wait_for("saving");
    std::thread::sleep(Duration::from_millis(400));
    signal(job.pid(), Signal::TERM);
    job.wait_for("asking the ranks to stop");
    std::thread::sleep(Duration::from_millis(400));
    release("saved");
    let ended = job.finish();
    assert_eq!(ended.status.code(), Some(143));
    assert_mentions(ended.output, &["the checkpoint is whole"]);
}

#[test]
fn a_taken_port_and_impossible_flags_are_named() {
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    let output = run(&format!("--master-port {port}"), "true").finish().failed();
    assert_mentions(output, &[&format!("port {port} is taken")]);
    assert_mentions(run("--node-rank 2", "true").finish().failed(), &["--nnodes is 1"]);
    assert_mentions(run("--nproc-per-node 0", "true").finish().failed(), &["--nproc-per-node"]);
}

#[test]
fn machines_meet_at_any_spelling_of_loopback() {
    for address in ["::1", "[::1]", "127.0.0.2"] {
        let port = free_port();
        let done = burn_ddp_testkit::scratch().join(address);
        let flags =
            |node| format!("--nnodes 2 --node-rank {node} --master-addr {address} --master-port {port}");
        let first = run(&flags(0), &format!("until [ -e '{}' ]; do sleep 0.05; done", done.display()));
        run(&flags(1), &format!("touch '{}'", done.display())).finish().succeeded();
        first.finish().succeeded();
    }
}

#[test]
fn a_closed_pipe_stops_no_restart() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(LAUNCHER);
    command.args(["--max-restarts", "1", "sh", "-c", "echo up; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"]);
    assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());
}

#[test]
fn a_job_goes_on_without_a_machine_and_takes_it_back_with_no_restart_left() {
    let folder = tempfile::tempdir().unwrap();
    let flags =
        format!("--nnodes 3 --min-nodes 2 --node-wait 4 --max-restarts 1 --master-port {}", free_port());
    let script = format!("{}; [ $TORCHELASTIC_RESTART_COUNT != 0 ]", stoppable(folder.path()));
    let end = |attempt: usize| std::fs::write(folder.path().join(format!("stop-{attempt}")), "").unwrap();
    let start = |node| run(&format!("{flags} --node-rank {node}"), &script);
    let [mut last, mut lost, mut first] = [2, 1, 0].map(start);
    lost.wait_for("up 1 of 3");
    drop(lost);
    end(0);
    first.wait_for("going on with 2 of 3 machines, without machine 1");
    first.wait_for("up 0 of 2");
    last.wait_for("up 1 of 2");

    let mut back = start(1);
    back.wait_for("up 1 of 3");
    first.wait_for("machine 1 has come back");
    wait_until(|| last.output().matches("up 2 of 3").count() == 2);
    end(2);
    [first, back, last].into_iter().for_each(|launcher| drop(launcher.finish().succeeded()));
    assert_mentions(run("--nnodes 2 --min-nodes 3", "true").finish().failed(), &["at least 3", "allows 2"]);
}

#[test]
fn a_machine_that_the_job_never_had_waits_for_its_next_restart() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--nnodes 1:2 --node-wait 2 --max-restarts 1 --master-port {}", free_port());
    let script = format!("{}; [ $TORCHELASTIC_RESTART_COUNT != 0 ]", stoppable(folder.path()));
    let end = |attempt: usize| std::fs::write(folder.path().join(format!("stop-{attempt}")), "").unwrap();
    let mut first = run(&flags, &script);
    first.wait_for("up 0 of 1");
    let mut late = run(&format!("{flags} --node-rank 1"), &script);
    late.wait_for("waiting for the job's next restart");
    assert!(!folder.path().join("stop-0").exists());
    end(0);
    late.wait_for("up 1 of 2");
    end(1);
    [first, late].into_iter().for_each(|launcher| drop(launcher.finish().succeeded()));
}

/// A rank that leaves cleanly once any rank has been told to stop, as those of a job do.
fn stoppable(folder: &std::path::Path) -> String {
    let stop = format!("{}/stop-$TORCHELASTIC_RESTART_COUNT", folder.display());
    format!(
        "trap 'touch {stop}' TERM HUP USR1; echo up $RANK of $WORLD_SIZE; until [ -e {stop} ]; do sleep 0.05; done"
    )
}

#[test]
fn a_job_that_a_signal_has_stopped_exits_with_128_plus_that() {
    burn_ddp_testkit::undo_nohup();
    for (which, code) in [(Signal::HUP, 129), (Signal::INT, 130), (Signal::USR1, 138), (Signal::TERM, 143)] {
        let folder = tempfile::tempdir().unwrap();
        let mut job = run("--nproc-per-node 1 --max-restarts 2", &stoppable(folder.path()));
        job.wait_for("up 0");
        signal(job.pid(), which);
        let ended = job.finish();
        assert_eq!(
            (ended.status.code(), ended.output.matches("up 0").count()),
            (Some(code), 1),
            "{}",
            ended.output
        );
    }
}

#[test]
fn an_elastic_job_goes_on_without_a_machine_that_was_told_to_stop() {
    let folder = tempfile::tempdir().unwrap();
    let port = free_port();
    let flags = format!("--nnodes 3 --min-nodes 2 --node-wait 3 --master-port {port}");
    let meet =
        format!("cd {}; touch $RANK; until [ -e 0 -a -e 1 ]; do sleep 0.05; done", folder.path().display());
    let script = format!(
        "[ $WORLD_SIZE = 2 ] && {{ {meet}; echo finished on two; exit; }}; {}",
        stoppable(folder.path())
    );
    let [mut drained, last, first] =
        [1, 2, 0].map(|node| run(&format!("{flags} --node-rank {node}"), &script));
    drained.wait_for("up 1 of 3");
    signal(drained.pid(), Signal::TERM);
    assert_eq!(drained.finish().status.code(), Some(143));
    [first, last]
        .into_iter()
        .for_each(|machine| assert_mentions(machine.finish().succeeded(), &["finished on two"]));
}

#[test]
fn machines_that_share_a_home_meet_and_those_with_other_keys_both_fail() {
    let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let start = |port: u16, node: usize, home: usize, script: &str| {
        let mut command = Command::new(LAUNCHER);
        command.env_remove("BURN_DDP_SECRET").env("XDG_CONFIG_HOME", homes[home].path());
        command.args(format!("--nnodes 2 --node-rank {node} --master-port {port}").split(' '));
        Running::start(command.args(["sh", "-c", script]))
    };
    let port = free_port();
    let shared = [0, 1].map(|node| start(port, node, 0, "echo secret $BURN_DDP_SECRET; sleep 2"));
    let outputs = shared.map(|machine| machine.finish().succeeded());
    let key = std::fs::read_to_string(homes[0].path().join("burn-ddp/secret")).unwrap();
    outputs.iter().for_each(|output| assert_mentions(output, &[&format!("secret {key}")]));

    let port = free_port();
    for machine in [0, 1].map(|node| start(port, node, node, "exec sleep 1000")) {
        assert_mentions(
            machine.finish().failed(),
            &["another secret", "BURN_DDP_SECRET", "copy", "burn-ddp/secret"],
        );
    }
}
