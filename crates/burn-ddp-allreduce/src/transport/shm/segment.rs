//! The mapping that the ranks share: one line of flags and two slots for each.
//!
//! On Linux the file never has a name, so nothing is left behind however the job ends. Peers open
//! it through the first rank's descriptor, which only the same user can do.
//! Elsewhere it has a name until every rank has opened it.

use std::any::Any;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use memmap2::MmapRaw;

use crate::GroupError;
use crate::context::Setup;

/// A slot, and the piece of the buffer that goes with it, fit in a core's second-level cache.
const SLOT_BYTES: usize = 128 << 10;

/// How long a rank sleeps at a time, on a system where it cannot be woken.
const POLL: Duration = Duration::from_micros(50);

#[repr(C, align(128))]
pub(super) struct Flags {
    pub(super) meetings: AtomicU32,
    pub(super) sleepers: AtomicU32,
    pub(super) signatures: [AtomicU64; 2],
}

impl Flags {
    /// Sleeps until `meetings` is no longer `seen`, for at most `limit`.
    pub(super) fn sleep_while(&self, seen: u32, limit: Duration) {
        #[cfg(target_os = "linux")]
        if burn_ddp_common::is_linux() {
            use rustix::thread::futex;
            self.sleepers.fetch_add(1, SeqCst);
            let _ = futex::wait(&self.meetings, futex::Flags::empty(), seen, limit.try_into().ok().as_ref());
            self.sleepers.fetch_sub(1, SeqCst);
            return;
        }
        if self.meetings.load(SeqCst) == seen {
            std::thread::sleep(limit.min(POLL));
        }
    }

    pub(super) fn wake(&self) {
        #[cfg(target_os = "linux")]
        {
            use rustix::thread::futex;
            let _ = futex::wake(&self.meetings, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

pub(super) struct Segment {
    map: MmapRaw,
    world_size: usize,
}

fn chunk_bytes(world_size: usize) -> usize {
    SLOT_BYTES.div_ceil(world_size).next_multiple_of(align_of::<Flags>())
}

impl Segment {
    /// See [`Shm::connect`](super::Shm::connect).
    pub(super) fn share(setup: &Setup, members: &[usize]) -> Result<Option<Self>, GroupError> {
        let world_size = members.len();
        let first = members[0];
        let bytes = world_size * (size_of::<Flags>() + 2 * world_size * chunk_bytes(world_size));
        let creates = setup.context.rank == first && world_size > 1;
        let created = creates.then(|| create(bytes)).transpose().map_err(|error| {
            format!(
                "could not reserve {} KiB of shared memory in /dev/shm: {error}. Free some, or give the container \
                 more (--shm-size)",
                bytes >> 10
            )
        });
        let created = setup.require("create shared memory", created)?;
        let own = created.as_ref().map(|(_, path)| path.clone());
        let mut paths = setup.exchange::<Option<PathBuf>>("find shared memory", &own, Duration::ZERO)?;
        let open = |path: PathBuf| {
            let map =
                File::options().read(true).write(true).open(&path).and_then(|file| MmapRaw::map_raw(&file));
            map.map_err(|error| {
                format!("could not open rank {first}'s shared memory at {}: {error}", path.display())
            })
        };
        let map = setup.require("open shared memory", paths.swap_remove(first).map(open).transpose())?;
        assert!(map.as_ref().is_none_or(|map| map.len() == bytes));
        Ok(map.map(|map| Self { map, world_size }))
    }

    /// A slot holds one chunk of this size for each rank.
    pub(super) fn chunk_bytes(&self) -> usize {
        chunk_bytes(self.world_size)
    }

    pub(super) fn flags(&self, rank: usize) -> &Flags {
        assert!(rank < self.world_size);
        // SAFETY: the page-aligned mapping starts with one `Flags` a rank. They are all atomics,
        // for which zeros are valid and which other processes may change.
        unsafe { &*self.map.as_ptr().cast::<Flags>().add(rank) }
    }

    /// # Safety
    /// No process may write these bytes while the slice lives.
    pub(super) unsafe fn read(&self, rank: usize, round: usize, offset: usize, len: usize) -> &[u8] {
        // SAFETY: `locate` checks the bounds, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.locate(rank, round, offset, len), len) }
    }

    /// # Safety
    /// No process may read or write these bytes meanwhile.
    pub(super) unsafe fn write(&self, rank: usize, round: usize, offset: usize, bytes: &[u8]) {
        // SAFETY: `locate` checks the bounds, and the caller has these bytes to itself.
        unsafe {
            self.locate(rank, round, offset, bytes.len())
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    fn locate(&self, rank: usize, round: usize, offset: usize, len: usize) -> *mut u8 {
        let slot = self.chunk_bytes() * self.world_size;
        assert!(rank < self.world_size && offset + len <= slot);
        let start = self.world_size * size_of::<Flags>() + (2 * rank + round % 2) * slot + offset;
        self.map.as_mut_ptr().wrapping_add(start)
    }
}

/// The file lasts as long as the first value. The second is the path that peers open.
///
/// Reserving the pages now turns a full `/dev/shm` into an error here, not a SIGBUS later.
fn create(bytes: usize) -> io::Result<(Box<dyn Any>, PathBuf)> {
    if !burn_ddp_common::is_linux() {
        let mut file = tempfile::NamedTempFile::with_prefix("burn-ddp-memory-")?;
        file.write_all(&vec![0; bytes])?;
        let path = file.path().to_owned();
        return Ok((Box::new(file), path));
    }
    let file = tempfile::tempfile_in("/dev/shm")?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes as u64)?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((Box::new(file), path.into()))
}
