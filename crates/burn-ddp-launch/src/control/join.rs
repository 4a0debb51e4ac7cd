//! The rendezvous: rank 0 publishes its hub in the store, and every rank connects to it.
//!
//! Store keys survive a torchrun restart. Each hub therefore has a fresh secret, and a rank that
//! read a stale entry is turned away and reads again. Our launcher's attempts each have a key of their own.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::hub::Hub;
use super::message::{self, FromHub, Inbox, ToHub, Traffic};
use crate::gate::Door;
use crate::job::{Job, LOOPBACK, StoreHost};
use crate::notices::Notices;
use crate::owner::{self, Owner};
use crate::reminder::Reminder;
use crate::store::{client::StoreClient, server::StoreServer};
use crate::{LaunchError, gate, open_files, secret};

const HUB_KEY: &str = "burn-ddp/hub";
/// How many files rank 0 needs open, beside a connection for each rank.
const OTHER_FILES: usize = 32;
/// A hub of an earlier attempt is soon replaced in the store. So one that refuses this rank for longer has another
/// secret.
const STALE_ENTRY: Duration = Duration::from_secs(3);
/// A rank that has sent this many heartbeats since another asked for its place is alive.
const BEATS_OF_THE_LIVING: u64 = 2;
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

impl Servers {
    /// Returns once the job has failed, or every rank has left.
    pub(super) fn wait_for_all(&self) {
        self.hub.iter().for_each(Hub::wait_for_end);
    }
}

/// A rank that the hub has admitted.
pub(super) struct Admission {
    pub(super) stream: TcpStream,
    pub(super) inbox: Inbox,
    pub(super) hub_host: String,
    /// What this attempt's ranks prove to each other.
    pub(super) secret: String,
    /// The port that its children in the tree connect to. It is bound, but not yet served.
    pub(super) door: Door,
}

enum Setback {
    Retry(String),
    Final(String),
    AnotherJob(LaunchError),
}

pub(super) fn join(
    job: &Job,
    timeouts: Timeouts,
    traffic: &Traffic,
) -> Result<(Admission, Servers), LaunchError> {
    let mut servers = Servers::default();
    let mut job = job.clone();
    let mut entry = None;
    if job.rank == 0 {
        open_files::allow(job.world_size + OTHER_FILES, job.world_size)?;
        if job.store == StoreHost::RankZero {
            let meeting = &job.meeting;
            let door = Door::bind(job.one_machine, meeting.port)
                .map_err(|error| owner::name_holder(error, meeting))?;
            let keys = Owner::new(job.id.clone(), &Vec::from_iter(std::env::args_os())).keys();
            let store = StoreServer::of_keys(door, &meeting.secret, keys);
            job.meeting.port = servers.store.insert(store).port();
        }
        let token = secret::fresh()?;
        let secret = format!("{}{token}", job.meeting.secret);
        let hub = Hub::open(&job, &secret, timeouts.heartbeat, traffic)?;
        let absentees = hub.absentees();
        let job = job.clone();
        servers.reminder = Some(Reminder::start(move || Some(job.waiting_for(&name_ranks(&absentees())?))));
        entry = Some(format!("{} {token}", servers.hub.insert(hub).port()));
    }
    let door = Door::bind(job.one_machine, 0)?;
    let line = (job.rank > 0).then(|| job.waiting_for("rank 0"));
    let _reminder = Reminder::start(move || line.clone());
    let hub_host = if job.one_machine || job.rank == 0 { LOOPBACK } else { &job.meeting.host }.to_owned();
    let hello = ToHub::Hello { rank: job.rank, world_size: job.world_size, port: door.port() };
    let start = Instant::now();
    let mut first_refusal = None;
    let mut first_beats = None;
    let failed = |reason| LaunchError::Rendezvous { address: job.meeting.address(), reason };
    let error = loop {
        let attempt = find_hub(&job, entry.as_deref()).and_then(|(port, secret, owner)| {
            let stream = gate::enter(&hub_host, port, &secret).map_err(|error| {
                let is_refused = error.kind() == ErrorKind::PermissionDenied;
                if is_refused && first_refusal.get_or_insert_with(Instant::now).elapsed() > STALE_ENTRY {
                    Setback::Final(error.to_string())
                } else {
                    error.into()
                }
            })?;
            let beats = match greet(&stream, &hello, timeouts.heartbeat, traffic)? {
                (_, FromHub::Refused { reason, retry: true }) => return Err(Setback::Retry(reason)),
                (_, FromHub::Refused { reason, retry: false }) => return Err(Setback::Final(reason)),
                (_, FromHub::Occupied { beats }) => beats,
                (inbox, _) => return Ok((inbox, stream, secret)),
            };
            let is_held = beats >= *first_beats.get_or_insert(beats) + BEATS_OF_THE_LIVING;
            // A launcher's store outlives a hub, so there the entry may be stale.
            Err(match owner {
                Some(owner) if is_held && job.store == StoreHost::RankZero => Setback::AnotherJob(
                    owner.refusal(&job.meeting, format!("it has a rank {} already", job.rank)),
                ),
                _ => Setback::Retry(format!("the job there has a rank {} already", job.rank)),
            })
        });
        match attempt {
            Ok((inbox, stream, secret)) => {
                return Ok((Admission { stream, inbox, hub_host, secret, door }, servers));
            }
            Err(Setback::Final(reason)) => break failed(reason),
            Err(Setback::AnotherJob(error)) => break error,
            Err(Setback::Retry(reason)) if start.elapsed() > timeouts.join => {
                break failed(format!("{reason}, after trying for {} s", timeouts.join.as_secs_f64()));
            }
            // Backing off keeps a long wait from using up the machine's ports.
            Err(Setback::Retry(_)) => {
                std::thread::sleep((start.elapsed() / 8).clamp(RETRY, 25 * RETRY));
            }
        }
    };
    // Record the cause, or the launcher would blame the first rank that gave up.
    if let Some(notices) = Notices::of_job(&job) {
        notices.record_cause(&(Some(0), error.to_string()));
    }
    Err(error)
}

