//! Runs cargo and other programs for the tasks.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Device {
    Cpu,
    Cuda,
    Wgpu,
}

impl Device {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
        }
    }

    pub fn features(self) -> Vec<&'static str> {
        match self {
            Self::Cpu => Vec::new(),
            Self::Cuda => vec!["burn-ddp/cuda", "burn-ddp-bench/cuda", "burn-ddp-doctor/cuda"],
            Self::Wgpu => vec!["burn-ddp/wgpu", "burn-ddp-bench/wgpu", "burn-ddp-doctor/wgpu"],
        }
    }
}

/// The GPUs that `nvidia-smi` lists.
pub fn gpu_count() -> usize {
    let listed =
        Command::new("nvidia-smi").arg("-L").output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listed).lines().filter(|line| line.starts_with("GPU")).count()
}

pub fn root() -> PathBuf {
    let xtask =
        std::env::var_os("CARGO_MANIFEST_DIR").map_or(env!("CARGO_MANIFEST_DIR").into(), PathBuf::from);
    xtask.parent().map(Path::to_owned).unwrap_or_default()
}

pub fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // Build scripts that watch these would rerun, and rebuild all that depends on them.
    let ours = std::env::vars_os().map(|(name, _)| name).filter(|name| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
    });
    ours.for_each(|name| _ = command.env_remove(name));
    command.current_dir(root());
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("could not start {}", command.get_program().display()))?;
    ensure!(status.success(), "{} failed with {status}", command.get_program().display());
    Ok(())
}

/// Builds the chosen targets, and returns the executables with their targets' descriptions.
/// It always builds for the whole workspace, so that every task shares one build of Burn.
pub fn executables(targets: &[&str], features: &[&str]) -> Result<Vec<(PathBuf, Value)>> {
    let mut command = cargo();
    command.args(["build", "--workspace", "--message-format=json-render-diagnostics"]).args(targets);
    let output = command.args(["--features", &features.join(",")]).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the build failed");
    let messages = output.stdout.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice::<Value>);
    Ok(messages.filter_map(|message| Some((message["executable"].as_str()?.into(), message))).collect())
}

/// Builds one program in release mode.
pub fn program(name: &str, features: &[&str]) -> Result<PathBuf> {
    Ok(executables(&["--release", "--bin", name], features)?.pop().context("cargo built nothing")?.0)
}

/// Builds one of the library's examples in release mode.
pub fn example(name: &str) -> Result<PathBuf> {
    Ok(executables(&["--release", "--example", name], &[])?.pop().context("cargo built nothing")?.0)
}

pub fn read_json(file: &Path) -> Result<Value> {
    let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(file)?)?);
    read().with_context(|| format!("could not read {}", file.display()))
}
