//! The bundle's other programs. Each would link its own CubeCL and LLVM, so this one stands in for all of them, and is
//! told apart by the name of its file. Their modules therefore refer to each other through `super`, and not `crate`.

#[path = "../../examples/char-gpt/src/main.rs"]
mod char_gpt;
#[path = "../../crates/burn-ddp-doctor/src/main.rs"]
mod doctor;
#[path = "../../crates/burn-ddp-checks/src/main.rs"]
mod parity;
#[path = "../../examples/resnet-cifar/src/main.rs"]
mod resnet_cifar;

use std::process::{ExitCode, Termination};

/// `None` if this file is the benchmark. Its names are hard links, so a program that starts itself again keeps its own.
pub fn run_by_name() -> Option<ExitCode> {
    Some(match std::env::current_exe().ok()?.file_name()?.to_str()? {
        "burn-ddp-doctor" => doctor::main(),
        "burn-ddp-parity" => parity::main().report(),
        "resnet-cifar" => resnet_cifar::main().report(),
        "char-gpt" => char_gpt::main().report(),
        _ => return None,
    })
}
