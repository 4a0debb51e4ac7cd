//! Keeps a second job out of a folder of checkpoints.
//!
//! The lock is the kernel's, so it ends with its process however that ends.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use burn_ddp_launch::internal::{lock, say};

/// The lock is tried repeatedly, because a killed job's ranks take a moment to release it.
const TRIES: usize = 30;
const PAUSE: Duration = Duration::from_millis(100);

/// A process may open a folder again while it holds it.
static HELD: Mutex<BTreeMap<PathBuf, Weak<Hold>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
struct Hold {
    _locked: File,
    claims: AtomicUsize,
    newest_saver: AtomicUsize,
}

#[derive(Debug)]
pub(crate) struct Claim {
    hold: Arc<Hold>,
    number: usize,
}

impl Claim {
    /// Makes the folder if it is missing.
    pub(crate) fn take(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let folder = folder.join(".").canonicalize()?;
        let mut held = lock(&HELD);
        let hold = match held.get(&folder).and_then(Weak::upgrade) {
            Some(hold) => hold,
            None => {
                Arc::new(Hold { _locked: lock_folder(&folder)?, claims: 0.into(), newest_saver: 0.into() })
            }
        };
        held.insert(folder, Arc::downgrade(&hold));
        Ok(Self { number: hold.claims.fetch_add(1, Relaxed), hold })
    }

    /// Refuses a save if another checkpointer has since saved here. Two that took turns would delete each other's
    /// checkpoints.
    pub(crate) fn note_save(&self) -> Result<(), String> {
        if self.hold.newest_saver.fetch_max(self.number, Relaxed) > self.number {
            return Err(
                "another `Checkpointer` of this program saves here too: give each its own folder".into()
            );
        }
        Ok(())
    }
}

fn lock_folder(folder: &Path) -> io::Result<File> {
    // NFS shows other machines only the locks on files.
    let file = if is_nfs(&rustix::fs::statfs(folder)?) {
        File::options().create(true).append(true).open(folder.join(".lock"))?
    } else {
        File::open(folder)?
    };
    for _ in 0..TRIES {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
            Err(TryLockError::Error(error)) => {
                let folder = folder.display();
                say::warn(format!("{folder} cannot be locked ({error}), so give it to no other job"));
                return Ok(file);
            }
        }
    }
    Err(io::Error::other("another job is using it: wait until that has ended, or choose another folder"))
}

#[cfg(target_os = "linux")]
fn is_nfs(system: &rustix::fs::StatFs) -> bool {
    system.f_type == rustix::fs::NFS_SUPER_MAGIC
}

#[cfg(not(target_os = "linux"))]
fn is_nfs(system: &rustix::fs::StatFs) -> bool {
    system.f_fstypename.map(|letter| letter as u8).starts_with(b"nfs\0")
}
