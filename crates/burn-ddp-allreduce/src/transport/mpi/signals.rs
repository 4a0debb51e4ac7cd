//! Keeps MPI from taking over the process's signals.
//!
//! MPICH catches SIGUSR1, and UCX catches SIGHUP and the signals of a crash. The first two stop a job of ours.

use std::mem::MaybeUninit;

/// Runs `work`, and then gives every standard signal the handler that it had before.
pub(super) fn kept_around<T>(work: impl FnOnce() -> T) -> T {
    let read = |signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: it only writes `action`, for which zeros are valid too.
        unsafe {
            libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
            (signal, action.assume_init())
        }
    };
    let before: Vec<_> = (1..32).map(read).collect();
    let result = work();
    for (signal, action) in before {
        if read(signal).1.sa_sigaction != action.sa_sigaction {
            // SAFETY: this handler was installed a moment ago.
            unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
        }
    }
    result
}
