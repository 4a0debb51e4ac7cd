//! The committed cases, at every stage and on every transport.

use std::process::Command;

use burn_ddp_testkit::{Ended, Running, assert_mentions, scratch};

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cases");

fn parity(cases: impl AsRef<std::ffi::OsStr>, flags: &[&str]) -> Ended {
    let mut command = Command::new(env!("CARGO_BIN_EXE_burn-ddp-parity"));
    command.arg(cases).args(["--sharding", "none,optimizer,gradients,parameters"]).args(flags);
    Running::start(&mut command).finish()
}

#[test]
fn every_case_equals_pytorch_at_every_stage() {
    assert_mentions(parity(CASES, &[]).succeeded(), &["all 9 cases passed"]);
}

#[test]
#[ignore = "needs MPICH"]
fn every_case_equals_pytorch_over_mpi() {
    assert_mentions(parity(CASES, &["--transport", "mpi"]).succeeded(), &["all 9 cases passed"]);
    let hybrid = parity(format!("{CASES}/hybrid"), &["--transport", "mpi", "--shard-size", "2"]);
    assert_mentions(hybrid.succeeded(), &["all 3 cases passed"]);
}

#[test]
fn a_wrong_weight_a_broken_file_and_an_empty_folder_all_fail() {
    assert_mentions(parity(scratch(), &[]).failed(), &["no .json cases"]);
    let mut case: serde_json::Value =
        serde_json::from_slice(&std::fs::read(format!("{CASES}/sgd.json")).unwrap()).unwrap();
    let value = &mut case["expected"]["parameters"]["block.bias"]["values"][3];
    *value = (value.as_f64().unwrap() + 3e-5).into();
    std::fs::write(scratch().join("off.json"), case.to_string()).unwrap();
    std::fs::write(scratch().join("cut.json"), "{").unwrap();
    assert_mentions(
        parity(scratch(), &[]).failed(),
        &["block.bias[3]", "cut.json is not a parity case", "2 of 2"],
    );
}

#[test]
fn cases_on_four_and_six_ranks_equal_pytorch_under_hybrid_sharding() {
    let cases = format!("{CASES}/hybrid");
    assert_mentions(parity(&cases, &["--shard-size", "2"]).succeeded(), &["all 3 cases passed"]);
    let words = ["shard size of 3", "world size, which is 4", "1 of 3"];
    assert_mentions(parity(&cases, &["--shard-size", "3"]).failed(), &words);
}
