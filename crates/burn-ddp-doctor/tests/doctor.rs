//! The program, as a user runs it.

use std::process::Command;

use burn_ddp_testkit::{Ended, Running, assert_mentions};

fn doctor(flags: &str) -> Ended {
    Running::start(Command::new(env!("CARGO_BIN_EXE_burn-ddp-doctor")).args(flags.split(' '))).finish()
}

/// The slow link is a simulation.
#[test]
fn the_doctor_describes_the_ranks_checks_their_sums_and_names_a_slow_link() {
    let ended = doctor("--ranks 3 --device cpu --mebibytes 2 --simulate-slow-link 2");
    assert_eq!(ended.status.code(), Some(2), "{}", ended.output);
    let words = ["rank 2: host ", "CPU, transport shared memory", "the values are right", "bus bandwidth: "];
    assert_mentions(&ended.output, &words);
    assert_mentions(
        &ended.output,
        &["link from rank 1 to rank 2: 0.02 GB/s", "warning: the link from rank 1 on"],
    );
}

#[test]
fn one_rank_has_nothing_to_be_slow_against() {
    assert_mentions(doctor("--device cpu --mebibytes 1").succeeded(), &["no problem found"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_machine_without_an_adapter_is_told_what_to_install() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_burn-ddp-doctor"));
    // These hide Vulkan's and OpenGL's drivers.
    command.envs(["VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"].map(|name| (name, "/absent.json")));
    let cure = if cfg!(feature = "wgpu") { "install its Vulkan driver" } else { "--features wgpu" };
    assert_mentions(Running::start(command.args(["--device", "wgpu"])).finish().failed(), &[cure]);
}

#[test]
fn what_is_missing_for_gpus_is_named_with_its_cure() {
    if Command::new("nvidia-smi").output().is_ok() {
        return burn_ddp_testkit::say_skipped("this machine has NVIDIA's driver");
    }
    let cure = if cfg!(feature = "cuda") { "no NVIDIA driver was found" } else { "--features cuda" };
    assert_mentions(doctor("--ranks 2 --device cuda").failed(), &[cure]);
}
