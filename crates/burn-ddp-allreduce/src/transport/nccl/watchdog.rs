//! Holds each collective to its deadline, and aborts the communicator when the job fails.
//!
//! A CUDA call can block behind a collective that is stuck, so the thread that aborts makes none
//! before it does. A second thread asks which collectives have finished.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use burn_ddp_launch::internal::lock;

use super::communicator::CLOSE_GRACE;
use super::shared::Shared;

const WATCH_EVERY: Duration = Duration::from_millis(20);
/// How long NCCL's own error waits for the control plane to name the rank. One that is leaving
/// closes its connections before it says goodbye.
const NAMING_GRACE: Duration = CLOSE_GRACE.saturating_add(Duration::from_secs(1));

/// Runs until the job fails, or the group is closing and nothing is in flight.
pub(super) fn run(shared: Arc<Shared>) {
    let _ = shared.cuda.bind_to_thread();
    let own = shared.clone();
    let reaper = std::thread::spawn(move || reap(&own));
    if watch(&shared) {
        shared.communicator.close();
    } else {
        shared.communicator.abort();
    }
    let _ = reaper.join();
}

/// Whether the group ended well.
fn watch(shared: &Shared) -> bool {
    let (session, mut broken_since) = (shared.session(), None);
    loop {
        let oldest = lock(&shared.in_flight).front().map(|(call, _)| call.clone());
        if oldest.as_ref().map_or(session.check(), |call| session.watch(call)).is_err() {
            return false;
        }
        if oldest.is_none() && shared.closing.load(Relaxed) {
            return true;
        }
        // A peer that has finished and left closes its connections, which is no error unless a
        // collective needs it.
        if let (Some(_), Err(error)) = (oldest, shared.communicator.poll()) {
            if broken_since.get_or_insert_with(Instant::now).elapsed() > NAMING_GRACE {
                session.abort(error);
                return false;
            }
        } else {
            broken_since = None;
        }
        std::thread::sleep(WATCH_EVERY);
    }
}

/// Forgets finished collectives. No CUDA call is made under the lock.
fn reap(shared: &Shared) {
    let _ = shared.cuda.bind_to_thread();
    while !shared.communicator.has_ended() {
        let oldest = lock(&shared.in_flight).front().map(|(_, done)| done.clone());
        if oldest.as_ref().is_some_and(|done| done.is_complete()) {
            lock(&shared.in_flight).pop_front();
        } else {
            std::thread::sleep(WATCH_EVERY);
        }
    }
}
