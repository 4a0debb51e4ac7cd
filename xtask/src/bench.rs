//! Builds the benchmark for this box, and runs it.

use std::process::Command;

use anyhow::Result;

use crate::cargo::{self, Device};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    flags: Vec<String>,
}

pub fn run(Args { flags }: Args) -> Result<()> {
    let has =
        |flag: &str| flags.iter().any(|given| given == flag || given.strip_prefix("--device=") == Some(flag));
    let counts_launches = flags.iter().any(|flag| flag.trim_start_matches("--only=").starts_with("launches"));
    let device = if has("wgpu") {
        Device::Wgpu
    } else if counts_launches || has("cuda") || !has("cpu") && cargo::gpu_count() > 0 {
        Device::Cuda
    } else {
        Device::Cpu
    };
    if flags.iter().any(|flag| flag.starts_with("--data")) {
        cargo::program("resnet-cifar", &device.features())?;
    }
    cargo::run(Command::new(cargo::program("burn-ddp-bench", &device.features())?).args(flags))
}
