//! Runs our ranks on the recorder, which stands in for NVIDIA's libraries, and reads what it has written.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

/// The kernels that move values and do nothing else have one of these in their names.
const COPIES: [&str; 4] = ["copy", "slice", "move_heads", "cast"];

/// A folder with the recorder under the libraries' names, which also takes its recording.
pub struct Recorder {
    folder: TempDir,
    /// 80 for an A100, and 90 for an H100.
    arch: u32,
    /// Those that make a program use it.
    pub variables: [(&'static str, OsString); 4],
}

/// Calls, or their mean over some steps.
#[derive(Debug, Default, serde::Serialize)]
pub struct Calls {
    /// Of each kernel's module, of each library function, and of collectives.
    pub launches: BTreeMap<String, f64>,
    /// Between the host and the device.
    pub bytes_copied: f64,
    pub allocations: f64,
    /// For the device.
    pub waits: f64,
}

impl Recorder {
    pub fn new(arch: u32) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        Ok(Self { variables: burn_ddp_testkit::record_in(folder.path(), arch)?, folder, arch })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Rank 0's calls since this was last asked.
    pub fn take(&self) -> Result<Calls> {
        let file = self.folder().join("rank-0.log");
        let log = std::fs::read_to_string(&file)?;
        let mut calls = Calls::default();
        std::fs::write(&file, "")?;
        for line in log.lines() {
            match line.split_once(' ').unwrap_or((line, line)) {
                ("launch" | "library" | "collective", name) => {
                    *calls.launches.entry(name.into()).or_default() += 1.0
                }
                ("copy", bytes) => calls.bytes_copied += bytes.parse::<f64>()?,
                ("allocate", _) => calls.allocations += 1.0,
                ("wait", _) => calls.waits += 1.0,
                _ => anyhow::bail!("the recorder wrote {line:?}"),
            }
        }
        Ok(calls)
    }

    /// Assembles every module so far for sm_80 if it was compiled for that, and for sm_90. It gives the bytes that
    /// each spills. `known` has those of modules that were assembled before, and is added to.
    pub fn assemble(&self, known: &mut BTreeMap<String, u64>) -> Result<()> {
        let ptxas = ptxas()?;
        let output = self.folder().join("module.cubin");
        for entry in self.folder().read_dir()? {
            let file = entry?.path();
            let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            if file.extension().is_none_or(|extension| extension != "ptx") || known.contains_key(&name) {
                continue;
            }
            let mut spilled = 0;
            for target in if self.arch == 80 { &["sm_80", "sm_90"][..] } else { &["sm_90a"] } {
                let run = Command::new(&ptxas)
                    .args(["-v", "-arch", target, "-o"])
                    .args([&output, &file])
                    .output()?;
                let report = String::from_utf8_lossy(&run.stderr);
                ensure!(run.status.success(), "{name} does not assemble for {target}: {report}");
                let counts =
                    report.split(',').filter_map(|part| part.trim().strip_suffix(" bytes spill stores"));
                spilled = spilled.max(counts.map(str::parse::<u64>).sum::<Result<_, _>>()?);
            }
            known.insert(name, spilled);
        }
        Ok(())
    }
}

pub fn ptxas() -> Result<PathBuf> {
    let file =
        std::env::var_os("CUDA_PATH").map_or("/usr/local/cuda".into(), PathBuf::from).join("bin/ptxas");
    ensure!(
        file.exists(),
        "{} is missing: `pip install nvidia-cuda-nvcc==13.0.88`, and set CUDA_PATH to its folder nvidia/cu13",
        file.display()
    );
    Ok(file)
}

impl Calls {
    /// What each of `steps` adds to `fewer`. Allocations are all those of `self`, as a request makes none of its own.
    pub fn each_beyond(mut self, fewer: Self, steps: f64) -> Self {
        for (name, count) in fewer.launches {
            *self.launches.entry(name).or_default() -= count;
        }
        self.launches.retain(|_, count| *count != 0.0);
        self.launches.values_mut().for_each(|count| *count /= steps);
        Self {
            launches: self.launches,
            bytes_copied: (self.bytes_copied - fewer.bytes_copied) / steps,
            allocations: self.allocations,
            waits: (self.waits - fewer.waits) / steps,
        }
    }

    /// The launches whose names `counts`.
    pub fn count(&self, counts: impl Fn(&str) -> bool) -> f64 {
        self.launches.iter().filter(|(name, _)| counts(name)).fold(0.0, |sum, (_, count)| sum + count)
    }

    /// The pack kernel scales and measures what it gives to a collective. Its other launches only copy.
    pub fn copies(&self) -> f64 {
        let packs =
            self.count(|name| name.starts_with("pack_pieces")) - self.count(|name| name == "collective");
        self.count(|name| COPIES.iter().any(|word| name.contains(word))) + packs.max(0.0)
    }
}
