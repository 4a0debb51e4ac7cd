//! Keeps compiled kernels and autotune results on disk, so that a second run starts in seconds.
//!
//! The store is CubeCL's database. Processes that open one together can make each other panic, so each process
//! locks a numbered database for itself.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use burn_ddp_launch::internal::say;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

use super::{Gpus, Model};

/// Returns the folder of the databases.
///
/// CubeCL takes its settings once, so a program that has already used a GPU keeps those it had.
pub(super) fn set(enabled: bool, gpus: Gpus, model: &Model) -> PathBuf {
    static CLAIM: OnceLock<io::Result<(usize, File)>> = OnceLock::new();
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    let folder = config.environment.path.root();
    let (number, enabled) = match CLAIM.get_or_init(|| claim(&folder)) {
        Ok((number, _)) => (number.to_string(), enabled),
        Err(error) => {
            if enabled {
                say::warn_for_job(format!("compiled kernels are not kept in {}: {error}", folder.display()));
            }
            (format!("process-{}", std::process::id()), false)
        }
    };
    config.compilation.cache = enabled;
    config.autotune.disable_cache |= !enabled;
    // A tuning's key names neither the GPU nor the compiler, and CubeCL panics on a winner that does not run.
    let compiler = match gpus {
        #[cfg(feature = "cuda")]
        Gpus::Cuda(_) => format!("{:?}", cubecl::cuda::compiler::CudaBackend::default()).to_lowercase(),
        #[cfg(feature = "wgpu")]
        Gpus::Wgpu => String::from("wgpu"),
    };
    config.environment.name =
        format!("{}-{}-{}-{compiler}-{number}", config.environment.name, model.name, model.driver);
    CubeClRuntimeConfig::try_set(config);
    folder
}

/// Locks the lowest-numbered cache that no other process holds, and returns its number and its lock.
fn claim(folder: &Path) -> io::Result<(usize, File)> {
    std::fs::create_dir_all(folder)?;
    let mut number = 0;
    loop {
        let file = File::create(folder.join(format!("burn-ddp-{number}.lock")))?;
        match file.try_lock() {
            Ok(()) => return Ok((number, file)),
            Err(TryLockError::WouldBlock) => number += 1,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
