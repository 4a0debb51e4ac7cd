//! Why a job could not start, and why a running one failed.

use serde::{Deserialize, Serialize};

/// Why a job could not be started or joined.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// The launcher's variables are incomplete or contradict each other.
    #[error("bad job environment: {0}")]
    Environment(String),
    /// The meeting port is in use.
    #[error("port {port} is taken: stop the job that holds it, or choose another MASTER_PORT")]
    #[non_exhaustive]
    PortTaken {
        /// The port.
        port: u16,
    },
    /// The meeting point did not answer in time, or turned this rank away.
    #[error("could not join rank 0 at {address}: {reason}")]
    #[non_exhaustive]
    Rendezvous {
        /// Host and port.
        address: String,
        /// What went wrong.
        reason: String,
    },
    /// The meeting point is another job's, which is left alone.
    #[error(
        "{address} belongs to the job of {job}, and {reason}: stop that job, or give this one another \
         --master-port or MASTER_PORT"
    )]
    #[non_exhaustive]
    AnotherJob {
        /// Host and port.
        address: String,
        /// That job's command, process and host.
        job: String,
        /// Why this process is no part of it.
        reason: String,
    },
    /// The launcher of machine 0, which holds the meeting point, has gone or does not answer.
    #[error(
        "machine 0 at {address} is lost: {reason}. Start the job again, with a machine that works as \
         --node-rank 0 and --master-addr"
    )]
    #[non_exhaustive]
    FirstMachineLost {
        /// Host and port.
        address: String,
        /// How that showed.
        reason: String,
    },
    /// A machine has more ranks than GPUs.
    #[error(
        "{ranks} ranks on this machine but {gpus} GPUs: lower --ranks, or pass --share-gpus for a test run"
    )]
    #[non_exhaustive]
    TooFewGpus {
        /// Ranks that see these GPUs.
        ranks: usize,
        /// GPUs they see.
        gpus: usize,
    },
    /// The operating system refused something.
    #[error("could not {action}: {reason}")]
    #[non_exhaustive]
    System {
        /// What was tried.
        action: String,
        /// The system's answer.
        reason: String,
    },
}

impl LaunchError {
    pub(crate) fn system(action: impl Into<String>, reason: impl ToString) -> Self {
        Self::System { action: action.into(), reason: reason.to_string() }
    }
}

/// What ended a running job. Every rank that is still alive gets the same fault.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// A rank's process ended without leaving the group.
    #[error("rank {rank} died: its connection closed without a goodbye")]
    #[non_exhaustive]
    Died {
        /// The rank.
        rank: usize,
    },
    /// A rank stopped sending heartbeats.
    #[error("rank {rank} has been silent for {seconds} s: it is frozen or cut off")]
    #[non_exhaustive]
    Silent {
        /// The rank.
        rank: usize,
        /// The heartbeat timeout.
        seconds: f64,
    },
    /// A rank dropped its group while others still needed it.
    #[error("rank {rank} left the job without joining {call}; its last call was {last_call}")]
    #[non_exhaustive]
    Left {
        /// The rank.
        rank: usize,
        /// The call that needs it.
        call: String,
        /// The last call it made.
        last_call: String,
    },
    /// A call passed its deadline.
    #[error("{report}")]
    #[non_exhaustive]
    Timeout {
        /// The ranks that never made the call.
        missing: Vec<usize>,
        /// The call, and the last call of each missing rank.
        report: String,
    },
    /// Ranks made different calls at the same position.
    #[error("{report}")]
    #[non_exhaustive]
    Mismatch {
        /// The calls that differ, and each rank's last calls.
        report: String,
    },
    /// A rank hit an error that the others cannot continue without.
    #[error("rank {rank} stopped the job: {reason}")]
    #[non_exhaustive]
    Aborted {
        /// The rank.
        rank: usize,
        /// Its error.
        reason: String,
    },
}

impl Fault {
    /// The rank at fault, where there is one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Died { rank }
            | Self::Silent { rank, .. }
            | Self::Left { rank, .. }
            | Self::Aborted { rank, .. } => Some(*rank),
            Self::Timeout { missing, .. } => missing.first().copied(),
            Self::Mismatch { .. } => None,
        }
    }
}
