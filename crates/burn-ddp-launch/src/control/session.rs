//! One rank's end of the control plane.

use std::collections::HashMap;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use super::join::{self, Servers, Timeouts};
use super::message::{self, BEAT, FromHub, Inbox, ToHub};
use crate::job::{Job, StoreHost};
use crate::notices::Notices;
use crate::stopwatch::Stopwatch;
use crate::{Fault, LaunchError, lock, orphan};

/// How long a rank waits for the hub's view of a problem before it settles for its own.
const HUB_WAIT: Duration = Duration::from_secs(3);

/// One collective call. All ranks must make the same calls in the same order.
#[derive(Debug, Clone)]
pub struct Call {
    /// Its position among this rank's calls, from 1.
    pub number: u64,
    /// Its kind, size and dtype, as errors show them.
    pub description: String,
    /// By the session's clock.
    started: Duration,
    limit: Duration,
}

struct Outbox {
    stream: TcpStream,
    calls: u64,
    unsent: Vec<String>,
}

impl Outbox {
    /// A failed write shows as a lost connection on the reading thread.
    fn flush(&mut self, value: Option<Vec<u8>>) {
        let new = std::mem::take(&mut self.unsent);
        let _ = message::send(&self.stream, &ToHub::Calls { new, value });
    }

    fn say(&mut self, message: &ToHub) {
        self.flush(None);
        let _ = message::send(&self.stream, message);
    }

    fn log(&mut self, description: String, started: Duration, limit: Duration) -> Call {
        self.calls += 1;
        self.unsent.push(description.clone());
        Call { number: self.calls, description, started, limit }
    }
}

#[derive(Default)]
struct Heard {
    fault: Option<Fault>,
    gathered: HashMap<u64, Vec<Vec<u8>>>,
    /// The rank that left after the fewest calls: their number, the rank, and its last call.
    left: Option<(u64, usize, String)>,
    hung_up: bool,
}

struct Shared {
    job: Job,
    outbox: Mutex<Outbox>,
    heard: Mutex<Heard>,
    news: Condvar,
    /// A job that is suspended as a whole misses no deadline.
    clock: Mutex<Stopwatch>,
}

/// A rank's membership of a job. Dropping it says goodbye.
pub struct Session {
    shared: Arc<Shared>,
    has_suspect: AtomicBool,
    _servers: Servers,
}

impl Session {
    /// Connects to rank 0. The first exchange then waits for the other ranks.
    pub fn join(job: &Job, timeouts: Timeouts) -> Result<Self, LaunchError> {
        if let StoreHost::OurLauncher { pid, .. } = job.store {
            orphan::watch_launcher(pid);
        }
        if let Some(mut notices) = Notices::of_job(job) {
            notices.record_presence(job.rank, timeouts.heartbeat);
        }
        let (stream, inbox, servers) = join::join(job, timeouts)?;
        let shared = Arc::new(Shared {
            job: job.clone(),
            outbox: Mutex::new(Outbox { stream, calls: 0, unsent: Vec::new() }),
            heard: Mutex::default(),
            news: Condvar::new(),
            clock: Mutex::new(Stopwatch::start()),
        });
        let (listener, beater) = (shared.clone(), shared.clone());
        std::thread::spawn(move || listener.listen(inbox, timeouts.heartbeat));
        std::thread::spawn(move || {
            while !lock(&beater.heard).hung_up {
                lock(&beater.outbox).flush(None);
                beater.now();
                std::thread::sleep(BEAT);
            }
        });
        Ok(Self { shared, has_suspect: false.into(), _servers: servers })
    }

    /// Logs a call whose data travels elsewhere. It is overdue after `limit`.
    pub fn begin(&self, description: String, limit: Duration) -> Call {
        self.clear_suspect();
        lock(&self.shared.outbox).log(description, self.shared.now(), limit)
    }

    /// Logs a call and contributes `value` to it, without waiting.
    pub fn post(&self, description: String, value: Vec<u8>, limit: Duration) -> Call {
        self.clear_suspect();
        let mut outbox = lock(&self.shared.outbox);
        let call = outbox.log(description, self.shared.now(), limit);
        outbox.flush(Some(value));
        call
    }

    /// Waits for every rank's value for a posted call. All earlier calls have then matched.
    pub fn collect(&self, call: &Call) -> Result<Vec<Vec<u8>>, Fault> {
        loop {
            let ready = |heard: &Heard| heard.gathered.contains_key(&call.number);
            let doomed = |heard: &Heard| heard.fault.is_some() || Self::deserter(heard, call).is_some();
            let mut heard = self.shared.wait(BEAT, |heard| ready(heard) || doomed(heard));
            if let Some(values) = heard.gathered.remove(&call.number) {
                return Ok(values);
            }
            drop(heard);
            if let Err(fault) = self.watch(call) {
                // The values may have come in just ahead of the fault.
                return lock(&self.shared.heard).gathered.remove(&call.number).ok_or(fault);
            }
        }
    }

