//! Starts this machine's ranks, waits for them, and restarts them together when one fails.

mod attempt;
mod process;
mod roll;

use std::ffi::OsString;
use std::ops::Range;
use std::process::Command;
use std::time::{Duration, Instant};

use self::attempt::{Ending, supervise};
use self::process::RankProcess;
use self::roll::{Muster, Roll};
use crate::job::{self, LOOPBACK, Meeting};
use crate::notices::Notices;
use crate::reminder::Reminder;
use crate::signals::StopSignal;
use crate::store::{client::StoreClient, server::StoreServer};
use crate::{LaunchError, open_files, say, secret};

const STORE_POLL: Duration = Duration::from_millis(250);
const FIRST_NODE_WAIT: Duration = Duration::from_secs(600);
/// How many files the launcher needs open, beside two pipes for each rank.
const OTHER_FILES: usize = 16;
const DEFAULT_PORT: u16 = 29500;

/// A job, as one machine's launcher sees it.
#[derive(Debug, Clone)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Ranks on each machine.
    pub ranks_per_node: usize,
    /// Machines.
    pub nodes: usize,
    /// The fewest machines that the job goes on with.
    pub min_nodes: usize,
    /// How long an attempt that has enough machines waits for the rest.
    pub node_wait: Duration,
    /// This machine's position.
    pub node_rank: usize,
    /// The first machine's address.
    pub master_addr: String,
    /// The store's port. One machine picks a free one.
    pub master_port: Option<u16>,
    /// How many times a failed job starts again.
    pub max_restarts: usize,
}

/// The variables that tell `rank`, one of this machine's `local` ranks, its place.
pub fn rank_environment(
    meeting: &Meeting,
    rank: usize,
    local: &Range<usize>,
    world_size: usize,
) -> Vec<(&'static str, String)> {
    let mut env = vec![
        ("RANK", rank.to_string()),
        ("LOCAL_RANK", (rank - local.start).to_string()),
        ("WORLD_SIZE", world_size.to_string()),
        ("LOCAL_WORLD_SIZE", local.len().to_string()),
        ("GROUP_RANK", (local.start / local.len()).to_string()),
        ("MASTER_ADDR", meeting.host.clone()),
        ("MASTER_PORT", meeting.port.to_string()),
        (secret::VARIABLE, meeting.secret.clone()),
        (job::LAUNCHER_PID, std::process::id().to_string()),
    ];
    if std::env::var_os("OMP_NUM_THREADS").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        env.push(("OMP_NUM_THREADS", (cores / local.len()).max(1).to_string()));
    }
    env
}

/// How many earlier attempts failed. One that ended because a machine was told to stop does not count.
fn failures_before(meeting: &Meeting, attempt: usize) -> usize {
    (0..attempt).filter(|earlier| Notices::new(meeting, *earlier).stop_signal().is_none()).count()
}

impl Launch {
    /// A job of `ranks` on this machine.
    pub fn local(command: Vec<OsString>, ranks: usize) -> Self {
        Self {
            command,
            ranks_per_node: ranks,
            nodes: 1,
            min_nodes: 1,
            node_wait: Duration::ZERO,
            node_rank: 0,
            master_addr: LOOPBACK.into(),
            master_port: None,
            max_restarts: 0,
        }
    }

    /// Runs the job to its end, and returns the exit code for the launcher.
    pub fn run(&self) -> Result<i32, LaunchError> {
        open_files::allow(2 * self.ranks_per_node + OTHER_FILES, self.nodes * self.ranks_per_node)?;
        let (meeting, _server) = self.meet()?;
        self.reach(&meeting)?;
        let signal = StopSignal::listen()?;
        let mut roll = Roll::new(self, &meeting, &signal);
        let outcome = self.run_attempts(&meeting, &signal, &mut roll);
        roll.close(*outcome.as_ref().unwrap_or(&1));
        outcome
    }

