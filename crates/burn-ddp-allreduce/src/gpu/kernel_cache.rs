//! Keeps compiled kernels and autotune results on disk, so that a second run starts in seconds.
//!
//! The store is CubeCL's: a database that the ranks of a machine share under its locks.

use std::path::PathBuf;

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

use crate::transport::nccl::platform::Model;

/// Returns the folder of the databases.
///
/// CubeCL takes its settings once, so a program that has already used a GPU keeps those it had.
pub(super) fn set(enabled: bool, model: &Model) -> PathBuf {
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.compilation.cache = enabled;
    config.autotune.disable_cache |= !enabled;
    // A tuning's key names neither the GPU nor the compiler, and CubeCL panics on a winner that does not run.
    let compiler = format!("{:?}", cubecl::cuda::compiler::CudaBackend::default()).to_lowercase();
    config.environment.name =
        format!("{}-{}-{}-{compiler}", config.environment.name, model.name, model.driver);
    let folder = config.environment.path.root();
    CubeClRuntimeConfig::try_set(config);
    folder
}
