//! The benchmark runs and reports. Its speed targets are not tests.

use std::process::Command;

use burn_ddp_testkit::{Running, assert_mentions, scratch};

#[test]
fn a_peer_that_is_not_installed_is_skipped_and_the_rest_is_written() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_burn-ddp-bench"));
    command.args("collectives --device cpu --rounds 1 --json new/rows.json".split(' '));
    let output =
        Running::start(command.current_dir(scratch()).envs([("PATH", scratch()), ("HOME", scratch())]))
            .finish();
    assert_mentions(output.succeeded(), &["skipped: PyTorch", "skipped: mpicc"]);
    let report: serde_json::Value =
        serde_json::from_slice(&std::fs::read(scratch().join("new/rows.json")).unwrap()).unwrap();
    let gloo = &report["rows"]["allreduce/1MiB/gloo"];
    let traffic = &report["rows"]["traffic/16"];
    assert!(gloo["ours"].as_f64().unwrap() > 0.0 && gloo["ratio"].is_null());
    assert!((traffic["ratio"].as_f64().unwrap() - 15.0 / 16.0).abs() < 1e-3, "{traffic}");
}
