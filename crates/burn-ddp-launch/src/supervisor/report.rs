//! What each launcher reports to machine 0, and the replies.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Launch;
use crate::notices::News;
use crate::{LaunchError, owner, secret};

/// How often a launcher reports.
pub(super) const REPORT_EVERY: Duration = Duration::from_millis(250);

/// One launcher process, and the job that it was started for.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Launcher {
    /// Random, so that it differs from that of the same command run again.
    pub(super) id: String,
    /// Its process and host, for messages.
    pub(super) process: String,
    pub(super) node: usize,
    /// The flags that every machine of a job has in common.
    pub(super) flags: String,
    pub(super) has_job_name: bool,
    /// The program's file name.
    pub(super) program: String,
    /// A hash of the program and its arguments.
    pub(super) command: [u8; 32],
}

impl Launcher {
    pub(super) fn of(launch: &Launch) -> Result<Self, LaunchError> {
        let Launch { nodes, min_nodes, ranks_per_node, job_name, command, .. } = launch;
        let nodes = if min_nodes < nodes { format!("{min_nodes}:{nodes}") } else { nodes.to_string() };
        let name = job_name.as_ref().map_or(String::new(), |name| format!(" --rdzv-id {name}"));
        let words: Vec<_> = command.iter().map(|word| word.as_encoded_bytes()).collect();
        Ok(Self {
            id: secret::fresh()?,
            process: owner::this_process(),
            node: launch.node_rank,
            flags: format!("--nnodes {nodes} --nproc-per-node {ranks_per_node}{name}"),
            has_job_name: job_name.is_some(),
            program: Path::new(&command[0]).file_name().unwrap_or_default().to_string_lossy().into(),
            command: Sha256::digest(words.join(&0)).into(),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Activity {
    /// It has no ranks, and is ready for an attempt.
    Waiting,
    Running,
    /// This is its last report.
    Leaving,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) launcher: Launcher,
    pub(super) activity: Activity,
    /// The last attempt that it has started ranks for.
    pub(super) attempt: Option<usize>,
    /// Its exit code if the job were to end now.
    pub(super) code: i32,
    /// What it has seen of that attempt.
    pub(super) news: News,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// The launcher is no part of this job, for this reason.
    Refused(String),
    /// It should ask again.
    Undecided(String),
    Admitted(Box<Status>),
}

/// The job, as a launcher that is part of it sees it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Status {
    /// What all machines have seen of the attempt in the report.
    pub(super) news: News,
    /// Whether another attempt can follow that one.
    pub(super) may_restart: bool,
    pub(super) next: Next,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Next {
    /// With what the launcher is waiting for.
    Wait(String),
    Start(Start),
    /// With machine 0's exit code, and the last attempt.
    End(i32, Option<usize>),
    /// Too few machines have come, for this reason.
    GiveUp(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Start {
    pub(super) attempt: usize,
    /// The machines in it, in ascending order.
    pub(super) nodes: Vec<usize>,
    /// How many machines the first attempt had.
    pub(super) first_nodes: usize,
    /// Lines for the user, on why it starts and on who is missing.
    pub(super) remarks: Vec<String>,
}
