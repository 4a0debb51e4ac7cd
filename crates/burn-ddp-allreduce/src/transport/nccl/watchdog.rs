//! Holds each collective to its deadline, and frees the GPU when the job fails.
//!
//! A CUDA call can block behind a collective that is stuck, so the watchdog's own thread makes none. A second
//! one asks which collectives have finished.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use burn_ddp_launch::Fault;
use burn_ddp_launch::internal::{exit_at_once, lock, say, spawn};

use super::shared::Shared;
use crate::transport::aside;

const WATCH_EVERY: Duration = Duration::from_millis(20);
/// How long NCCL's own error waits for the control plane to name the rank that caused it.
const NAMING_GRACE: Duration = Duration::from_secs(2);
/// With the above, this is under the 10 s in which a failed job must end.
const ABORT_GRACE: Duration = Duration::from_secs(6);

/// Runs until the job fails, or the group is closing and nothing is in flight.
pub(super) fn run(shared: Arc<Shared>) {
    let own = shared.clone();
    spawn(move || reap(&own));
    let Err(fault) = watch(&shared) else {
        // Peers must learn that this rank has left before they see NCCL's connections close.
        shared.session().leave();
        return shared.communicator.close();
    };
    if !free_the_gpu(&shared) {
        // The program is waiting for the GPU, or soon will be, and no error can reach it there.
        say::error(format!("{fault}\nNCCL did not let go of the GPU, so this rank exits"));
        exit_at_once(1);
    }
}

fn watch(shared: &Shared) -> Result<(), Fault> {
    let session = shared.session();
    let mut broken_since = None;
    loop {
        let oldest = lock(&shared.in_flight).first_key_value().map(|(_, (call, _))| call.clone());
        oldest.as_ref().map_or(session.check(), |call| session.watch(call))?;
        if oldest.is_none() && shared.closing.load(Relaxed) {
            return Ok(());
        }
        // A peer that has finished and left closes its connections, which is no error unless a
        // collective needs it.
        match oldest.map_or(Ok(()), |_| shared.communicator.poll()) {
            Err(error) if broken_since.get_or_insert_with(Instant::now).elapsed() > NAMING_GRACE => {
                return Err(session.abort(error));
            }
            Err(_) => {}
            Ok(()) => broken_since = None,
        }
        std::thread::sleep(WATCH_EVERY);
    }
}

/// Aborts the communicator, and returns whether its stream became idle in time.
fn free_the_gpu(shared: &Arc<Shared>) -> bool {
    let start = Instant::now();
    let own = shared.clone();
    let drain = move || {
        let _ = own.gpu.bind();
        let events: Vec<_> = lock(&own.in_flight).values().filter_map(|(_, done)| done.clone()).collect();
        while events.iter().any(|done| done.is_complete() == Ok(false)) {
            std::thread::sleep(WATCH_EVERY);
        }
    };
    shared.communicator.abort(ABORT_GRACE)
        && aside(drain).recv_timeout(ABORT_GRACE.saturating_sub(start.elapsed())).is_ok()
}

/// Forgets finished collectives, and fails the job if the GPU has. No CUDA call is made under the lock.
fn reap(shared: &Shared) {
    let _ = shared.gpu.bind();
    while !shared.communicator.has_ended() {
        let oldest =
            lock(&shared.in_flight).first_key_value().map(|(number, (_, done))| (*number, done.clone()));
        match oldest.and_then(|(number, done)| Some((number, done?.is_complete()))) {
            Some((number, Ok(true))) => drop(lock(&shared.in_flight).remove(&number)),
            Some((_, Err(error))) => {
                return shared.require(Err(format!("a kernel failed on its GPU: {error}")));
            }
            _ => std::thread::sleep(WATCH_EVERY),
        }
    }
}
