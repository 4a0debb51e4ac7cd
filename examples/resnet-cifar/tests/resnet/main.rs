//! The example, run as a user runs it.

mod data;
mod events;
mod launchers;
mod mishaps;
mod recipes;
#[cfg(feature = "cuda")]
mod recorded;
mod runs;
mod weights;

use std::process::Command;

use burn_ddp_testkit::{Running, scratch};
use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_resnet-cifar");

/// The example behind `launcher`, writing to `out` in the test's folder, on one thread a rank.
fn command(launcher: &str, out: &str, flags: &str) -> Command {
    let mut words = launcher.split_whitespace().chain([PROGRAM]).chain(flags.split_whitespace());
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["--out", out]).current_dir(scratch()).env("OMP_NUM_THREADS", "1");
    command
}

fn start(out: &str, flags: &str) -> Running {
    Running::start(&mut command("", out, flags))
}

fn summary(out: &str) -> Value {
    serde_json::from_slice(&std::fs::read(scratch().join(out).join("summary.json")).unwrap()).unwrap()
}

fn run(out: &str, flags: &str) -> Value {
    start(out, flags).finish().succeeded();
    summary(out)
}
