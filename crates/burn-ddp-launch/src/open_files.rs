//! The limit on open files, which rank 0 and a launcher need more of with each rank.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::LaunchError;

/// For the ranks' short visits to the store, and for the program's own files.
const SPARE: u64 = 1024;

/// Raises the soft limit well past `needed`, as far as the hard limit allows.
pub fn allow(needed: usize, ranks: usize) -> Result<(), LaunchError> {
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return Ok(()) };
    let wanted = ((needed + ranks) as u64 + SPARE).min(maximum.unwrap_or(u64::MAX));
    let is_raised =
        soft < wanted && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok();
    let limit = if is_raised { wanted } else { soft };
    if limit >= needed as u64 {
        return Ok(());
    }
    let reason = format!("that takes at least {needed} open files in one process, and {}", advice(limit));
    Err(LaunchError::system(format!("run {ranks} ranks"), reason))
}

/// The error, with the limit if that is its cause.
pub(crate) fn explain(error: &io::Error) -> String {
    match getrlimit(Resource::Nofile).current {
        Some(limit) if error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) => {
            format!("too many files are open, and {}", advice(limit))
        }
        _ => error.to_string(),
    }
}

fn advice(limit: u64) -> String {
    format!("the limit is {limit}: raise it with `ulimit -n`")
}
