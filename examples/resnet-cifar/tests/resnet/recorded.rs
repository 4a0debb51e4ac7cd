//! The CUDA build on the recorder. No kernel runs there, so these check calls and not values.

use std::fs;

use burn_ddp_testkit::{Ended, Running, assert_mentions, record_in, scratch};

use crate::command;

/// Two ranks, which write their calls to the folder `name`. CubeCL's cache, with the trial's, is the test's own.
fn on_the_recorder(name: &str, layers: &str, flags: &str) -> Ended {
    let folder = scratch().join(name);
    fs::create_dir(&folder).unwrap();
    fs::write(scratch().join("cubecl.toml"), "[environment]\npath = { directory = \"cache\" }\n").unwrap();
    let mut command = command("", &format!("{name}/out"), &format!("--device cuda --ranks 2 {flags}"));
    Running::start(command.envs(record_in(&folder, 90).unwrap()).env("BURN_DDP_LAYERS", layers)).finish()
}

fn calls(name: &str, function: &str) -> usize {
    fs::read_to_string(scratch().join(name).join("rank-1.log")).unwrap().matches(function).count()
}

/// In how many steps the host does not wait for the device from the start of backward to the seal on the verdict.
///
/// The update follows the seal. Burn's thread may launch it late, so its own place in the log shows nothing.
fn steps_without_a_wait(name: &str) -> usize {
    let log = fs::read_to_string(scratch().join(name).join("rank-1.log")).unwrap();
    let is_free = |(seal, _): &(usize, _)| {
        // The loss's backward kernel has the name of its forward one, and comes later.
        let backward = log[..*seal].rfind("launch cross_entropy").unwrap();
        !log[backward..*seal].lines().any(|line| line == "wait")
    };
    log.match_indices("launch seal_verdict").filter(is_free).count()
}

#[test]
#[ignore = "needs libdevice"]
fn two_ranks_step_through_the_libraries_with_and_without_replays() {
    let data = crate::data::cifar_10();
    let flags = format!("--data {} --batch-size 1 --max-steps 4", data.display());
    let output = on_the_recorder("eager", "fused", &flags).succeeded();
    assert!(!output.contains("waits for the device"), "{output}");
    assert_eq!(steps_without_a_wait("eager"), 3);
    assert_mentions(output, &["conv2d: fused, cuDNN", "linear: fused, cuBLASLt", "finished at step 4"]);
    assert_eq!(calls("eager", "cudnn_convolution_weight_gradient"), 4 * 19);
    assert_eq!(calls("eager", "cuGraphLaunch"), 0);

    on_the_recorder("replayed", "fused", &format!("{flags} --replay")).succeeded();
    assert_eq!(calls("replayed", "cuGraphLaunch"), 2);

    // Each rank has a database of its own, and the second job has found the same two.
    let names = scratch().join("cache").read_dir().unwrap().map(|file| file.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().ends_with(".db")).count(), 2);
}

/// Kernels that do not run give wrong results. The data is absent, so that the job ends before Burn tunes its own.
#[test]
#[ignore = "needs libdevice"]
fn the_first_job_tries_the_kernels_on_one_rank_and_every_job_names_those_that_failed() {
    let [first, second] =
        ["first", "second"].map(|name| on_the_recorder(name, "auto", "--data absent").failed());
    assert_mentions(&first, &["trying the fused kernels", "[26/26]", "absent does not exist"]);
    assert!(second.contains("absent does not exist") && !second.contains("trying the fused"), "{second}");
    // Each start names every family that has failed, once.
    for output in [first, second] {
        assert_eq!(output.matches("bf16, f16: the fused kernels gave a wrong result").count(), 9, "{output}");
    }
}