fn name_ranks(ranks: &[usize]) -> Option<String> {
    let first = format!("rank {}", ranks.first()?);
    Some(if ranks.len() == 1 { first } else { format!("{first} and {} more", ranks.len() - 1) })
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Retry(gate::explain(&error))
    }
}

/// The hub's port and secret, and the store's owner. Rank 0 first publishes its `own` entry.
fn find_hub(job: &Job, own: Option<&str>) -> Result<(u16, String, Option<Owner>), Setback> {
    let mut store = StoreClient::of_job(job).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::InvalidData => Setback::Final(error.to_string()),
        _ => error.into(),
    })?;
    let owner = Owner::of(&mut store)?;
    if let Some(other) = owner.as_ref().filter(|owner| owner.id != job.id) {
        return Err(Setback::AnotherJob(other.refusal(&job.meeting, "this rank is no part of it")));
    }
    let key = match job.store {
        StoreHost::OurLauncher { attempt, .. } => format!("{HUB_KEY}/{attempt}"),
        _ => HUB_KEY.into(),
    };
    if let Some(entry) = own {
        store.set(&key, entry.as_bytes())?;
    }
    let entry = store.get(&key)?.unwrap_or_default();
    let entry = String::from_utf8_lossy(&entry);
    let hub = entry.split_once(' ').and_then(|(port, token)| Some((port.parse().ok()?, token)));
    let (port, token) = hub.ok_or(Setback::Retry("rank 0 has not arrived".into()))?;
    Ok((port, format!("{}{token}", job.meeting.secret), owner))
}

/// Returns the hub's answer, and the inbox for the rest.
fn greet(
    stream: &TcpStream,
    hello: &ToHub,
    patience: Duration,
    traffic: &Traffic,
) -> io::Result<(Inbox, FromHub)> {
    let mut inbox = Inbox::new(stream, patience)?;
    message::write(stream, &message::frame(hello), traffic)?;
    let answer = inbox.receive(traffic)?;
    Ok((inbox, answer))
}
