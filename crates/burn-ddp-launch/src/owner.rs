//! The job that a store belongs to. One user's jobs all have the same secret, so that cannot tell them apart.

use std::ffi::OsString;
use std::io;

use serde::{Deserialize, Serialize};

use crate::LaunchError;
use crate::job::Meeting;
use crate::placement::host_name;
use crate::store::{Keys, client::StoreClient};

const KEY: &str = "burn-ddp/owner";
/// How many characters of a command a message shows.
const LONGEST_COMMAND: usize = 300;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// Empty if the job's launcher gives it none.
    pub(crate) id: String,
    /// The command, process and host that serve the store.
    pub(crate) description: String,
}

impl Owner {
    pub(crate) fn new(id: String, command: &[OsString]) -> Self {
        let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
        let command: String = words.join(" ").chars().take(LONGEST_COMMAND).collect();
        Self { id, description: format!("`{command}` ({})", this_process()) }
    }

    /// The first keys of this job's store.
    pub(crate) fn keys(&self) -> Keys {
        let keys = Keys::default();
        keys.set(KEY, postcard::to_stdvec(self).expect("plain data"));
        keys
    }

    /// `None` for a store that another program serves, such as torchrun.
    pub(crate) fn of(store: &mut StoreClient) -> io::Result<Option<Self>> {
        Ok(store.get(KEY)?.and_then(|bytes| postcard::from_bytes(&bytes).ok()))
    }

    /// The error for a process that has met this job, and is no part of it.
    pub(crate) fn refusal(&self, meeting: &Meeting, reason: impl Into<String>) -> LaunchError {
        LaunchError::AnotherJob {
            address: meeting.address(),
            job: self.description.clone(),
            reason: reason.into(),
        }
    }
}

/// If `error` is about a taken port, and a job answers there, names that job.
pub(crate) fn name_holder(error: LaunchError, meeting: &Meeting) -> LaunchError {
    let LaunchError::PortTaken { port } = error else { return error };
    match StoreClient::ours(&meeting.on_loopback(port)).and_then(|mut store| Owner::of(&mut store)) {
        Ok(Some(owner)) => owner.refusal(meeting, format!("port {port} is taken")),
        _ => error,
    }
}

pub(crate) fn this_process() -> String {
    format!("process {} on {}", std::process::id(), host_name())
}
