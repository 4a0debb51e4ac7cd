//! Makes files and folders durable, also on network file systems.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::io::Errno;

/// Returns once the file or folder at `path` is on the disk. Use it in place of `File::sync_all`.
pub fn sync(path: &Path) -> io::Result<()> {
    // SMB flushes only a file that is open for writing, which a folder cannot be.
    let file = File::options().write(true).open(path).or_else(|_| File::open(path))?;
    sync_with(&file, File::sync_all)
}

/// On macOS `sync_all` is `F_FULLFSYNC`, which SMB refuses. Plain `fsync` then has the server write the file.
fn sync_with(file: &File, sync_all: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let synced = match sync_all(file) {
        Err(error) if is_unsupported(&error) => rustix::fs::fsync(file).map_err(io::Error::from),
        synced => synced,
    };
    match synced {
        // Some file systems have no sync for folders.
        Err(error) if is_unsupported(&error) && file.metadata()?.is_dir() => Ok(()),
        synced => synced,
    }
}

fn is_unsupported(error: &io::Error) -> bool {
    let refusals = [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOTTY, Errno::INVAL];
    Errno::from_io_error(error).is_some_and(|errno| refusals.contains(&errno))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_full_sync_falls_back_to_fsync_and_a_failed_one_is_an_error() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
        for path in [folder, &folder.join("Cargo.toml")] {
            let file = File::open(path).unwrap();
            sync_with(&file, |_| Err(Errno::NOTSUP.into())).unwrap();
            let error = sync_with(&file, |_| Err(Errno::NOSPC.into())).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        }
    }

    /// `/proc` refuses every sync.
    #[test]
    #[cfg(target_os = "linux")]
    fn only_a_folder_may_go_without_a_sync() {
        sync(Path::new("/proc/self")).unwrap();
        assert_eq!(sync(Path::new("/proc/self/status")).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    }
}
