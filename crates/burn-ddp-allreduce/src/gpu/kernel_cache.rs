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

use super::{Gpus, Model};

/// Returns CubeCL's folder, which also has the databases unless it is on a network.
///
/// CubeCL takes its settings once, so a program that has already used a GPU keeps those it had.
pub(super) fn set(enabled: bool, gpus: Gpus, model: &Model) -> PathBuf {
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

/// The database maps a file that other machines would change unseen, and its locks are not reliable there.
fn is_on_a_network(folder: &Path) -> bool {
    /// As `/proc/mounts` names them.
    const SHARED: [&str; 10] =
        ["nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "9p"];
    let Some(folder) = folder.ancestors().find_map(|folder| folder.canonicalize().ok()) else { return false };
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap_or_default();
    file_system(&mounts, &folder).is_some_and(|kind| SHARED.contains(&kind) || kind.starts_with("fuse."))
}

/// The type of the innermost mount that has `folder`.
fn file_system<'a>(mounts: &'a str, folder: &Path) -> Option<&'a str> {
    let mount = |line: &'a str| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?.replace("\\040", " "), fields.next()?))
    };
    let around = mounts.lines().filter_map(mount).filter(|(point, _)| folder.starts_with(point));
    around.max_by_key(|(point, _)| point.len()).map(|(_, kind)| kind)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_has_the_file_system_of_its_innermost_mount() {
        let mounts =
            "/dev/sda / ext4 rw 0 0\nfiler:/h /home nfs4 rw 0 0\n/dev/sdb /home/a\\040b/fast xfs rw 0 0\n";
        let kinds = ["/home/a b/.cache", "/home/a b/fast/x", "/homework"]
            .map(|folder| file_system(mounts, Path::new(folder)));
        assert_eq!(kinds, [Some("nfs4"), Some("xfs"), Some("ext4")]);
    }
}