    fn run_attempts(
        &self,
        meeting: &Meeting,
        signal: &StopSignal,
        roll: &mut Roll,
    ) -> Result<i32, LaunchError> {
        let mut first_new = 0;
        loop {
            let (attempt, nodes) = match roll.call(first_new)? {
                Muster::Start { attempt, nodes, .. } => (attempt, nodes),
                Muster::End { code } => return Ok(code),
            };
            let ranks = self.spawn(meeting, attempt, &nodes)?;
            let mut notices = Notices::new(meeting, attempt);
            let ending = supervise(ranks, nodes.len() * self.ranks_per_node, &mut notices, signal);
            // Ranks that are asked to stop while they start up die of it, which is no failure of the job.
            let returned = notices.returned().filter(|_| notices.stop_signal().is_some());
            let (code, may_go_on) = match &ending {
                Ending::Finished => return Ok(0),
                Ending::Stopped(signal) => (128 + signal, self.is_elastic()),
                Ending::Failed(line, code) => {
                    say::error(line);
                    (*code, returned.is_some() || failures_before(meeting, attempt) < self.max_restarts)
                }
            };
            if self.nodes > 1 && self.node_rank == 0 {
                // The other machines learn of the end from our store.
                std::thread::sleep(4 * STORE_POLL);
            }
            let store_is_gone = notices.cause().is_err();
            if !may_go_on || signal.received().is_some() || store_is_gone {
                return Ok(code);
            }
            first_new = attempt + 1;
            say::warn(match (returned, ending) {
                (Some(node), _) => format!("machine {node} has come back, so the job starts again with it"),
                (None, Ending::Stopped(_)) => {
                    "another machine was told to stop, so the job starts again without it".into()
                }
                _ => format!("restart {} of {}", failures_before(meeting, first_new), self.max_restarts),
            });
        }
    }

    fn is_elastic(&self) -> bool {
        self.min_nodes < self.nodes
    }

    fn meet(&self) -> Result<(Meeting, Option<StoreServer>), LaunchError> {
        let mut meeting = match self.nodes {
            1 => Meeting {
                host: LOOPBACK.into(),
                port: self.master_port.unwrap_or(0),
                secret: secret::given().map_or_else(secret::fresh, Ok)?,
            },
            _ => Meeting {
                host: if job::is_loopback(&self.master_addr) {
                    LOOPBACK
                } else {
                    job::bare(&self.master_addr)
                }
                .into(),
                port: self.master_port.unwrap_or(DEFAULT_PORT),
                secret: secret::shared()?,
            },
        };
        if self.node_rank > 0 {
            return Ok((meeting, None));
        }
        let server = StoreServer::open(self.nodes == 1, meeting.port, &meeting.secret)?;
        meeting.port = server.port();
        Ok((meeting, Some(server)))
    }

    fn reach(&self, meeting: &Meeting) -> Result<(), LaunchError> {
        use std::io::ErrorKind::{InvalidData, PermissionDenied};
        let line = format!(
            "machine {} is waiting for machine 0 at {}, as --nnodes, --node-rank and --master-addr say",
            self.node_rank,
            meeting.address()
        );
        let _reminder = Reminder::start(move || Some(line.clone()));
        let start = Instant::now();
        loop {
            match StoreClient::ours(meeting) {
                Ok(_) => return Ok(()),
                Err(error)
                    if start.elapsed() > FIRST_NODE_WAIT
                        || matches!(error.kind(), PermissionDenied | InvalidData) =>
                {
                    let address = meeting.address();
                    let reason = error.to_string();
                    return Err(LaunchError::Rendezvous { address, reason });
                }
                Err(_) => std::thread::sleep(STORE_POLL),
            }
        }
    }

    fn spawn(
        &self,
        meeting: &Meeting,
        attempt: usize,
        nodes: &[usize],
    ) -> Result<Vec<RankProcess>, LaunchError> {
        let position = nodes.partition_point(|node| *node < self.node_rank);
        let local = position * self.ranks_per_node..(position + 1) * self.ranks_per_node;
        let spawn = |rank| {
            let mut command = Command::new(&self.command[0]);
            command.args(&self.command[1..]);
            command.envs(rank_environment(meeting, rank, &local, nodes.len() * self.ranks_per_node));
            RankProcess::spawn(rank, command.env(job::ATTEMPT, attempt.to_string())).map_err(|error| {
                LaunchError::system(format!("start {:?}", self.command[0]), open_files::explain(&error))
            })
        };
        local.clone().map(spawn).collect()
    }
}
