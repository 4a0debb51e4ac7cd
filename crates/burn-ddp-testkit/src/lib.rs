//! Runs a test as several real processes, under a deadline.
//!
//! [`ranks`] starts the test binary again once per rank, filtered to the calling test. Code before
//! the call therefore runs in every process, and code after it only in the first.
//!
//! [`cuda`] stands in for NVIDIA's libraries.

pub mod cuda;
mod limits;
mod network;
mod process;
mod recorder;

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use burn_ddp_launch::internal::{Meeting, StoreServer, rank_environment};
pub use limits::{limit_file_size, limit_memory};
pub use network::Network;
pub use process::{Ended, Running, free_port, is_alive, signal, wait_until};
pub use recorder::record_in;
pub use rustix::process::Signal;

const PHASE: &str = "BURN_DDP_TEST_PHASE";
const RANKS_PER_MACHINE: &str = "BURN_DDP_TEST_RANKS_PER_MACHINE";
const FOLDER: &str = "BURN_DDP_TEST_FOLDER";

thread_local! {
    static NEXT_PHASE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
    static SCRATCH: tempfile::TempDir = tempfile::tempdir().expect("a temporary folder");
}

/// Runs `body` on `world_size` processes, which must all succeed. A test may call this many times.
pub fn ranks(world_size: usize, body: impl FnOnce()) {
    assert_all_finished(ranks_ending(world_size, body));
}

/// Like [`ranks`], with each rank on the [`Network`]'s node that `nodes` gives. Rank 0's must be 0.
pub fn ranks_on(nodes: &[usize], body: impl FnOnce()) {
    assert_all_finished(run_ranks(nodes, &[], body));
}

/// Like [`ranks`], with these `variables` in each rank's environment.
pub fn ranks_with(world_size: usize, variables: &[(&str, &str)], body: impl FnOnce()) {
    assert_all_finished(run_ranks(&vec![0; world_size], variables, body));
}

fn assert_all_finished(ended: Option<Vec<Ended>>) {
    let ended = ended.unwrap_or_default();
    let world_size = ended.len();
    for (rank, ended) in ended.iter().enumerate() {
        assert!(
            ended.status.success(),
            "rank {rank} of {world_size} failed, {}:\n{}",
            ended.status,
            ended.output
        );
        assert!(ended.output.contains(FINISHED), "rank {rank} did not run:\n{}", ended.output);
    }
}

const FINISHED: &str = "the rank finished its part";

/// Like [`ranks`], but returns how each rank ended. Ranks that froze themselves are killed once
/// the others are done. Inside a rank it returns `None`, or not at all.
///
/// With `BURN_DDP_TEST_RANKS_PER_MACHINE` set, the ranks are spread over a [`Network`].
pub fn ranks_ending(world_size: usize, body: impl FnOnce()) -> Option<Vec<Ended>> {
    let each = std::env::var(RANKS_PER_MACHINE).map_or(world_size, |each| each.parse().expect("a number"));
    run_ranks(&Vec::from_iter((0..world_size).map(|rank| rank / each)), &[], body)
}

fn run_ranks(nodes: &[usize], variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Vec<Ended>> {
    let world_size = nodes.len();
    let phase = NEXT_PHASE.replace(NEXT_PHASE.get() + 1).to_string();
    if let Ok(own) = std::env::var(PHASE) {
        if own == phase {
            body();
            println!("{FINISHED}");
            std::process::exit(0);
        }
        return None;
    }
    let store = StoreServer::open(true, 0, "test").expect("a loopback port");
    let meeting = Meeting { host: "127.0.0.1".into(), port: store.port(), secret: "test".into() };
    let network = nodes.iter().max().filter(|last| **last > 0).map(|last| Network::new(last + 1));
    let run = |test: &mut Command| Running::start(test.envs(variables.iter().copied()).env(PHASE, &phase));
    let start = |rank| match &network {
        Some(network) => run(this_test_under(&mut network.rank(nodes, rank))),
        None => run(this_test().envs(rank_environment(&meeting, rank, &(0..world_size), world_size))),
    };
    let mut running: Vec<_> = (0..world_size).map(start).collect();
    process::poll(|| running.iter_mut().all(|rank| rank.has_ended() || rank.is_frozen()));
    Some(running.into_iter().map(Running::kill).collect())
}

/// A command that runs the calling test alone in a new process.
pub fn this_test() -> Command {
    let mut command = Command::new(std::env::current_exe().expect("the test binary's path"));
    let thread = std::thread::current();
    command.args(["--exact", thread.name().expect("a test's thread"), "--nocapture", "--include-ignored"]);
    command.env(FOLDER, scratch());
    command
}

/// The same, as the last arguments of `launcher`.
pub fn this_test_under(launcher: &mut Command) -> &mut Command {
    let test = this_test();
    launcher.arg(test.get_program()).args(test.get_args()).env(FOLDER, scratch())
}

/// A folder that the test and all its ranks share. It is removed when the test ends.
pub fn scratch() -> PathBuf {
    std::env::var_os(FOLDER).map_or_else(|| SCRATCH.with(|folder| folder.path().into()), PathBuf::from)
}

/// Lets the programs that this test starts get SIGHUP, also if the tests run under `nohup`. A child inherits an ignored
/// signal, but not a handler.
pub fn undo_nohup() {
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Default::default())
        .expect("a handler for SIGHUP");
}

/// Sends `which` to this process, and gives it time to arrive.
pub fn signal_self(which: Signal) {
    signal(std::process::id(), which);
    std::thread::sleep(std::time::Duration::from_millis(100));
}

/// Says that the calling test, or a part of it, does not apply here. It is shown although the test passes.
pub fn say_skipped(reason: &str) {
    let thread = std::thread::current();
    // The test harness would capture `eprintln!`.
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}

/// Asserts that `text` holds every one of `words`.
#[track_caller]
pub fn assert_mentions(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    for word in words {
        assert!(text.contains(word), "`{word}` is missing from:\n{text}");
    }
}

/// Lets Open MPI run more ranks than cores, in a container too, and only over loopback TCP.
pub const MPI_OVER_TCP: [(&str, &str); 6] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "tcp,self"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
];
