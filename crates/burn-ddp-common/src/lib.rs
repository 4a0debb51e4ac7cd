//! Config loading and operating-system calls that several of burn-ddp's crates need. It knows nothing of Burn.
//!
//! Depend on `burn-ddp` instead: everything here may change in any release.
#![doc(hidden)]

mod config;
pub mod disk;
pub mod proc;
pub mod process;
pub mod python;
pub mod text;

use std::sync::LazyLock;

pub use config::{parse, require, require_not_negative, require_positive};

/// Whether to use what only Linux has.
///
/// With `BURN_DDP_TEST_PORTABLE` set, Linux uses the macOS code paths, so that tests can run them.
pub fn is_linux() -> bool {
    static IS_LINUX: LazyLock<bool> =
        LazyLock::new(|| cfg!(target_os = "linux") && std::env::var_os("BURN_DDP_TEST_PORTABLE").is_none());
    *IS_LINUX
}
