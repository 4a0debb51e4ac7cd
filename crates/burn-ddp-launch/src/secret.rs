//! What every connection to a job must prove that it knows.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::LaunchError;

pub(crate) const VARIABLE: &str = "BURN_DDP_SECRET";
/// NFS can deny a file that another machine has just made.
const TRIES: usize = 50;
const PAUSE: Duration = Duration::from_millis(100);

/// The variable's value, unless it is blank.
pub(crate) fn given() -> Option<String> {
    std::env::var(VARIABLE).ok().filter(|secret| !secret.trim().is_empty())
}

/// The variable's value, or else the user's key, which is made at its first use.
pub(crate) fn shared() -> Result<String, LaunchError> {
    if let Some(secret) = given() {
        return Ok(secret);
    }
    let fail = |action: String, reason: String| {
        LaunchError::system(
            action,
            format!("{reason}; set {VARIABLE} to the same value on all machines instead"),
        )
    };
    let file =
        key_file().ok_or_else(|| fail("find the job's secret".into(), "there is no home folder".into()))?;
    read_or_make(&file)
        .map_err(|error| fail(format!("keep the job's secret in {}", file.display()), error.to_string()))
}

/// The ways to give two machines the same secret, for an error message.
pub(crate) fn cures() -> String {
    let file = key_file().map_or("the key file".into(), |file| file.display().to_string());
    format!("set {VARIABLE} to the same value on all machines, or copy {file} from one to the others")
}

fn key_file() -> Option<PathBuf> {
    Some(dirs::config_dir()?.join("burn-ddp/secret"))
}

fn read_or_make(file: &Path) -> io::Result<String> {
    if !file.try_exists()? {
        make(file)?;
    }
    for _ in 0..TRIES {
        match read(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
    read(file)
}

fn read(file: &Path) -> io::Result<String> {
    let text = burn_ddp_common::text::read(file)?;
    // Copying often loses the mode. A read-only mount keeps the one that its owner chose.
    if file.metadata()?.permissions().mode() & 0o077 != 0 {
        let _ = fs::set_permissions(file, Permissions::from_mode(0o600));
    }
    match text.trim() {
        "" => Err(io::Error::other("it is empty, and is made anew if you delete it")),
        key => Ok(key.into()),
    }
}

/// The file appears whole, by a link, which fails if another rank was first. That holds on NFS too.
fn make(file: &Path) -> io::Result<()> {
    let folder = file.parent().expect("it was joined to a folder");
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o600)).tempfile_in(folder)?;
    writeln!(draft, "{}", fresh().map_err(io::Error::other)?)?;
    burn_ddp_common::disk::sync(draft.path())?;
    match draft.persist_noclobber(file) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

/// 256 random bits as text.
pub(crate) fn fresh() -> Result<String, LaunchError> {
    let bytes = nonce().map_err(|error| LaunchError::system("draw a secret", error))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub(crate) fn nonce() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_start_at_once_get_one_private_key() {
        let home = tempfile::tempdir().unwrap();
        let file = home.path().join("config/burn-ddp/secret");
        let keys = std::thread::scope(|scope| {
            [(); 32].map(|()| scope.spawn(|| read_or_make(&file).unwrap())).map(|rank| rank.join().unwrap())
        });
        assert!(keys.iter().all(|key| *key == keys[0] && key.len() == 64));
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(file.parent().unwrap().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_key_that_was_copied_by_hand_is_the_same_key_and_private_again() {
        let home = tempfile::tempdir().unwrap();
        let file = home.path().join("secret");
        fs::write(&file, "\u{feff}key \r\n").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
        assert_eq!(read_or_make(&file).unwrap(), "key");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        fs::write(&file, "\n").unwrap();
        assert!(read_or_make(&file).unwrap_err().to_string().contains("empty"));
    }
}
