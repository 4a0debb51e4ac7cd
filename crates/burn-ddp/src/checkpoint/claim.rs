//! Keeps a second job out of a folder of checkpoints.
//!
//! The lock is the kernel's, so it ends with its process however that ends. The holder leaves its name in a file for
//! the second job's error. Where the file system has no locks, a heartbeat in that file takes their place.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use burn_ddp_launch::internal::{lock, spawn};

/// The lock is tried repeatedly, because a killed job's ranks take a moment to release it.
const TRIES: usize = 30;
const PAUSE: Duration = Duration::from_millis(100);
/// Its first line names the holder, and its second counts any heartbeats.
const HOLDER: &str = ".holder";
const BEAT: Duration = Duration::from_millis(500);

/// A process may open a folder again while it holds it.
static HELD: Mutex<BTreeMap<PathBuf, Weak<Hold>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
struct Hold {
    _lock: Lock,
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
            None => Arc::new(Hold {
                _lock: Lock::take(&folder, File::try_lock)?,
                claims: 0.into(),
                newest_saver: 0.into(),
            }),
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

#[derive(Debug)]
struct Lock {
    holder: PathBuf,
    _locked: File,
    /// Dropping it ends the heartbeat.
    _beating: Option<Sender<()>>,
}

impl Lock {
    fn take(folder: &Path, try_lock: impl Fn(&File) -> Result<(), TryLockError>) -> io::Result<Self> {
        // NFS shows other machines only the locks on files.
        let file = if is_nfs(&rustix::fs::statfs(folder)?) {
            File::options().create(true).append(true).open(folder.join(".lock"))?
        } else {
            File::open(folder)?
        };
        let holder = folder.join(HOLDER);
        for _ in 0..TRIES {
            let _beating = match try_lock(&file) {
                Ok(()) => {
                    // The lock holds without it, so a full disk is no error here.
                    let _ = fs::write(&holder, this_process());
                    None
                }
                Err(TryLockError::Error(_)) => Some(start_heartbeat(&holder)?),
                Err(TryLockError::WouldBlock) => {
                    std::thread::sleep(PAUSE);
                    continue;
                }
            };
            return Ok(Self { holder, _locked: file, _beating });
        }
        Err(in_use(&holder))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.holder);
    }
}

fn this_process() -> String {
    format!("process {} on {}\n", std::process::id(), rustix::system::uname().nodename().to_string_lossy())
}

fn in_use(holder: &Path) -> io::Error {
    let text = fs::read_to_string(holder).unwrap_or_default();
    let name = text.lines().next().map(|name| format!(" ({})", name.escape_debug())).unwrap_or_default();
    io::Error::other(format!(
        "another job is using it{name}: wait until that has ended, or choose another folder"
    ))
}

/// Takes the holder's file, unless another process's heartbeat goes on in it.
fn start_heartbeat(holder: &Path) -> io::Result<Sender<()>> {
    let changes = || {
        let before = fs::read(holder).ok();
        (0..TRIES).any(|_| {
            std::thread::sleep(PAUSE);
            fs::read(holder).ok() != before
        })
    };
    // A job that has just been killed may beat once more.
    if File::create_new(holder).is_err() && (0..3).all(|_| changes()) {
        return Err(in_use(holder));
    }
    fs::write(holder, this_process())?;
    let holder = holder.to_owned();
    let (beating, end) = channel();
    spawn(move || {
        for beat in (0u64..).take_while(|_| end.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout)) {
            // Other machines see a write once its file is closed. If this one fails, the next may get through.
            let file = File::options().write(true).open(&holder);
            let _ = file.and_then(|mut file| file.write_all(format!("{}{beat}", this_process()).as_bytes()));
        }
    });
    Ok(beating)
}

#[cfg(target_os = "linux")]
fn is_nfs(system: &rustix::fs::StatFs) -> bool {
    system.f_type == rustix::fs::NFS_SUPER_MAGIC
}

#[cfg(not(target_os = "linux"))]
fn is_nfs(system: &rustix::fs::StatFs) -> bool {
    system.f_fstypename.map(|letter| letter as u8).starts_with(b"nfs\0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_locks_a_living_holder_keeps_its_folder_and_a_killed_one_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let take =
            || Lock::take(folder.path(), |_| Err(TryLockError::Error(io::ErrorKind::Unsupported.into())));
        fs::write(folder.path().join(HOLDER), "process 1 on a machine that was lost\n7").unwrap();
        let first = take().unwrap();
        let refusal = take().unwrap_err().to_string();
        assert!(refusal.contains(&format!("another job is using it (process {} on", std::process::id())));
        drop(first);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
