//! The event files, as TensorBoard reads them.

use std::process::Command;

use burn_ddp_testkit::scratch;
use serde_json::{Value, json};

use crate::run;
use crate::runs::lines;

/// Purging is off, so a step that was written twice would show.
const READER: &str = "
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1], size_guidance={'scalars': 0}, purge_orphaned_data=False).Reload()
print(json.dumps({tag: [[e.step, e.value] for e in events.Scalars(tag)] for tag in events.Tags()['scalars']}))
";

#[test]
#[ignore = "needs TensorBoard, for python3 or for BURN_DDP_TEST_PYTHON"]
fn tensorboard_reads_each_step_once_after_a_resume_from_an_earlier_one() {
    run("out", "--ranks 2 --noise-scale --checkpoint-every 20 --max-steps 30");
    std::fs::remove_dir_all(scratch().join("out/checkpoints/step-00000030")).unwrap();
    run("out", "--ranks 2 --noise-scale --resume --max-steps 50");

    let python = std::env::var_os("BURN_DDP_TEST_PYTHON").unwrap_or("python3".into());
    let output =
        Command::new(python).args(["-c", READER]).arg(scratch().join("out/tensorboard")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let read: Value = serde_json::from_slice(&output.stdout).unwrap();
    let lines = lines("out");
    assert!(lines.iter().map(|line| line["step"].as_u64().unwrap()).eq(1..=50));
    for name in ["loss", "lr", "grad_norm", "test_accuracy", "noise_scale", "waiting_seconds"] {
        let point = |line: &Value| Some(json!([line["step"], f64::from(line[name].as_f64()? as f32)]));
        assert_eq!(read[name], Value::from_iter(lines.iter().filter_map(point)), "{name}");
    }
}

/// What `tensorboard --load_fast=false` does, with a run between its two reloads.
const LIVE_READER: &str = "
import subprocess, sys
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
events = EventAccumulator('out/tensorboard', tensor_size_guidance={'scalars': 0}).Reload()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print([event.step for event in events.Reload().Tensors('loss')])
";

#[test]
#[ignore = "needs TensorBoard, for python3 or for BURN_DDP_TEST_PYTHON"]
fn a_running_tensorboard_follows_a_resume() {
    run("out", "--resume --max-steps 3");
    let mut python = Command::new(std::env::var_os("BURN_DDP_TEST_PYTHON").unwrap_or("python3".into()));
    python.args(["-c", LIVE_READER, crate::PROGRAM, "--out", "out", "--resume", "--max-steps", "6"]);
    let output = burn_ddp_testkit::Running::start(python.current_dir(scratch())).finish().succeeded();
    burn_ddp_testkit::assert_mentions(output, &["[1, 2, 3, 4, 5, 6]"]);
}
