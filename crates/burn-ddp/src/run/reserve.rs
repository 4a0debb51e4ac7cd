//! Holds disk space from the start of a run, so that a full disk cannot cost it its result.

use std::fs::File;
use std::io;
use std::path::Path;

use burn_ddp_allreduce::Group;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::Run;
use crate::DdpError;
use crate::error::Result;
use crate::job::agree;

/// Room for the headers, and for the small files that go with a model.
const SPARE_BYTES: u64 = 64 << 10;

/// Disk space that is held until this is dropped, or the process ends.
#[derive(Debug)]
#[must_use]
pub struct Reserve {
    _file: Option<File>,
}

impl Reserve {
    /// Rank 0 holds it. Collective.
    pub(super) fn take(group: &Group, folder: &Path, bytes: u64) -> Result<Self> {
        let file = (group.rank() == 0).then(|| allocate(folder, bytes + SPARE_BYTES)).transpose();
        let file =
            file.map_err(|error| format!("it has no room for the {bytes} bytes of the model: {error}"));
        let fail = |reason| DdpError::checkpoint(folder, reason);
        Ok(Self { _file: agree::on_success(group, "disk space", file, fail)? })
    }
}

impl Run<'_> {
    /// Holds so many bytes on the disk of the run's folder, for a model that the program writes at the end. Drop the
    /// result just before that. The run holds the space for `model.bpk` by itself. Collective.
    pub fn reserve(&self, bytes: u64) -> Result<Reserve> {
        self.has_own_model.set(true);
        let folder = self.config.folder.as_deref();
        folder.map_or(Ok(Reserve { _file: None }), |folder| Reserve::take(&self.group, folder, bytes))
    }
}

fn allocate(folder: &Path, bytes: u64) -> io::Result<File> {
    let file = tempfile::tempfile_in(folder)?;
    match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
        // Some file systems cannot hold space, and can only say how much there is now.
        Err(error) if [Errno::OPNOTSUPP, Errno::NOTSUP].contains(&error) => {
            let disk = rustix::fs::statvfs(folder)?;
            if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < bytes {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        allocated => allocated?,
    }
    Ok(file)
}
