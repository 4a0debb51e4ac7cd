//! Short runs of `cargo xtask chaos`, and the example under Slurm. They need the workspace's programs to be built.

use std::path::{Path, PathBuf};
use std::process::Command;

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

fn built(program: &str) -> PathBuf {
    Path::new(XTASK).with_file_name(program)
}

fn assert_survives_chaos(program: &str, flags: &str) {
    let mut chaos = Command::new(XTASK);
    chaos.args(["chaos", "--seed", "1", "--program"]).arg(built(program)).args(flags.split(' '));
    assert!(chaos.status().unwrap().success());
}

#[test]
#[ignore = "needs the examples"]
fn a_run_that_saves_every_step_survives_chaos() {
    assert_survives_chaos("resnet-cifar", "--faults 6");
}

#[test]
#[ignore = "needs the examples"]
fn a_hybrid_run_that_saves_only_after_faults_survives_chaos() {
    assert_survives_chaos(
        "resnet-cifar",
        "--faults 4 --rescue --ranks 6 --sharding parameters --shard-size 2",
    );
}

#[test]
#[ignore = "needs the examples"]
fn a_run_that_restarts_on_other_ranks_survives_chaos() {
    assert_survives_chaos("resnet-cifar", "--faults 5 --resize --ranks 4");
}

#[test]
#[ignore = "needs the examples"]
fn a_run_whose_learning_rate_follows_its_evaluations_survives_chaos() {
    assert_survives_chaos("examples/plateau", "--plateau --faults 6 --rescue");
}

#[test]
#[ignore = "needs the examples, Slurm and network namespaces"]
fn the_example_trains_on_two_machines_under_slurm() {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.ci/slurm");
    assert!(Command::new(script).arg(built("resnet-cifar")).status().unwrap().success());
}
