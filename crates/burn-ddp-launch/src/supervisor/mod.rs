//! Starts this machine's ranks, waits for them, and restarts them together when one fails.

mod attempt;
mod process;
mod report;
mod roster;
mod servers;
mod uplink;

use std::ffi::OsString;
use std::ops::Range;
use std::process::Command;
use std::time::Duration;

use self::attempt::{Attempt, Ending};
use self::process::RankProcess;
use self::report::{Activity, Launcher, Start};
use self::servers::Servers;
use self::uplink::{Turn, Uplink};
use crate::job::{self, LOOPBACK, Meeting};
use crate::notices::News;
use crate::signals::StopSignal;
use crate::{LaunchError, open_files, resize, say, secret};

/// How long a start or a restart waits for a machine that it cannot do without.
const START_WAIT: Duration = Duration::from_secs(600);
/// How many files the launcher needs open, beside two pipes for each rank.
const OTHER_FILES: usize = 16;
const DEFAULT_PORT: u16 = 29500;

/// A job, as one machine's launcher sees it.
#[derive(Debug, Clone)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Words that go before the command, and are no part of the job's identity.
    pub wrapper: Vec<OsString>,
    /// If set, machines belong to the job by this name, whatever their commands.
    pub job_name: Option<String>,
    /// Ranks on each machine.
    pub ranks_per_node: usize,
    /// Machines.
    pub nodes: usize,
    /// The fewest machines that the job continues with.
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

impl Launch {
    /// A job of `ranks` on this machine.
    pub fn local(command: Vec<OsString>, ranks: usize) -> Self {
        Self {
            command,
            wrapper: Vec::new(),
            job_name: None,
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
        let mut meeting = self.meeting()?;
        let launcher = Launcher::of(self)?;
        let servers = Servers::open(self, &launcher, &meeting)?;
        if self.node_rank == 0 {
            meeting.port = servers.port();
        }
        let signal = StopSignal::listen()?;
        let uplink = Uplink::start(&meeting, launcher);
        let outcome = self.run_attempts(&meeting, &servers, &uplink, &signal);
        if let Err(error) = &outcome {
            // The other machines' ranks would wait for this one's.
            let cause = Some((None, format!("machine {} {error}", self.node_rank)));
            uplink.add_news(News { cause, ..News::default() });
        }
        uplink.report(Activity::Leaving, *outcome.as_ref().unwrap_or(&1));
        outcome
    }

    fn run_attempts(
        &self,
        meeting: &Meeting,
        servers: &Servers,
        uplink: &Uplink,
        signal: &StopSignal,
    ) -> Result<i32, LaunchError> {
        loop {
            let (start, job_id) = match uplink.next_turn(signal)? {
                Turn::Start(start, job_id) => (start, job_id),
                Turn::Exit(code) => return Ok(code),
            };
            start.remarks.iter().for_each(say::warn);
            let ranks = self.spawn(meeting, &start, &job_id, servers.port())?;
            let attempt = Attempt { number: start.attempt, ranks, keys: &servers.keys, uplink };
            let code = match attempt.supervise(signal) {
                Ending::Finished => 0,
                Ending::Stopped(signal) => 128 + signal,
                Ending::Failed(line, code) => {
                    say::error(line);
                    code
                }
            };
            if signal.received().is_some() {
                return Ok(code);
            }
            uplink.report(Activity::Waiting, code);
        }
    }

    fn meeting(&self) -> Result<Meeting, LaunchError> {
        if self.nodes == 1 {
            let secret = secret::given().map_or_else(secret::fresh, Ok)?;
            return Ok(Meeting { host: LOOPBACK.into(), port: self.master_port.unwrap_or(0), secret });
        }
        let host = if job::is_loopback(&self.master_addr) { LOOPBACK } else { job::bare(&self.master_addr) };
        let port = self.master_port.unwrap_or(DEFAULT_PORT);
        Ok(Meeting { host: host.into(), port, secret: secret::shared()? })
    }

    /// The ranks reach this launcher at `own_port`.
    fn spawn(
        &self,
        meeting: &Meeting,
        start: &Start,
        job_id: &str,
        own_port: u16,
    ) -> Result<Vec<RankProcess>, LaunchError> {
        let each = self.ranks_per_node;
        let position = start.nodes.partition_point(|node| *node < self.node_rank);
        let local = position * each..(position + 1) * each;
        let words = [&self.wrapper[..], &self.command].concat();
        let spawn = |rank| {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]);
            command.envs(rank_environment(meeting, rank, &local, start.nodes.len() * each));
            command.envs([
                (job::ATTEMPT, start.attempt.to_string()),
                (job::JOB_ID, job_id.into()),
                (job::LAUNCHER_PORT, own_port.to_string()),
                resize::variable([self.nodes * each, start.first_nodes * each]),
            ]);
            RankProcess::spawn(rank, &mut command).map_err(|error| {
                LaunchError::system(format!("start {:?}", self.command[0]), open_files::explain(&error))
            })
        };
        local.clone().map(spawn).collect()
    }
}
