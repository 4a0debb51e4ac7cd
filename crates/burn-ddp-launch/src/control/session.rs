//! One rank's membership of a job, or of a group within it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::join::{self, Admission, Servers, Timeouts};
use super::link::Head;
use super::log::{Log, Mark};
use super::message::{BEAT, Complaint, Departure, GroupId, ToHub, Traffic, WHOLE_JOB};
use super::plane::{HUB_WAIT, Plane, PlaneState, STRAGGLING};
use super::tree::{Merger, Own, Part, Place};
use crate::gate::Gate;
use crate::job::{Job, StoreHost};
use crate::notices::Notices;
use crate::{Fault, LaunchError, lock, open_files, orphan};

/// How long calls that nobody waited for may hold up a rank that is leaving.
const DRAIN: Duration = Duration::from_secs(2);
const CONNECT_ATTEMPTS: usize = 4;

/// One collective call. All ranks of a group must make the same calls in the same order.
#[derive(Debug, Clone)]
pub struct Call {
    /// Its position among this rank's calls in the group, from 1.
    pub number: u64,
    /// Its kind, size and dtype, as errors show them.
    pub description: String,
    /// By the session's clock.
    started: Duration,
    limit: Duration,
}

/// What lasts until this rank has left all its groups.
struct Membership {
    plane: Arc<Plane>,
    has_suspect: AtomicBool,
    _gate: Gate,
    /// Rank 0's servers, until it says goodbye.
    servers: Mutex<Option<Servers>>,
}

/// A rank's membership of a group. Dropping it says goodbye. Faults name ranks as the whole job does.
pub struct Session {
    job: Arc<Membership>,
    group: GroupId,
    /// The members' ranks in the whole job, in ascending order.
    members: Vec<usize>,
    place: Place,
}

impl Session {
    /// Connects to rank 0. The first exchange then waits for the other ranks.
    pub fn join(job: &Job, timeouts: Timeouts) -> Result<Self, LaunchError> {
        if let StoreHost::OurLauncher { pid, .. } = job.store {
            orphan::watch_launcher(pid);
        }
        if let Some(notices) = Notices::of_job(job) {
            notices.record_presence(job.rank, timeouts.heartbeat);
        }
        let traffic = Traffic::default();
        let (Admission { stream, inbox, hub_host, secret, door }, servers) =
            join::join(job, timeouts, &traffic)?;
        let plane = Arc::new(Plane::new(job, stream, secret, traffic));
        let [listener, beater, parent] = [(); 3].map(|()| plane.clone());
        let gate = door.open(&plane.secret, move |stream| parent.serve_child(stream));
        let membership =
            Membership { plane, has_suspect: false.into(), _gate: gate, servers: Some(servers).into() };
        let session = Self::enter(Arc::new(membership), WHOLE_JOB, (0..job.world_size).collect());
        crate::threads::spawn(move || listener.listen(inbox, &hub_host, timeouts.heartbeat));
        crate::threads::spawn(move || beater.beat());
        Ok(session)
    }

    /// The group of these `ranks` of this one, which ascend and include this rank. They must all ask for it
    /// after the same call.
    pub fn split(&self, ranks: &[usize]) -> Self {
        let members: Vec<_> = ranks.iter().map(|rank| self.members[*rank]).collect();
        let mut hasher = DefaultHasher::new();
        let mut state = self.plane().state();
        (self.group, state.logs.get(&self.group).map(|log| log.mark().calls), &members).hash(&mut hasher);
        state.has_split = true;
        drop(state);
        Self::enter(self.job.clone(), hasher.finish(), members)
    }

    fn enter(job: Arc<Membership>, group: GroupId, members: Vec<usize>) -> Self {
        let position = members.binary_search(&job.plane.job.rank).expect("a rank is in its group");
        job.plane.state().logs.insert(group, Log::default());
        Self { job, group, place: Place::of(position, &members), members }
    }

    /// What tells this group from the job's others.
    pub fn group_id(&self) -> u64 {
        self.group
    }

