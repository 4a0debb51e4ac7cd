//! Replaces a file so that a reader, a kill or a power cut finds the old one or the new one, and never a part.

use std::fs;
use std::io;
use std::path::Path;

/// Replaces `file` with `contents`.
pub(crate) fn write(file: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    write_with(file, |draft| fs::write(draft, contents))
}

/// Replaces `file` with what `write` puts at the path that it is given.
pub(crate) fn write_with<T>(file: &Path, write: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    write_through(&file.with_added_extension("draft"), file, write)
}

/// The same with a `draft` of the caller's choice, for a file that several processes may write at once.
pub(crate) fn write_through<T>(
    draft: &Path,
    file: &Path,
    write: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let placed = write(draft).and_then(|result| {
        burn_ddp_common::disk::sync(draft)?;
        fs::rename(draft, file)?;
        Ok(result)
    });
    if placed.is_err() {
        let _ = fs::remove_file(draft);
    }
    placed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_leaves_the_old_file_and_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        write(&file, "old").unwrap();
        let half_written = |draft: &Path| fs::write(draft, "ne").and(Err::<(), _>(io::Error::other("full")));
        assert!(write_with(&file, half_written).is_err());
        assert_eq!(fs::read_to_string(&file).unwrap(), "old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
