//! What ranks and launchers tell each other about an attempt, through the launcher's store.
//!
//! All of it is best effort: without the store, a launcher goes by the exits that it sees.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Fault;
use crate::job::{Job, Meeting, StoreHost};
use crate::store::client::StoreClient;

/// The rank at fault if one is known, and one line on what happened.
pub(crate) type Cause = (Option<usize>, String);

/// A rank's process, which a wrapper script may have started, and how long it may be frozen.
#[derive(Serialize, Deserialize)]
pub(crate) struct Presence {
    attempt: usize,
    pub(crate) pid: u32,
    pub(crate) patience: Duration,
}

pub(crate) struct Notices {
    meeting: Meeting,
    attempt: usize,
    store: Option<StoreClient>,
}

impl Notices {
    pub(crate) fn new(meeting: &Meeting, attempt: usize) -> Self {
        Self { meeting: meeting.clone(), attempt, store: None }
    }

    /// If our launcher started this rank.
    pub(crate) fn of_job(job: &Job) -> Option<Self> {
        let StoreHost::OurLauncher { attempt, .. } = job.store else { return None };
        Some(Self::new(&job.meeting, attempt))
    }

    /// The first cause of a failure. When one rank fails the others follow within milliseconds, so the
    /// order of exits says little.
    pub(crate) fn cause(&mut self) -> io::Result<Option<Cause>> {
        self.read(&format!("cause/{}", self.attempt))
    }

    pub(crate) fn record_cause(&mut self, cause: &Cause) {
        if let Ok(None) = self.cause() {
            self.write(&format!("cause/{}", self.attempt), cause);
        }
    }

    pub(crate) fn record_fault(&mut self, fault: &Fault) {
        self.record_cause(&(fault.rank(), first_line(&fault.to_string())));
    }

    /// The rank whose error all ranks have just been given. The job need not end with it.
    pub(crate) fn suspect(&mut self) -> Option<(usize, String)> {
        self.read(&format!("suspect/{}", self.attempt)).ok()??
    }

    pub(crate) fn set_suspect(&mut self, suspect: Option<(usize, &str)>) {
        let suspect = suspect.map(|(rank, reason)| (rank, first_line(reason)));
        self.write(&format!("suspect/{}", self.attempt), &suspect);
    }

    /// Whether a rank on any machine has run to its end. The store stays up until all ranks on the first machine
    /// have.
    pub(crate) fn has_any_finished(&mut self) -> bool {
        !matches!(self.read::<bool>(&format!("finished/{}", self.attempt)), Ok(None))
    }

    pub(crate) fn record_finish(&mut self) {
        self.write(&format!("finished/{}", self.attempt), &true);
    }

    /// The signal by which some machine's launcher has been told to stop.
    pub(crate) fn stop_signal(&mut self) -> Option<i32> {
        self.read(&format!("stop/{}", self.attempt)).ok()?
    }

    pub(crate) fn record_stop_signal(&mut self, signal: i32) {
        self.write(&format!("stop/{}", self.attempt), &signal);
    }

    /// A machine that the job has lost, and that is now waiting to be taken back.
    pub(crate) fn returned(&mut self) -> Option<usize> {
        self.read(&format!("returned/{}", self.attempt)).ok()?
    }

    pub(crate) fn record_return(&mut self, attempt: usize, node: usize) {
        self.write(&format!("returned/{attempt}"), &node);
    }

    /// How long the survivors of a fault have asked for, to save their state.
    pub(crate) fn grace(&mut self) -> Option<Duration> {
        self.read(&format!("grace/{}", self.attempt)).ok()?
    }

    pub(crate) fn set_grace(&mut self, grace: Duration) {
        self.write(&format!("grace/{}", self.attempt), &grace);
    }

    pub(crate) fn presence(&mut self, rank: usize) -> Option<Presence> {
        let presence: Presence = self.read(&format!("presence/{rank}")).ok()??;
        (presence.attempt == self.attempt).then_some(presence)
    }

    pub(crate) fn record_presence(&mut self, rank: usize, patience: Duration) {
        let presence = Presence { attempt: self.attempt, pid: std::process::id(), patience };
        self.write(&format!("presence/{rank}"), &presence);
    }

    pub(crate) fn read<T: DeserializeOwned>(&mut self, key: &str) -> io::Result<Option<T>> {
        let bytes = self.with_store(|store| store.get(&format!("burn-ddp/{key}")))?;
        Ok(bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()))
    }

    pub(crate) fn write(&mut self, key: &str, value: &impl Serialize) {
        let bytes = postcard::to_stdvec(value).expect("plain data");
        let _ = self.with_store(|store| store.set(&format!("burn-ddp/{key}"), &bytes));
    }

    /// The store drops a connection that was idle, as one is while the job is suspended.
    fn with_store<T>(&mut self, request: impl Fn(&mut StoreClient) -> io::Result<T>) -> io::Result<T> {
        if let Some(Ok(answer)) = self.store.as_mut().map(&request) {
            return Ok(answer);
        }
        self.store = None;
        request(self.store.insert(StoreClient::ours(&self.meeting)?))
    }
}

fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().chars().take(500).collect()
}