    /// Whether an unfinished `call` can still finish. Transports ask this while they wait.
    pub fn watch(&self, call: &Call) -> Result<(), Fault> {
        self.check()?;
        let deserter = Self::deserter(&lock(&self.shared.heard), call);
        if let Some(fault) = deserter {
            return Err(self.shared.fail(fault));
        }
        if self.shared.now() - call.started <= call.limit {
            return Ok(());
        }
        let (number, seconds) = (call.number, call.limit.as_secs_f64());
        let report = format!("{} #{number} did not finish within {seconds} s", call.description);
        let overdue = ToHub::Overdue { number, call: call.description.clone(), seconds };
        lock(&self.shared.outbox).say(&overdue);
        Err(self.hubs_view_or(Fault::Timeout { missing: Vec::new(), report }))
    }

    /// The job's fault, if it has failed. A failed job stays failed.
    pub fn check(&self) -> Result<(), Fault> {
        lock(&self.shared.heard).fault.clone().map_or(Ok(()), Err)
    }

    /// Reports that `peer` is making another call than `call`.
    pub fn mismatch(&self, call: &Call, peer: usize) -> Fault {
        lock(&self.shared.outbox).flush(None);
        let report = format!("rank {peer} is not calling {} #{}", call.description, call.number);
        self.hubs_view_or(Fault::Mismatch { report })
    }

    /// Fails the job on every rank.
    pub fn abort(&self, reason: String) -> Fault {
        lock(&self.shared.outbox).say(&ToHub::Abort(reason.clone()));
        self.hubs_view_or(Fault::Aborted { rank: self.shared.job.rank, reason })
    }

    /// Says goodbye, and returns once the other ranks have been told. Doing so again does nothing.
    pub fn leave(&self) {
        lock(&self.shared.outbox).say(&ToHub::Bye);
        drop(self.shared.wait(HUB_WAIT, |heard| heard.hung_up));
        let _ = lock(&self.shared.outbox).stream.shutdown(Shutdown::Both);
    }

    /// All ranks are about to return an error of `rank`. If they make no other call, the launcher names it.
    pub fn suspect(&self, rank: usize, reason: &str) {
        if let Some(mut notices) = Notices::of_job(&self.shared.job).filter(|_| self.shared.job.rank == 0) {
            notices.set_suspect(Some((rank, reason)));
            self.has_suspect.store(true, Relaxed);
        }
    }

    fn clear_suspect(&self) {
        if self.has_suspect.swap(false, Relaxed)
            && let Some(mut notices) = Notices::of_job(&self.shared.job)
        {
            notices.set_suspect(None);
        }
    }

    fn deserter(heard: &Heard, call: &Call) -> Option<Fault> {
        let (_, rank, last_call) = heard.left.clone().filter(|(calls, ..)| *calls < call.number)?;
        Some(Fault::Left { rank, call: format!("{} #{}", call.description, call.number), last_call })
    }

    fn hubs_view_or(&self, own_view: Fault) -> Fault {
        drop(self.shared.wait(HUB_WAIT, |heard| heard.hung_up));
        self.shared.fail(own_view)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Shared {
    fn now(&self) -> Duration {
        lock(&self.clock).elapsed()
    }

    fn wait(&self, limit: Duration, done: impl Fn(&Heard) -> bool) -> MutexGuard<'_, Heard> {
        let waited = self.news.wait_timeout_while(lock(&self.heard), limit, |heard| !done(heard));
        waited.unwrap_or_else(|poison| poison.into_inner()).0
    }

    /// Keeps the first fault and returns it.
    fn fail(&self, fault: Fault) -> Fault {
        let mut heard = lock(&self.heard);
        if heard.fault.is_none()
            && let Some(mut notices) = Notices::of_job(&self.job)
        {
            // Under the lock, so that the launcher knows the cause before this rank can exit.
            notices.record_fault(&fault);
        }
        let fault = heard.fault.get_or_insert(fault).clone();
        self.news.notify_all();
        fault
    }

    fn listen(&self, mut inbox: Inbox, patience: Duration) {
        let fault = loop {
            match inbox.receive() {
                Ok(FromHub::Gathered { number, values }) => {
                    lock(&self.heard).gathered.insert(number, values);
                }
                Ok(FromHub::Left { rank, calls, last_call }) => {
                    let mut heard = lock(&self.heard);
                    heard.left = heard.left.take().into_iter().chain([(calls, rank, last_call)]).min();
                    if rank == 0 || rank == self.job.rank {
                        break None;
                    }
                }
                Ok(FromHub::Failed(fault)) => break Some(fault),
                Ok(_) => continue,
                Err(error) => break Some(message::lost(0, &error, patience)),
            }
            self.news.notify_all();
        };
        if let Some(fault) = fault {
            self.fail(fault);
        }
        lock(&self.heard).hung_up = true;
        self.news.notify_all();
        let _ = lock(&self.outbox).stream.shutdown(Shutdown::Both);
    }
}
