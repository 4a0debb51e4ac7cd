//! Keeps compiled kernels and autotune results on disk, so that a second run starts in seconds.
//!
//! The store is CubeCL's: one database that the ranks of a machine share under its locks.

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

/// CubeCL takes its settings once, so a program that has already used a GPU keeps those it had.
pub(crate) fn set(enabled: bool) {
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.compilation.cache = enabled;
    config.autotune.disable_cache |= !enabled;
    CubeClRuntimeConfig::try_set(config);
}
