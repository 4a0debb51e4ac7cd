//! The CUDA build on the recorder. No kernel runs there, so this checks calls and not values.

use std::fs;

use burn_ddp_testkit::{Running, record_in, scratch};
use serde_json::json;

use crate::{command, make_model, set_up};

/// How often a run of three steps has made each of these calls.
fn calls<const N: usize>(name: &str, flags: &str, calls: [&str; N]) -> [usize; N] {
    let folder = scratch().join(name);
    fs::create_dir(&folder).unwrap();
    let mut command =
        command(&format!("--out {name}/out --device cuda --precision bf16 --max-steps 3 {flags}"));
    command
        .envs(record_in(&folder, 90).unwrap())
        .env("BURN_DDP_LAYERS", "fused")
        .env("XDG_CACHE_HOME", scratch());
    Running::start(&mut command).finish().succeeded();
    let log = fs::read_to_string(folder.join("rank-0.log")).unwrap();
    calls.map(|call| log.lines().filter(|line| line.strip_prefix("library cudnn_") == Some(call)).count())
}

#[test]
#[ignore = "needs libdevice"]
fn packed_steps_in_bf16_take_cudnns_attention_and_exact_sums_its_deterministic_form() {
    const LAYERS: usize = 2;
    set_up();
    make_model("wide", json!({"head_dim": 16, "num_hidden_layers": LAYERS}));
    let kinds = ["attention", "attention_backward", "attention_deterministic_backward"];
    assert_eq!(calls("plain", "--model wide --batch-size 2", kinds), [3 * LAYERS, 3 * LAYERS, 0]);
    let exact = "--model wide --batch-size 2 --global-batch 2 --exact --lora 2";
    assert_eq!(calls("exact", exact, kinds), [3 * LAYERS, 0, 3 * LAYERS]);
}
