//! Builds the parity replayer with the features that the run needs, and runs it.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{self, Device};

#[derive(clap::Args)]
pub struct Args {
    /// A folder of cases, in the format of crates/burn-ddp-checks/README.md.
    cases: PathBuf,
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// none, optimizer, gradients or parameters; several with commas.
    #[arg(long, default_value = "none")]
    sharding: String,
    /// Shards within groups of K ranks, and replicates across them. K must divide each case's world size.
    #[arg(long, value_name = "K", default_value = "world")]
    shard_size: String,
    /// auto, shm, nccl or mpi.
    #[arg(long, default_value = "auto")]
    transport: String,
}

pub fn run(Args { cases, device, sharding, shard_size, transport }: Args) -> Result<()> {
    ensure!(cases.exists(), "{} does not exist", cases.display());
    let mut replayer = Command::new(cargo::program("burn-ddp-parity", &device.features())?);
    cargo::run(replayer.arg(cases).args([
        "--device",
        device.name(),
        "--sharding",
        &sharding,
        "--shard-size",
        &shard_size,
        "--transport",
        &transport,
    ]))
}
