//! Keeps MPI from taking over the process's signals.
//!
//! MPICH catches SIGUSR1, and UCX catches SIGHUP and the signals of a crash. The first two stop a job of ours.

use std::ffi::c_int;
use std::mem::MaybeUninit;

/// What the process does on `signal`.
pub(super) fn action(signal: c_int) -> libc::sigaction {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: it only writes `action`, for which zeros are valid too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    }
}

/// Runs `work`, and then gives every standard signal the handler that it had before.
pub(super) fn kept_around<T>(work: impl FnOnce() -> T) -> T {
    let before: Vec<_> = (1..32).map(|signal| (signal, action(signal))).collect();
    let result = work();
    for (signal, before) in before {
        if action(signal).sa_sigaction != before.sa_sigaction {
            // SAFETY: this handler was installed a moment ago.
            unsafe { libc::sigaction(signal, &before, std::ptr::null_mut()) };
        }
    }
    result
}
