//! `burn-ddp-run` as a user meets it, with shell scripts for ranks.

use std::process::Command;

use burn_ddp_testkit::{Running, Signal, assert_mentions, is_alive, signal, wait_until};

fn run(flags: &str, script: &str) -> Running {
    let mut command = Command::new(env!("CARGO_BIN_EXE_burn-ddp-run"));
    Running::start(command.args(flags.split(' ')).args(["sh", "-c", script]))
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
    std::thread::sleep(std::time::Duration::from_millis(400));
    assert!(is_alive(rank));
    signal(job.pid(), Signal::TERM);
    job.finish().failed();
    wait_until(|| !is_alive(rank));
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
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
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
    let mut command = Command::new(env!("CARGO_BIN_EXE_burn-ddp-run"));
    command.args(["--max-restarts", "1", "sh", "-c", "echo up; [ $TORCHELASTIC_RESTART_COUNT = 1 ]"]);
    assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());
}

#[test]
fn a_job_goes_on_without_a_machine_and_takes_it_in_at_the_next_restart() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let ends = |attempt: usize| burn_ddp_testkit::scratch().join(attempt.to_string());
    let script = format!(
        "n=$TORCHELASTIC_RESTART_COUNT; echo attempt $n: $RANK of $WORLD_SIZE; \
         until [ -e '{}'/$n ]; do sleep 0.05; done; [ $n = 2 ]",
        burn_ddp_testkit::scratch().display()
    );
    let start = |node| {
        let flags = "--nnodes 3 --min-nodes 2 --node-wait 4 --max-restarts 2";
        run(&format!("{flags} --node-rank {node} --master-port {port}"), &script)
    };
    let [mut last, mut lost, mut first] = [2, 1, 0].map(start);
    lost.wait_for("attempt 0: 1 of 3");
    drop(lost);
    std::fs::write(ends(0), "").unwrap();
    first.wait_for("going on with 2 of 3 machines, without machine 1");
    last.wait_for("attempt 1: 1 of 2");

    let mut all = [first, start(1), last];
    std::fs::write(ends(1), "").unwrap();
    for (rank, launcher) in all.iter_mut().enumerate() {
        launcher.wait_for(&format!("attempt 2: {rank} of 3"));
    }
    std::fs::write(ends(2), "").unwrap();
    all.into_iter().for_each(|launcher| drop(launcher.finish().succeeded()));
    assert_mentions(run("--nnodes 2 --min-nodes 3", "true").finish().failed(), &["at least 3", "allows 2"]);
}
