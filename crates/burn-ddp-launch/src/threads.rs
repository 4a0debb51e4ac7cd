//! The threads that a job cannot do without.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::JoinHandle;

use crate::say;
use crate::signals::exit_at_once;

/// Like `std::thread::spawn`, but a panic ends the process. Otherwise whatever waits for this thread would wait for
/// good. The other ranks then name this one.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    std::thread::spawn(|| or_exit(work))
}

pub(crate) fn or_exit<T>(work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        say::error("one of burn-ddp's threads has panicked, so this process exits");
        exit_at_once(1)
    })
}
