//! Starts and watches the ranks of a burn-ddp job. It knows nothing of Burn or of tensors.
//!
//! Users meet this crate as the `burn-ddp-run` program, and through its two error types.

mod control;
mod error;
mod gate;
mod hostlist;
mod job;
mod orphan;
mod placement;
mod signals;
mod store;
mod supervisor;

pub use error::{Fault, LaunchError};

/// What the other burn-ddp crates build on. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::control::session::{Call, Session, Timeouts};
    pub use crate::job::{Job, Meeting};
    pub use crate::orphan::die_with_parent;
    pub use crate::placement::{Seat, check_gpu_count};
    pub use crate::signals::StopSignal;
    pub use crate::store::server::StoreServer;
    pub use crate::supervisor::{Launch, rank_environment};
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poison| poison.into_inner())
}
