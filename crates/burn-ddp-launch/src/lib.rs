//! Starts and watches the ranks of a burn-ddp job. It knows nothing of Burn or of tensors.
//!
//! Users meet this crate as the `burn-ddp-run` program, and through its two error types.

mod control;
mod cores;
mod error;
mod gate;
mod hostlist;
mod job;
mod notices;
mod open_files;
mod orphan;
mod owner;
mod placement;
mod reminder;
mod resize;
mod say;
mod secret;
mod signals;
mod stopwatch;
mod store;
mod supervisor;
mod sync;
mod threads;

pub use error::{Fault, LaunchError};
use sync::lock;

/// What the other burn-ddp crates build on. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::control::join::Timeouts;
    pub use crate::control::session::{Call, Session};
    pub use crate::control::tree::Merger;
    pub use crate::cores::Cores;
    pub use crate::job::{Job, LaunchersMpi, Meeting};
    pub use crate::open_files::allow as allow_open_files;
    pub use crate::orphan::die_with_parent;
    pub use crate::placement::{GpuChoice, Placement, check_gpu_count};
    pub use crate::resize::is_resized_from;
    pub use crate::signals::{StopSignal, exit_at_once};
    pub use crate::store::server::StoreServer;
    pub use crate::supervisor::{Launch, rank_environment};
    pub use crate::sync::lock;
    pub use crate::threads::spawn;

    pub mod say {
        pub use crate::say::*;
    }
}
