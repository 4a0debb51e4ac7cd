//! The first cause of an attempt's failure, shared through the launcher's store.
//!
//! When one rank fails the others follow within milliseconds, so the order of exits says little.

use crate::Fault;
use crate::job::{Job, Meeting, StoreHost};
use crate::store::client::StoreClient;

/// The rank at fault if one is known, and one line on what happened.
pub(super) type Cause = (Option<usize>, String);

fn key(attempt: usize) -> String {
    format!("burn-ddp/cause/{attempt}")
}

/// Tells our launcher, if it started this rank, what the rank saw.
pub(crate) fn report(job: &Job, fault: &Fault) {
    if let StoreHost::OurLauncher { attempt, .. } = job.store {
        let line = fault.to_string().lines().next().unwrap_or_default().to_owned();
        record(&job.meeting, attempt, &(fault.rank(), line));
    }
}

/// Best effort: without the store, the launcher reports the first exit that it saw.
pub(super) fn record(meeting: &Meeting, attempt: usize, cause: &Cause) {
    if let Ok(mut store) = StoreClient::ours(meeting)
        && let (Ok(None), Ok(bytes)) = (store.get(&key(attempt)), postcard::to_stdvec(cause))
    {
        let _ = store.set(&key(attempt), &bytes);
    }
}

pub(super) fn read(store: &mut StoreClient, attempt: usize) -> std::io::Result<Option<Cause>> {
    Ok(store.get(&key(attempt))?.and_then(|bytes| postcard::from_bytes(&bytes).ok()))
}