    /// The rank in the whole job of this group's `rank`.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.members[rank]
    }

    /// The bytes that this process has sent and received on the control plane, with the hub's on rank 0.
    pub fn traffic(&self) -> u64 {
        self.plane().traffic.total()
    }

    /// Logs a call whose data travels elsewhere. It is overdue after `limit`.
    pub fn begin(&self, description: String, limit: Duration) -> Call {
        self.log(description, limit).0
    }

    /// Logs a call and contributes `value` to it. Only a group's first waits, for a connection.
    pub fn post(&self, description: String, value: Vec<u8>, merger: Merger, limit: Duration) -> Call {
        let (call, mark) = self.log(description, limit);
        // A fault here is not lost, because `collect` returns it.
        if self.place.parent.is_none_or(|parent| self.reach(parent, &call).is_ok()) {
            let part = Part { rank: self.plane().job.rank, mark, value };
            self.plane()
                .contribute((self.group, call.number), Own { part, merger, place: self.place.clone() });
        }
        call
    }

    /// Logs a call that sends `value` to the rank `distance` further on, round the group. Its result is the value
    /// that comes so.
    pub fn ring_shift(&self, description: String, value: &[u8], distance: usize, limit: Duration) -> Call {
        let call = self.begin(description, limit);
        let size = self.members.len();
        let own = self.plane().job.rank;
        let position = self.members.partition_point(|rank| *rank < own);
        let [to, from] =
            [distance, size - distance % size].map(|step| self.members[(position + step) % size]);
        // The higher of two ranks makes their connection.
        let connected =
            [to, from].into_iter().filter(|peer| *peer < own).try_for_each(|peer| self.reach(peer, &call));
        if connected.and_then(|()| self.wait_for(&call, |state| state.links.get(&to).map(drop))).is_ok() {
            self.plane().send(to, &Head::Across((self.group, call.number)), value);
        }
        call
    }

    /// Waits for the merged value of a posted call. All earlier calls have then matched.
    pub fn collect(&self, call: &Call) -> Result<Vec<u8>, Fault> {
        let plane = self.plane();
        let id = (self.group, call.number);
        let is_ready = |state: &PlaneState| state.results.contains_key(&id);
        let outcome = self.wait_for(call, |state| is_ready(state).then_some(()));
        // After a fault, other ranks may already have had the result. This rank then waits for it too, as long as it
        // can still arrive.
        let is_lost =
            |state: &PlaneState| !plane.has_parent(state) || self.deserter(state, call.number).is_some();
        let result = plane.wait(STRAGGLING, |state| is_ready(state) || is_lost(state)).results.remove(&id);
        result.ok_or_else(|| outcome.expect_err("a call is collected once"))
    }

    /// Whether an unfinished `call` can still finish. Transports ask this while they wait.
    pub fn watch(&self, call: &Call) -> Result<(), Fault> {
        self.check()?;
        let plane = self.plane();
        let Call { number, description, .. } = call;
        let deserter = self.deserter(&plane.state(), *number).cloned();
        if let Some(Departure { rank, last_call, .. }) = deserter {
            let fault = plane.fail(Fault::Left { rank, call: format!("{description} #{number}"), last_call });
            // Ranks that wait for this one in another group cannot find that out for themselves.
            if plane.state().has_split {
                plane.say(&ToHub::Failed(fault.clone()));
            }
            return Err(fault);
        }
        if plane.now() - call.started <= call.limit {
            return Ok(());
        }
        let seconds = call.limit.as_secs_f64();
        let overdue = Complaint::Overdue { number: *number, call: description.clone(), seconds };
        plane.say(&ToHub::Complaint(self.group, overdue));
        let report = format!("{description} #{number} did not finish within {seconds} s");
        Err(plane.hubs_view_or(Fault::Timeout { missing: Vec::new(), report }))
    }

    /// The job's fault, if it has failed. A failed job stays failed.
    pub fn check(&self) -> Result<(), Fault> {
        self.plane().state().fault.clone().map_or(Ok(()), Err)
    }

    /// Reports that a rank is making another call than `call`.
    pub fn mismatch(&self, call: &Call, peer: Option<usize>) -> Fault {
        let who = peer.map_or("another rank".into(), |peer| format!("rank {}", self.members[peer]));
        let report = format!("{who} is not calling {} #{}", call.description, call.number);
        self.plane().report_mismatch(self.group, report.clone());
        self.plane().hubs_view_or(Fault::Mismatch { report })
    }

    /// Fails the job on every rank.
    pub fn abort(&self, reason: String) -> Fault {
        let fault = Fault::Aborted { rank: self.plane().job.rank, reason };
        self.plane().say(&ToHub::Failed(fault.clone()));
        self.plane().hubs_view_or(fault)
    }

    /// Tells the group's other ranks that this one will make no more calls. Doing so again does nothing.
    pub fn leave(&self) {
        let plane = self.plane();
        let first_unanswered = |state: &PlaneState| {
            state.unanswered.keys().filter(|(group, _)| *group == self.group).map(|(_, number)| *number).min()
        };
        // Others' values pass through this rank, unless it is a leaf.
        let is_leaf = self.place.children.is_empty();
        let is_needed = |state: &PlaneState| if is_leaf { None } else { first_unanswered(state) };
        let mut state = plane.wait(DRAIN, |state| {
            !state.logs.contains_key(&self.group)
                || is_needed(state).is_none_or(|number| self.is_doomed(state, number))
        });
        let Some(log) = state.logs.remove(&self.group) else { return };
        let calls = is_needed(&state).map_or(log.mark().calls, |number| number - 1);
        drop(state);
        let departure = Departure { calls, rank: plane.job.rank, last_call: log.last().unwrap_or_default() };
        plane.say(&ToHub::Left(self.group, departure));
    }

    /// Leaves the job now, although another thread may keep a session until the process has ended.
    pub fn leave_job(&self) {
        self.leave();
        self.job.say_goodbye();
    }

    /// All ranks are about to return an error of `rank`. If they make no other call, the launcher names it.
    pub fn suspect(&self, rank: usize, reason: &str) {
        if self.place.parent.is_none()
            && let Some(notices) = Notices::of_job(&self.plane().job)
        {
            notices.set_suspect(Some((self.members[rank], reason)));
            self.job.has_suspect.store(true, Relaxed);
        }
    }

    /// Asks the launcher to give the survivors of a fault this long to exit.
    pub fn ask_for_grace(&self, grace: Duration) {
        Notices::of_job(&self.plane().job).iter().for_each(|notices| notices.set_grace(grace));
    }

    fn plane(&self) -> &Arc<Plane> {
        &self.job.plane
    }

    fn log(&self, description: String, limit: Duration) -> (Call, Mark) {
        if self.job.has_suspect.swap(false, Relaxed)
            && let Some(notices) = Notices::of_job(&self.plane().job)
        {
            notices.set_suspect(None);
        }
        let mark = self.plane().state().logs.entry(self.group).or_default().push(description.clone());
        (Call { number: mark.calls, description, started: self.plane().now(), limit }, mark)
    }

    /// Connects to `parent`, once it has arrived.
    fn reach(&self, parent: usize, call: &Call) -> Result<(), Fault> {
        let plane = self.plane();
        if plane.state().addresses.contains_key(&parent) {
            return Ok(());
        }
        plane.say(&ToHub::WhereIs(parent));
        let (host, port) = self.wait_for(call, |state| state.addresses.get(&parent).cloned())?;
        let mut attempts = 0;
        while let Err(error) = plane.connect_to_parent(parent, &host, port) {
            // If the parent is dead, the hub is about to say so.
            drop(plane.wait(BEAT, |state| self.is_doomed(state, call.number)));
            self.watch(call)?;
            attempts += 1;
            if attempts == CONNECT_ATTEMPTS {
                let error = open_files::explain(&error);
                return Err(
                    self.abort(format!("it cannot connect to rank {parent} at {host}, port {port}: {error}"))
                );
            }
        }
        Ok(())
    }

    /// Waits until `find` gives something, for as long as `call` can still finish.
    fn wait_for<T>(&self, call: &Call, find: impl Fn(&PlaneState) -> Option<T>) -> Result<T, Fault> {
        loop {
            let is_over = |state: &PlaneState| find(state).is_some() || self.is_doomed(state, call.number);
            if let Some(found) = find(&self.plane().wait(BEAT, is_over)) {
                return Ok(found);
            }
            self.watch(call)?;
        }
    }

    fn deserter<'a>(&self, state: &'a PlaneState, number: u64) -> Option<&'a Departure> {
        state.departures.get(&self.group).filter(|departure| departure.calls < number)
    }

    fn is_doomed(&self, state: &PlaneState, number: u64) -> bool {
        state.fault.is_some() || self.deserter(state, number).is_some()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.say_goodbye();
    }
}

impl Membership {
    /// Groups without rank 0 can go on after it has finished, and they need its hub.
    fn say_goodbye(&self) {
        let Some(servers) = lock(&self.servers).take() else { return };
        let hub_stays = self.plane.state().has_split;
        self.plane.say(&ToHub::Bye { hub_stays });
        drop(self.plane.wait(HUB_WAIT, |state| state.has_hung_up));
        self.plane.hang_up();
        self.plane.close_links();
        if hub_stays {
            servers.wait_for_all();
        }
    }
}
