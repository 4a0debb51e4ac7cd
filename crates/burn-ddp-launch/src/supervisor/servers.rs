//! What a launcher serves: a store for its own ranks, which on machine 0 is the job's and also has the roster.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Launch;
use super::report::{Launcher, Reply, Report};
use super::roster::Roster;
use crate::gate::{self, Door};
use crate::job::Meeting;
use crate::notices::News;
use crate::owner::{self, Owner};
use crate::stopwatch::Stopwatch;
use crate::store::{Keys, server::StoreServer};
use crate::{LaunchError, lock};

const POLL: Duration = Duration::from_millis(10);

/// Dropping it waits until the other machines have heard that the job has ended.
pub(super) struct Servers {
    pub(super) keys: Keys,
    store: StoreServer,
    roster: Option<Arc<Mutex<(Roster, Stopwatch)>>>,
}

impl Servers {
    pub(super) fn open(launch: &Launch, launcher: &Launcher, meeting: &Meeting) -> Result<Self, LaunchError> {
        if launch.node_rank > 0 {
            let keys = Keys::default();
            let store = StoreServer::of_keys(Door::bind(true, 0)?, &meeting.secret, keys.clone());
            return Ok(Self { keys, store, roster: None });
        }
        let door = match Door::bind(launch.nodes == 1, meeting.port) {
            // A job on one machine has a secret of its own, which the holder would turn away.
            Err(error) if launch.nodes > 1 => return Err(owner::name_holder(error, meeting)),
            outcome => outcome?,
        };
        let keys = Owner::new(launcher.id.clone(), &launch.command).keys();
        let roster = Arc::new(Mutex::new((Roster::new(launch, launcher.clone()), Stopwatch::start())));
        let shared = (roster.clone(), keys.clone());
        let store = StoreServer::answering(door, &meeting.secret, keys.clone(), move |report| {
            let Ok(report) = postcard::from_bytes(report) else { return Vec::new() };
            postcard::to_stdvec(&answer(&shared.0, &shared.1, report)).expect("plain data")
        });
        Ok(Self { keys, store, roster: Some(roster) })
    }

    pub(super) fn port(&self) -> u16 {
        self.store.port()
    }
}

fn answer(roster: &Mutex<(Roster, Stopwatch)>, keys: &Keys, report: Report) -> Reply {
    let (roster, clock) = &mut *lock(roster);
    let now = clock.elapsed();
    if let Some(reason) = gate::overdue_refusal() {
        roster.note_wrong_secret(reason, now);
    }
    // The hub writes a fault here before any rank hears of it, so this machine's ranks know best.
    let own = report.attempt.map(|attempt| News::from_ranks(keys, attempt)).unwrap_or_default();
    let mut reply = roster.answer(report, now);
    if let Reply::Admitted(status) = &mut reply {
        status.news = own.or(std::mem::take(&mut status.news));
    }
    reply
}

impl Drop for Servers {
    fn drop(&mut self) {
        let is_needed = |roster: &Arc<Mutex<(Roster, Stopwatch)>>| {
            let (roster, clock) = &mut *lock(roster);
            roster.has_listeners(clock.elapsed())
        };
        while self.roster.as_ref().is_some_and(is_needed) {
            std::thread::sleep(POLL);
        }
    }
}
