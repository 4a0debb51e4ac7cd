//! What all the groups of one process share: its connection to the hub, and what it has heard.

use std::collections::{BTreeMap, HashMap};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use super::link::Link;
use super::log::Log;
use super::message::{self, BEAT, Complaint, Departure, FromHub, GroupId, Inbox, ToHub, Traffic};
use super::tree::{CallId, Merges};
use crate::job::Job;
use crate::notices::Notices;
use crate::stopwatch::Stopwatch;
use crate::{Fault, lock};

/// How long a rank waits for the hub to explain a problem, before it reports what it has seen itself.
pub(super) const HUB_WAIT: Duration = Duration::from_secs(3);
/// How long after a fault a result may still be on its way down a tree.
pub(super) const STRAGGLING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct PlaneState {
    pub(super) fault: Option<Fault>,
    /// The hub will say no more.
    pub(super) has_hung_up: bool,
    pub(super) has_split: bool,
    /// The call log of each group that this rank is in.
    pub(super) logs: HashMap<GroupId, Log>,
    /// For each group, the rank that left it after the fewest calls.
    pub(super) departures: HashMap<GroupId, Departure>,
    /// The hosts and ports of parents.
    pub(super) addresses: HashMap<usize, (String, u16)>,
    /// The open links, by the peer's rank. A parent always has a lower rank than its children.
    pub(super) links: BTreeMap<usize, Arc<Link>>,
    pub(super) merges: Merges,
    /// Posted calls without a result, and the children that it must be passed to.
    pub(super) unanswered: HashMap<CallId, Vec<usize>>,
    pub(super) results: HashMap<CallId, Vec<u8>>,
}

pub(super) struct Plane {
    pub(super) job: Job,
    pub(super) secret: String,
    pub(super) traffic: Traffic,
    hub: Mutex<TcpStream>,
    state: Mutex<PlaneState>,
    news: Condvar,
    /// A job that is suspended as a whole misses no deadline.
    clock: Mutex<Stopwatch>,
}

impl Plane {
    pub(super) fn new(job: &Job, hub: TcpStream, secret: String, traffic: Traffic) -> Self {
        let hub = Mutex::new(hub);
        let clock = Mutex::new(Stopwatch::start());
        Self { job: job.clone(), secret, traffic, hub, state: Mutex::default(), news: Condvar::new(), clock }
    }

    pub(super) fn now(&self) -> Duration {
        lock(&self.clock).elapsed()
    }

    pub(super) fn state(&self) -> MutexGuard<'_, PlaneState> {
        lock(&self.state)
    }

    /// Changes the state, and wakes those who wait for that.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut PlaneState) -> T) -> T {
        let result = change(&mut self.state());
        self.news.notify_all();
        result
    }

    pub(super) fn wait(
        &self,
        limit: Duration,
        done: impl Fn(&PlaneState) -> bool,
    ) -> MutexGuard<'_, PlaneState> {
        let waited = self.news.wait_timeout_while(self.state(), limit, |state| !done(state));
        waited.unwrap_or_else(|poison| poison.into_inner()).0
    }

    /// A failed write shows as a lost connection on the listening thread.
    pub(super) fn say(&self, message: &ToHub) {
        let _ = message::write(&lock(&self.hub), &message::frame(message), &self.traffic);
    }

    pub(super) fn report_mismatch(&self, group: GroupId, report: String) {
        self.say(&ToHub::Complaint(group, Complaint::Mismatch(report)));
    }

    /// Keeps the first fault and returns it. This is for one that the hub has not announced.
    pub(super) fn fail(&self, fault: Fault) -> Fault {
        self.change(|state| {
            if state.fault.is_none()
                && let Some(notices) = Notices::of_job(&self.job)
            {
                // Under the lock, so that the launcher knows the cause before this rank can exit.
                notices.record_fault(&fault);
            }
            state.fault.get_or_insert(fault).clone()
        })
    }

    pub(super) fn hubs_view_or(&self, own_view: Fault) -> Fault {
        drop(self.wait(HUB_WAIT, |state| state.has_hung_up));
        self.fail(own_view)
    }

    /// Whether a result can still come down to this rank.
    pub(super) fn has_parent(&self, state: &PlaneState) -> bool {
        state.links.range(..self.job.rank).next().is_some()
    }

    pub(super) fn close_links(&self) {
        self.state().links.values().for_each(|link| link.close());
    }

    pub(super) fn hang_up(&self) {
        self.change(|state| state.has_hung_up = true);
        let _ = lock(&self.hub).shutdown(Shutdown::Both);
    }

    pub(super) fn beat(&self) {
        while !self.state().has_hung_up {
            let marks = self.state().logs.iter().map(|(group, log)| (*group, log.mark())).collect();
            self.say(&ToHub::Beat(marks));
            self.now();
            std::thread::sleep(BEAT);
        }
    }

    pub(super) fn listen(&self, mut inbox: Inbox, hub_host: &str, patience: Duration) {
        loop {
            match inbox.receive(&self.traffic) {
                Ok(FromHub::Bye) => return self.hang_up(),
                Ok(FromHub::Failed(fault)) => {
                    self.change(|state| state.fault = state.fault.take().or(Some(fault)));
                    break;
                }
                Ok(news) => self.hear(news, hub_host),
                Err(_) if self.state().has_hung_up => return,
                Err(error) => {
                    self.fail(message::lost(0, &error, patience));
                    break;
                }
            }
        }
        self.hang_up();
        // Links close from the root downward, so that results that are still on their way arrive first.
        drop(self.wait(STRAGGLING, |state| !self.has_parent(state)));
        self.close_links();
    }

    fn hear(&self, news: FromHub, hub_host: &str) {
        match news {
            FromHub::Beat(last_marks) => {
                for (group, theirs) in last_marks {
                    if self.state().logs.get(&group).is_some_and(|log| log.contradicts(theirs)) {
                        self.report_mismatch(
                            group,
                            format!("ranks made different collective calls by #{}", theirs.calls),
                        );
                    }
                }
            }
            FromHub::IsAt { rank, ip, port } => {
                let host = ip.map_or_else(|| hub_host.to_owned(), |ip| ip.to_string());
                self.change(|state| state.addresses.insert(rank, (host, port)));
            }
            FromHub::ShowLog(group) => {
                let log = self.state().logs.get(&group).cloned();
                self.say(&ToHub::Log(log));
            }
            FromHub::Left(group, departure) => {
                drop(self.change(|state| state.departures.insert(group, departure)))
            }
            FromHub::Admitted
            | FromHub::Refused { .. }
            | FromHub::Occupied { .. }
            | FromHub::Failed(_)
            | FromHub::Bye => {}
        }
    }
}
