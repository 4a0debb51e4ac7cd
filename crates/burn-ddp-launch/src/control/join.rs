//! The rendezvous: rank 0 publishes its hub in the store, and every rank connects to it.
//!
//! Store keys survive a torchrun restart. Each hub therefore has a fresh secret, and a rank that
//! read a stale entry is turned away and reads again.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::hub::Hub;
use super::message::{self, FromHub, Inbox, ToHub};
use crate::job::{Job, LOOPBACK, StoreHost};
use crate::reminder::Reminder;
use crate::store::{client::StoreClient, server::StoreServer};
use crate::{LaunchError, gate};

const HUB_KEY: &str = "burn-ddp/hub";
const RETRY: Duration = Duration::from_millis(20);

/// The limits that apply before any call is made.
#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    /// For all ranks to arrive.
    pub join: Duration,
    /// For a sign of life from a rank.
    pub heartbeat: Duration,
}

/// The servers that rank 0 keeps for the life of the job.
#[derive(Default)]
pub(super) struct Servers {
    reminder: Option<Reminder>,
    hub: Option<Hub>,
    store: Option<StoreServer>,
}

enum Setback {
    Retry(String),
    Final(String),
}

pub(super) fn join(job: &Job, timeouts: Timeouts) -> Result<(TcpStream, Inbox, Servers), LaunchError> {
    let mut servers = Servers::default();
    let (mut job, mut entry) = (job.clone(), None);
    if job.rank == 0 {
        if job.store == StoreHost::RankZero {
            let meeting = &job.meeting;
            let store = StoreServer::open(job.one_machine, meeting.port, &meeting.secret)?;
            job.meeting.port = servers.store.insert(store).port();
        }
        let token = gate::fresh_secret()?;
        let secret = format!("{}{token}", job.meeting.secret);
        let hub = Hub::open(job.one_machine, &secret, job.world_size, timeouts.heartbeat)?;
        let (absentees, job) = (hub.absentees(), job.clone());
        servers.reminder = Some(Reminder::start(move || Some(job.waiting_for(&name_ranks(&absentees())?))));
        entry = Some(format!("{} {token}", servers.hub.insert(hub).port()));
    }
    let line = (job.rank > 0).then(|| job.waiting_for("rank 0"));
    let _reminder = Reminder::start(move || line.clone());
    let start = Instant::now();
    let reason = loop {
        match attempt(&job, entry.as_deref(), timeouts.heartbeat) {
            Ok((stream, inbox)) => return Ok((stream, inbox, servers)),
            Err(Setback::Final(reason)) => break reason,
            Err(Setback::Retry(reason)) if start.elapsed() > timeouts.join => {
                break format!("{reason}, after trying for {} s", timeouts.join.as_secs_f64());
            }
            // Backing off keeps a long wait from using up the machine's ports.
            Err(Setback::Retry(_)) => {
                std::thread::sleep((start.elapsed() / 8).clamp(RETRY, 25 * RETRY));
            }
        }
    };
    Err(LaunchError::Rendezvous { address: job.meeting.address(), reason })
}

fn name_ranks(ranks: &[usize]) -> Option<String> {
    let first = format!("rank {}", ranks.first()?);
    Some(if ranks.len() == 1 { first } else { format!("{first} and {} more", ranks.len() - 1) })
}

fn attempt(job: &Job, own: Option<&str>, patience: Duration) -> Result<(TcpStream, Inbox), Setback> {
    let retry = |error: io::Error| Setback::Retry(error.to_string());
    let mut store = StoreClient::of_job(job).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::InvalidData => Setback::Final(error.to_string()),
        _ => retry(error),
    })?;
    if let Some(entry) = own {
        store.set(HUB_KEY, entry.as_bytes()).map_err(retry)?;
    }
    let entry = store.get(HUB_KEY).map_err(retry)?.unwrap_or_default();
    let entry = String::from_utf8_lossy(&entry);
    let hub = entry.split_once(' ').and_then(|(port, token)| Some((port.parse().ok()?, token)));
    let (port, token) = hub.ok_or(Setback::Retry("rank 0 has not arrived".into()))?;

    let host = if job.one_machine || job.rank == 0 { LOOPBACK } else { &job.meeting.host };
    let stream = gate::enter(host, port, &format!("{}{token}", job.meeting.secret)).map_err(retry)?;
    let mut inbox = Inbox::new(&stream, patience).map_err(retry)?;
    let hello = ToHub::Hello { rank: job.rank, world_size: job.world_size };
    message::send(&stream, &hello).map_err(retry)?;
    match inbox.receive().map_err(retry)? {
        FromHub::Refused { reason, retry: true } => Err(Setback::Retry(reason)),
        FromHub::Refused { reason, retry: false } => Err(Setback::Final(reason)),
        _ => Ok((stream, inbox)),
    }
}
