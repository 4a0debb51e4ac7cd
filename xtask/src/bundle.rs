//! Packs everything that checks a GPU box into one archive.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::cargo::{self, Device};

const PROGRAMS: [&str; 7] = [
    "burn-ddp-run",
    "burn-ddp-doctor",
    "burn-ddp-parity",
    "burn-ddp-bench",
    "resnet-cifar",
    "char-gpt",
    "finetune",
];
const TESTS: [&str; 4] = ["kernels", "layers", "group", "ranks"];

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "cuda")]
    device: Device,
    #[arg(long, default_value = "burn-ddp-bundle.tar.gz")]
    out: PathBuf,
    /// Builds without optimisation, which is quicker and does for the checks but not for timings.
    #[arg(long)]
    debug: bool,
}

pub fn run(Args { device, out, debug }: Args) -> Result<()> {
    let mut targets: Vec<_> = PROGRAMS.iter().flat_map(|name| ["--bin", name]).collect();
    targets.extend(TESTS.iter().flat_map(|name| ["--test", name]).chain((!debug).then_some("--release")));
    let staging = tempfile::tempdir()?;
    let folder = staging.path().join("burn-ddp");
    std::fs::create_dir(&folder)?;
    for (file, message) in cargo::executables(&targets, &device.features())? {
        let name = message["target"]["name"].as_str().unwrap_or_default();
        let copy = folder.join(if TESTS.contains(&name) { format!("test-{name}") } else { name.into() });
        cargo::run(Command::new("strip").arg(file).arg("-o").arg(copy))?;
    }
    let sources = ["crates/burn-ddp-parity/cases", "xtask/check.sh"].map(|path| cargo::root().join(path));
    cargo::run(Command::new("cp").arg("-R").args(sources).arg(&folder))?;
    let mut tar = Command::new("tar");
    cargo::run(
        tar.arg("-czf").arg(std::path::absolute(&out)?).arg("-C").arg(staging.path()).arg("burn-ddp"),
    )?;
    println!("wrote {}: unpack it, then run `burn-ddp/check.sh {} --quick`", out.display(), device.name());
    Ok(())
}
