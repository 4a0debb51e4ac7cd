//! The errors of a group.

use burn_ddp_launch::{Fault, LaunchError};

/// Why a group could not start, or a collective could not finish.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum GroupError {
    /// A setting is impossible, or needs a feature that is off.
    #[error("{0}")]
    Config(String),
    /// The job could not be started or joined.
    #[error(transparent)]
    Launch(#[from] LaunchError),
    /// A call was refused before anything was sent. The group can still be used.
    #[error("{0}")]
    Argument(String),
    /// The job has failed, and every later call returns the same fault.
    #[error(transparent)]
    Failed(#[from] Fault),
    /// Shared memory, NCCL or MPI could not be set up.
    #[error("{0}")]
    Transport(String),
}
