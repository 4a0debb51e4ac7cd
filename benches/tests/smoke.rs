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

/// It leaves out bf16 without NVIDIA's libraries, because Burn takes minutes to tune each of those rows.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs libdevice"]
fn the_cuda_builds_steps_keep_their_budgets_of_launches() {
    let rows = "resnet20/f32 resnet20/bf16 resnet20/plain resnet20/sharded resnet20/replay resnet20/cubecl/f32 \
                gpt/f32 gpt/bf16 gpt/cubecl/f32 resnet18 llama";
    let mut command = Command::new(env!("CARGO_BIN_EXE_burn-ddp-bench"));
    command.args(["launches", "--no-instructions"]);
    command.args(rows.split(' ').map(|row| format!("--only=launches/{row}")));
    // Burn's tuning results stay there for the next run.
    let cache = env!("CARGO_TARGET_TMPDIR");
    assert!(command.current_dir(cache).env("XDG_CACHE_HOME", cache).status().unwrap().success());
}
