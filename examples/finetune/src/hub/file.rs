//! Fetches one file, and tries again until the cache has the right bytes.
//!
//! The client keeps whatever a server sends, an error page included, and gives up on a connection that is cut.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use hf_hub::HFError;
use hf_hub::repository::FileMetadataInfo;
use sha2::{Digest, Sha256};

use super::progress::Bar;
use super::{LISTING, Remote, explain, within};

const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);

impl Remote {
    /// Gives the file's path in the cache. If the cache `is_complete`, the timeout is shorter for a Hub that does not
    /// answer.
    pub(super) fn fetch(&self, name: &str, is_complete: bool) -> Result<PathBuf> {
        let repository = self.repository.clone();
        let revision = self.revision.clone();
        let file = name.to_owned();
        let ask =
            move || repository.get_file_metadata().filepath(file).maybe_revision(revision.as_deref()).send();
        let expected = within(LISTING[usize::from(!is_complete)], ask)?;
        let mut failures = 0;
        loop {
            let error = match self.try_once(name, &expected) {
                Ok(file) => return Ok(file),
                Err(error) => error,
            };
            match error.downcast_ref() {
                // Another program is downloading it.
                Some(HFError::CacheLockTimeout { .. }) => continue,
                _ if failures + 1 == TRIES => return Err(error),
                _ => eprintln!("fetching {name} again: {error:#}"),
            }
            std::thread::sleep(FIRST_PAUSE * 2u32.pow(failures));
            failures += 1;
        }
    }

    fn try_once(&self, name: &str, expected: &FileMetadataInfo) -> Result<PathBuf> {
        let known = self.cache.join("snapshots").join(&expected.commit_hash).join(name);
        let is_new = !known.exists();
        // The client would remove the file's link and empty `refs/main` for a moment, while another job may read them.
        if self.commit().as_ref() == Some(&expected.commit_hash) && check(&known, expected, false).is_ok() {
            return Ok(known);
        }
        let request = self.repository.download_file().filename(name).maybe_revision(self.revision.clone());
        let file = request.progress(Bar::new(name)?).send().map_err(explain)?;
        let checked = check(&file, expected, is_new);
        if checked.is_err() {
            // The snapshot has a link to the bytes.
            fs::remove_file(file.canonicalize()?)?;
            let _ = fs::remove_file(&file);
        }
        checked.map(|()| file)
    }
}

/// Only large files have their SHA-256 for a tag, and only those just downloaded are worth hashing.
fn check(file: &Path, expected: &FileMetadataInfo, is_new: bool) -> Result<()> {
    let size = file.metadata()?.len();
    let right = expected.file_size;
    ensure!(right == 0 || size == right, "{size} bytes came, where the file has {right}");
    // The metadata has the ETag of the server that the request was redirected to. The cache's file is named after the
    // Hub's own.
    let blob = file.canonicalize()?;
    let tag = blob.file_name().unwrap_or_default().to_string_lossy();
    let is_sha256 = tag.len() == 64 && tag.chars().all(|sign| sign.is_ascii_hexdigit());
    if is_new && is_sha256 {
        let mut digest = Sha256::new();
        std::io::copy(&mut File::open(file)?, &mut digest)?;
        ensure!(format!("{:x}", digest.finalize()) == tag, "what came does not have the file's SHA-256");
    }
    Ok(())
}
