//! Keeps an error that MPI deems fatal from ending the process, which must still report the fault and save.
//!
//! To MPICH a connection that breaks under a transfer is fatal, whatever the error handler. It then tells its peers to
//! exit, and exits itself. Under [`VARIABLE`] it calls `abort` before either, as UCX does anyway. The handler of that
//! signal never returns to a thread that is inside MPI, so the thread is left behind like any that is stuck there.

use std::cell::Cell;
use std::ffi::c_int;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use burn_ddp_launch::internal::spawn;

use super::signals;
use crate::context::Context;

/// It must be 1 while MPICH starts.
pub(super) const VARIABLE: &str = "MPIR_CVAR_COREDUMP_ON_ABORT";

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// The pipe on which the handler reports, and the action that it has replaced.
static HANDLER: OnceLock<(OwnedFd, libc::sigaction)> = OnceLock::new();

/// From now on, an `abort` within [`contain`] fails the job and not the process. A process calls this once.
pub(super) fn catch(context: &Arc<Context>) -> io::Result<()> {
    let (mut reports, report) = io::pipe()?;
    let (_, previous) = HANDLER.get_or_init(|| (report.into(), signals::action(libc::SIGABRT)));
    let mut action = *previous;
    action.sa_sigaction = on_abort as extern "C" fn(c_int) as usize;
    action.sa_flags = 0;
    // SAFETY: the handler makes only calls that are allowed in one.
    unsafe { libc::sigaction(libc::SIGABRT, &action, std::ptr::null_mut()) };

    let context = Arc::downgrade(context);
    spawn(move || {
        if let (Ok(()), Some(context)) = (reports.read_exact(&mut [0]), context.upgrade()) {
            let session = context.transport_session();
            super::fail(session, || session.check(), "MPI gave up, and has printed why".into());
        }
    });
    Ok(())
}

/// Makes `calls` into MPI, on a thread that can be left behind. It keeps its turn then, so MPI gets no further call.
pub(super) fn contain<T>(calls: impl FnOnce() -> T) -> T {
    IS_INSIDE.set(true);
    let result = calls();
    IS_INSIDE.set(false);
    result
}

extern "C" fn on_abort(signal: c_int) {
    let Some((report, previous)) = HANDLER.get() else { return };
    // SAFETY: these calls are allowed in a handler, the pipe stays open, and `previous` was this signal's action.
    unsafe {
        if IS_INSIDE.get() {
            libc::write(report.as_raw_fd(), [0u8].as_ptr().cast(), 1);
            loop {
                libc::pause();
            }
        }
        libc::sigaction(signal, previous, std::ptr::null_mut());
        libc::raise(signal);
    }
}
