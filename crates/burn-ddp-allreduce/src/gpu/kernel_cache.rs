//! Keeps compiled kernels and autotune results on disk, so that a second run starts in seconds.
//!
//! The store is CubeCL's database. Processes that open one together can make each other panic, so each process
//! locks a numbered database for itself.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use burn_ddp_launch::internal::say;
use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

use super::Model;

/// Linux's magic numbers of NFS, CIFS, SMB 2, Lustre, GPFS, BeeGFS, Ceph, WEKA, 9P and FUSE.
const NETWORK_FILE_SYSTEMS: [u32; 10] = [
    0x6969, 0xff534d42, 0xfe534d42, 0x0bd00bd0, 0x47504653, 0x19830326, 0x00c36400, 0x18031977, 0x01021997,
    0x65735546,
];

/// Returns CubeCL's folder, which also has the databases unless it is on a network.
///
/// CubeCL takes its settings once, so a program that has already used a GPU keeps those it had.
pub(crate) fn set(enabled: bool, model: &Model, compiler: &str) -> PathBuf {
    static CLAIM: OnceLock<io::Result<(usize, File)>> = OnceLock::new();
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    let folder = config.environment.path.root();
    let databases = if is_on_a_network(&folder) { local_folder() } else { Ok(folder.clone()) };
    if let Ok(local) = &databases
        && *local != folder
    {
        config.environment.path = CacheConfig::Directory(local.clone());
        if enabled {
            let [local, folder] = [local, &folder].map(|folder| folder.display());
            say::warn_for_job(format!(
                "compiled kernels are kept in {local}, since {folder} is on a network"
            ));
        }
    }
    let (number, enabled) = match CLAIM.get_or_init(|| claim(&databases?)) {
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
    config.environment.name =
        format!("{}-{}-{}-{compiler}-{number}", config.environment.name, model.name, model.driver);
    CubeClRuntimeConfig::try_set(config);
    folder
}

/// The database maps a file that other machines would change unseen, and its locks are not reliable there.
fn is_on_a_network(folder: &Path) -> bool {
    let Some(found) = folder.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok()) else {
        return false;
    };
    #[allow(clippy::unnecessary_cast, reason = "the field's type differs by system")]
    NETWORK_FILE_SYSTEMS.contains(&(found.f_type as u32))
}

/// A folder on this machine that only this user can write, since its kernels get run.
fn local_folder() -> io::Result<PathBuf> {
    let user = rustix::process::getuid().as_raw();
    let folder = std::env::temp_dir().join(format!("burn-ddp-kernels-{user}"));
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let found = folder.symlink_metadata()?;
    if found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0 {
        return Ok(folder);
    }
    Err(io::Error::other(format!("it is on a network, and another user can write {}", folder.display())))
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
