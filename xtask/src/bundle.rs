//! Packs what checks a GPU box into archives that are small enough to upload.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Device};

/// Of each archive. A borrowed box takes uploads of 64 MiB, with the checkout.
const MOST_BYTES: u64 = 55 << 20;
const FOLDER: &str = "burn-ddp";
const BENCH: &str = "burn-ddp-bench";
/// Further names of the benchmark, which has these programs inside it.
const INSIDE: [&str; 4] = ["burn-ddp-doctor", "burn-ddp-parity", "resnet-cifar", "char-gpt"];
const LAUNCHER: &str = "burn-ddp-run";
const RECORDER: &str = "libburn_ddp_testkit.so";
/// These and the tests each fill an archive of their own.
const FINETUNE: &str = "finetune";
const TESTS: [&str; 4] = ["kernels", "layers", "group", "ranks"];

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "cuda")]
    device: Device,
    /// The archive that `check.sh --quick` needs. The others go beside it, with their program in their names.
    #[arg(long, default_value = "burn-ddp-bundle.tar.xz")]
    out: PathBuf,
    /// Builds and writes only that first archive.
    #[arg(long)]
    quick: bool,
}

pub fn run(Args { device, out, quick }: Args) -> Result<()> {
    ensure!(
        out.file_name().is_some() && !out.is_dir(),
        "--out must name a file, and {} is none",
        out.display()
    );
    cargo::run(Command::new("xz").arg("--version").stdout(std::process::Stdio::null()))
        .context("install xz")?;
    let out = std::path::absolute(out)?;
    let parent = out.parent().context("--out is in no folder")?;
    fs::create_dir_all(parent).with_context(|| format!("could not create {}", parent.display()))?;
    let features = [device.features(), vec!["burn-ddp-bench/bundle"]].concat();

    let staging = tempfile::tempdir()?;
    let folder = staging.path().join(FOLDER);
    fs::create_dir(&folder)?;
    // Tests turn on more of Burn's features. With a small one among these targets, the later build shares this Burn.
    let first = ["--release", "--bin", BENCH, "--bin", LAUNCHER, "--test", "real"];
    for (file, message) in cargo::executables(&first, &features)? {
        let name = message["target"]["name"].as_str().unwrap_or_default();
        if [BENCH, LAUNCHER].contains(&name) {
            strip(&file, &folder.join(name))?;
        }
        if name == BENCH && device == Device::Cuda {
            strip(&file.with_file_name("deps").join(RECORDER), &folder.join(RECORDER))?;
        }
    }
    INSIDE.iter().try_for_each(|name| fs::hard_link(folder.join(BENCH), folder.join(name)))?;
    let sources = ["crates/burn-ddp-checks/cases", "xtask/check.sh"].map(|path| cargo::root().join(path));
    cargo::run(Command::new("cp").arg("-R").args(sources).arg(&folder))?;
    pack(staging.path(), FOLDER, &out)?;
    println!("Unpack it, then run `{FOLDER}/check.sh {} --quick`.", device.name());
    if quick {
        return Ok(());
    }

    let mut targets = vec!["--release", "--bin", FINETUNE];
    targets.extend(TESTS.iter().flat_map(|name| ["--test", name]));
    for (file, message) in cargo::executables(&targets, &features)? {
        let name = match message["target"]["name"].as_str().unwrap_or_default() {
            FINETUNE => FINETUNE.into(),
            test if TESTS.contains(&test) => format!("test-{test}"),
            _ => continue,
        };
        strip(&file, &folder.join(&name))?;
        pack(staging.path(), &format!("{FOLDER}/{name}"), &beside(&out, &name))?;
    }
    println!("The whole check needs all of them, unpacked in one place.");
    Ok(())
}

fn strip(program: &Path, copy: &Path) -> Result<()> {
    cargo::run(Command::new("strip").arg(program).arg("-o").arg(copy))
}

/// `first`, with `name` before its extension.
fn beside(first: &Path, name: &str) -> PathBuf {
    let file = first.file_name().unwrap_or_default().to_string_lossy();
    first.with_file_name(format!("{}-{name}.tar.xz", file.trim_end_matches(".xz").trim_end_matches(".tar")))
}

/// An archive that is too large leaves no file.
fn pack(root: &Path, entry: &str, out: &Path) -> Result<()> {
    let draft = tempfile::NamedTempFile::new_in(out.parent().context("it is in a folder")?)?;
    let mut tar = Command::new("tar");
    // One thread, since each further one would start a dictionary of its own.
    tar.env("XZ_OPT", "--threads=1 --x86 --lzma2=preset=6,dict=256MiB");
    cargo::run(tar.arg("-cJf").arg("-").arg("-C").arg(root).arg(entry).stdout(draft.reopen()?))?;
    let bytes = draft.as_file().metadata()?.len();
    let size = format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    ensure!(
        bytes <= MOST_BYTES,
        "{} would have {size}, and the limit is {} MiB",
        out.display(),
        MOST_BYTES >> 20
    );
    fs::copy(draft.path(), out).with_context(|| format!("could not write {}", out.display()))?;
    fs::set_permissions(out, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    println!("wrote {}: {size}", out.display());
    Ok(())
}
