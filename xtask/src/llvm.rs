//! CubeCL's build downloads LLVM unless its cache has one. This puts a local LLVM in that cache.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// The name that the locked version of `tracel-llvm-bundler` looks for.
const CACHED: &str = "tracel-llvm-23.1.0-4";

#[derive(clap::Args)]
pub struct Args {
    /// LLVM 22 or 23 with its static libraries, such as conda-forge's `llvmdev`. It must be writable.
    prefix: PathBuf,
}

pub fn run(Args { prefix }: Args) -> Result<()> {
    ensure!(prefix.join("bin/llvm-config").exists(), "{} has no bin/llvm-config", prefix.display());
    let prefix = prefix.canonicalize()?;
    let home = std::env::home_dir().context("there is no home folder")?;
    let data = std::env::var_os("XDG_DATA_HOME").map_or(home.join(".local/share"), PathBuf::from);
    let link = data.join("tracel").join(CACHED);
    ensure!(
        link.is_symlink() || !link.exists(),
        "{} already holds an LLVM: remove it to use another",
        link.display()
    );
    let marker = prefix.join(".tracel-llvm-installed");
    if !marker.exists() {
        std::fs::write(&marker, "").with_context(|| format!("could not write {}", marker.display()))?;
    }
    if link.read_link().ok().as_ref() != Some(&prefix) {
        std::fs::create_dir_all(data.join("tracel"))?;
        let _ = std::fs::remove_file(&link);
        std::os::unix::fs::symlink(&prefix, &link)?;
    }
    println!("{} -> {}", link.display(), prefix.display());
    Ok(())
}
