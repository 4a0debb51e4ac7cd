//! What a new user would meet, checked from outside the checkout. It sees committed work only.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, cargo};

const LIBRARIES: [&str; 9] = [
    "burn-ddp-common",
    "burn-ddp-launch",
    "burn-ddp-kernels",
    "burn-ddp-layers",
    "burn-ddp-optim",
    "burn-ddp-allreduce",
    "burn-ddp",
    "burn-ddp-llm",
    "burn-ddp-doctor",
];

pub fn run() -> Result<()> {
    cargo::run(lean().arg("package").args(LIBRARIES.iter().flat_map(|name| ["--package", name])))?;
    cargo::run(cargo().args(["test", "--workspace", "--doc"]))?;

    let readme = std::fs::read_to_string(cargo::root().join("README.md"))?;
    let block = |language: &str| {
        let (_, rest) = readme.split_once(&format!("```{language}\n"))?;
        Some(rest.split_once("```")?.0)
    };
    let (dependencies, program) =
        block("toml").zip(block("rust")).context("the README needs a toml block and a rust block")?;
    let url = serde_json::to_string(&format!("file://{}", cargo::root().display()))?;
    let point_here = |line: &str| {
        if line.starts_with("burn-ddp ") {
            format!("burn-ddp = {{ git = {url} }}\n")
        } else {
            format!("{line}\n")
        }
    };
    let manifest = format!(
        "[package]\nname = \"newcomer\"\nedition = \"2024\"\n\n{}",
        dependencies.lines().map(point_here).collect::<String>()
    );

    let folder = tempfile::tempdir()?;
    std::fs::create_dir(folder.path().join("src"))?;
    std::fs::write(folder.path().join("Cargo.toml"), manifest)?;
    std::fs::write(folder.path().join("src/main.rs"), program)?;
    let mut newcomer = lean();
    newcomer.current_dir(folder.path()).arg("run");
    let output = newcomer.stderr(std::process::Stdio::inherit()).output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    print!("{printed}");
    ensure!(output.status.success(), "the README's program failed");
    ensure!(
        printed.contains("[rank 0]") && printed.contains("[rank 1]"),
        "the README's program did not run on two ranks"
    );
    println!("the release check passed");
    Ok(())
}

/// Builds outside the workspace do not get its profile, and debug information doubles their time.
fn lean() -> Command {
    let mut command = cargo();
    command.env("CARGO_PROFILE_DEV_DEBUG", "false");
    command
}
