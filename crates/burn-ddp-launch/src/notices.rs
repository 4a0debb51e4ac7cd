//! What ranks tell their own machine's launcher about an attempt, through a store on loopback.
//!
//! None of it crosses the network, so a launcher hears its ranks even when machine 0 is frozen or cut off.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Fault;
use crate::job::{Job, Meeting, StoreHost};
use crate::store::{Keys, client::StoreClient};

/// The rank at fault if one is known, and one line on what happened.
pub(crate) type Cause = (Option<usize>, String);

/// A rank's process, which a wrapper script may have started, and how long it may be frozen.
#[derive(Serialize, Deserialize)]
pub(crate) struct Presence {
    attempt: usize,
    pub(crate) pid: u32,
    pub(crate) patience: Duration,
}

/// What is known of an attempt.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct News {
    /// The first cause of a failure. When one rank fails the others follow within milliseconds, so the order of
    /// exits says little.
    pub(crate) cause: Option<Cause>,
    /// The rank whose error all ranks have just been given. The job need not end with it.
    pub(crate) suspect: Option<(usize, String)>,
    /// How long the survivors of a fault have asked for, to save their state.
    pub(crate) grace: Duration,
    /// Whether a rank has run to its end.
    pub(crate) has_finisher: bool,
    /// The signal by which a launcher has been told to stop.
    pub(crate) stop_signal: Option<i32>,
    /// A machine that the job has lost, and that is now waiting to be taken back.
    pub(crate) returned: Option<usize>,
}

impl News {
    /// What the ranks have written into this machine's store.
    pub(crate) fn from_ranks(keys: &Keys, attempt: usize) -> Self {
        Self {
            cause: read(keys, "cause", attempt),
            suspect: read(keys, "suspect", attempt).flatten(),
            grace: read(keys, "grace", attempt).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Adds what only `other` knows.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            cause: self.cause.or(other.cause),
            suspect: self.suspect.or(other.suspect),
            grace: self.grace.max(other.grace),
            has_finisher: self.has_finisher || other.has_finisher,
            stop_signal: self.stop_signal.or(other.stop_signal),
            returned: self.returned.or(other.returned),
        }
    }
}

impl Presence {
    pub(crate) fn of(keys: &Keys, attempt: usize, rank: usize) -> Option<Self> {
        read(keys, "presence", rank).filter(|presence: &Self| presence.attempt == attempt)
    }
}

/// A rank's way to its launcher. If a write fails, the launcher goes by the exits that it sees.
pub(crate) struct Notices {
    launcher: Meeting,
    attempt: usize,
}

impl Notices {
    /// If our launcher started this rank.
    pub(crate) fn of_job(job: &Job) -> Option<Self> {
        let StoreHost::OurLauncher { attempt, port, .. } = job.store else { return None };
        let launcher = port.map_or_else(|| job.meeting.clone(), |port| job.meeting.on_loopback(port));
        Some(Self { launcher, attempt })
    }

    /// Only the first cause is kept.
    pub(crate) fn record_cause(&self, cause: &Cause) {
        let key = key("cause", self.attempt);
        let _ = StoreClient::ours(&self.launcher)
            .and_then(|mut store| if store.has(&key)? { Ok(()) } else { write(&mut store, &key, cause) });
    }

    pub(crate) fn record_fault(&self, fault: &Fault) {
        self.record_cause(&(fault.rank(), first_line(&fault.to_string())));
    }

    pub(crate) fn set_suspect(&self, suspect: Option<(usize, &str)>) {
        self.set(&key("suspect", self.attempt), &suspect.map(|(rank, reason)| (rank, first_line(reason))));
    }

    pub(crate) fn set_grace(&self, grace: Duration) {
        self.set(&key("grace", self.attempt), &grace);
    }

    pub(crate) fn record_presence(&self, rank: usize, patience: Duration) {
        self.set(
            &key("presence", rank),
            &Presence { attempt: self.attempt, pid: std::process::id(), patience },
        );
    }

    fn set(&self, key: &str, value: &impl Serialize) {
        let _ = StoreClient::ours(&self.launcher).and_then(|mut store| write(&mut store, key, value));
    }
}

fn key(kind: &str, number: usize) -> String {
    format!("burn-ddp/{kind}/{number}")
}

fn read<T: DeserializeOwned>(keys: &Keys, kind: &str, number: usize) -> Option<T> {
    postcard::from_bytes(&keys.get(key(kind, number))?).ok()
}

fn write(store: &mut StoreClient, key: &str, value: &impl Serialize) -> io::Result<()> {
    store.set(key, &postcard::to_stdvec(value).expect("plain data"))
}

fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().chars().take(500).collect()
}
