//! A launcher's connection to machine 0's roster. It has a thread of its own, so that a launcher keeps watching its
//! ranks while machine 0 does not answer.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::START_WAIT;
use super::report::{Activity, Launcher, Next, REPORT_EVERY, Reply, Report, Start, Status};
use crate::job::Meeting;
use crate::notices::News;
use crate::owner::Owner;
use crate::reminder::Reminder;
use crate::signals::StopSignal;
use crate::stopwatch::Stopwatch;
use crate::store::client::StoreClient;
use crate::{LaunchError, gate, lock, say};

const REPLY_LIMIT: Duration = Duration::from_secs(2);
/// The longest wait for one report to be delivered.
const FLUSH_LIMIT: Duration = Duration::from_secs(3);
/// Machine 0's launcher is frozen if its system accepts this many connections in a row, and it answers none. With
/// the cable out, none is accepted.
const FROZEN_AFTER: usize = 2;

/// How the last report fared.
#[derive(Clone)]
enum Contact {
    Made,
    /// With the reason. It may come back.
    Lost(String),
    Frozen,
    /// This launcher has no job there, or no longer.
    Closed(LaunchError),
}

struct UplinkState {
    report: Report,
    /// The last answer, and the id of the job that gave it.
    status: Option<(Status, String)>,
    contact: Contact,
    /// Counts the changes to the report that should not wait for its next turn.
    version: u64,
    sent_version: u64,
}

impl UplinkState {
    fn next(&self) -> Option<&Next> {
        self.status.as_ref().map(|(status, _)| &status.next)
    }

    fn is_over(&self) -> bool {
        matches!(self.next(), Some(Next::End(..) | Next::GiveUp(_)))
    }
}

pub(super) enum Turn {
    /// With the job's id.
    Start(Start, String),
    Exit(i32),
}

#[derive(Clone)]
pub(super) struct Uplink {
    shared: Arc<(Mutex<UplinkState>, Condvar)>,
    address: String,
}

impl Uplink {
    pub(super) fn start(meeting: &Meeting, launcher: Launcher) -> Self {
        let report =
            Report { launcher, activity: Activity::Waiting, attempt: None, code: 0, news: News::default() };
        let contact = Contact::Lost("it has not answered yet".into());
        let state = UplinkState { report, status: None, contact, version: 0, sent_version: 0 };
        let uplink = Self { shared: Arc::new((state.into(), Condvar::new())), address: meeting.address() };
        let connection = Connection { meeting: meeting.clone(), store: None, job: None, unanswered: 0 };
        let reporter = uplink.clone();
        crate::threads::spawn(move || reporter.keep_reporting(connection));
        uplink
    }

    /// Waits for an attempt that this launcher is in, or for the job's end.
    pub(super) fn next_turn(&self, signal: &StopSignal) -> Result<Turn, LaunchError> {
        let uplink = self.clone();
        let _reminder = Reminder::start(move || Some(uplink.waiting_for()));
        let mut clock = Stopwatch::start();
        let mut heard_at = Duration::ZERO;
        loop {
            if let Some(signal) = signal.received() {
                return Ok(Turn::Exit(128 + signal));
            }
            let now = clock.elapsed();
            let mut state = self.state();
            if matches!(state.contact, Contact::Made) {
                heard_at = now;
            }
            if let Some(turn) = self.take_turn(&mut state, now - heard_at) {
                return turn;
            }
            drop(self.shared.1.wait_timeout(state, REPORT_EVERY));
        }
    }

    /// `None` while the launcher should wait. It has been out of contact for `silence`.
    fn take_turn(&self, state: &mut UplinkState, silence: Duration) -> Option<Result<Turn, LaunchError>> {
        let Report { attempt, code, launcher: Launcher { node, .. }, .. } = state.report;
        let may_restart = state.status.as_ref().is_none_or(|(status, _)| status.may_restart);
        let error = match (state.status.clone().map(|(status, job)| (status.next, job)), &state.contact) {
            (Some((Next::End(job_code, last), _)), _) => {
                return Some(Ok(Turn::Exit(if last == attempt && code != 0 { code } else { job_code })));
            }
            (Some((Next::GiveUp(reason), _)), _) => {
                return Some(Err(LaunchError::system("gather enough machines", reason)));
            }
            (Some((Next::Start(start), job)), Contact::Made) if Some(start.attempt) > attempt => {
                let report = &mut state.report;
                (report.activity, report.attempt) = (Activity::Running, Some(start.attempt));
                report.news = News::default();
                state.status.iter_mut().for_each(|(status, _)| status.news = News::default());
                return Some(Ok(Turn::Start(start, job)));
            }
            (_, Contact::Closed(error)) => error.clone(),
            (_, Contact::Frozen) if attempt.is_some() || silence > START_WAIT => {
                self.lost("its launcher is frozen")
            }
            (_, Contact::Lost(reason)) if attempt.is_some() && !may_restart && node > 0 => {
                self.lost(format!("{reason}, and the job has no restart left"))
            }
            (_, Contact::Lost(reason)) if silence > START_WAIT => {
                self.lost(format!("{reason}, after trying for {} s", START_WAIT.as_secs()))
            }
            _ => return None,
        };
        if attempt.is_none() {
            return Some(Err(error));
        }
        if code != 0 {
            say::error(error);
        }
        Some(Ok(Turn::Exit(code)))
    }

    /// Adds what this machine has seen of its attempt to the next report.
    pub(super) fn add_news(&self, news: News) {
        let own = &mut self.state().report.news;
        // A suspect can be cleared again, so only a fresh one counts.
        *own = std::mem::take(own).or(News { suspect: None, ..news });
    }

    /// What all machines have seen of this launcher's attempt, as far as it has heard.
    pub(super) fn news(&self) -> News {
        let state = self.state();
        let heard = state.status.as_ref().map(|(status, _)| status.news.clone());
        heard.unwrap_or_default().or(state.report.news.clone())
    }

    pub(super) fn is_in_contact(&self) -> bool {
        let state = self.state();
        matches!(state.contact, Contact::Made) && !state.is_over()
    }

    /// Reports that this launcher's ranks have ended, or that it is leaving.
    pub(super) fn report(&self, activity: Activity, code: i32) {
        let mut state = self.state();
        (state.report.activity, state.report.code) = (activity, code);
        drop(state);
        self.flush();
    }

    /// Reports now, and waits for the answer unless machine 0 is out of reach.
    pub(super) fn flush(&self) {
        let mut state = self.state();
        state.version += 1;
        let version = state.version;
        self.shared.1.notify_all();
        let is_pending =
            |state: &mut UplinkState| state.sent_version < version && matches!(state.contact, Contact::Made);
        drop(self.shared.1.wait_timeout_while(state, FLUSH_LIMIT, is_pending));
    }

    fn keep_reporting(&self, mut connection: Connection) {
        let mut state = self.state();
        loop {
            let (mut report, version) = (state.report.clone(), state.version);
            // Machine 0 stays until every launcher has heard of the end.
            if state.is_over() {
                report.activity = Activity::Leaving;
            }
            drop(state);
            let outcome = connection.exchange(&report);
            state = self.state();
            state.contact = outcome.as_ref().err().cloned().unwrap_or(Contact::Made);
            if let Ok(status) = outcome
                && report.attempt == state.report.attempt
            {
                state.status = Some(status);
            }
            let is_last = report.activity == Activity::Leaving || matches!(state.contact, Contact::Closed(_));
            state.sent_version = if is_last { u64::MAX } else { version };
            self.shared.1.notify_all();
            if is_last {
                return;
            }
            let may_rest = |state: &mut UplinkState| {
                state.version == version && !(state.is_over() && matches!(state.contact, Contact::Made))
            };
            let rested = self.shared.1.wait_timeout_while(state, REPORT_EVERY, may_rest);
            state = rested.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn waiting_for(&self) -> String {
        let state = self.state();
        let machine_0 =
            format!("machine 0 at {}, as --nnodes, --node-rank and --master-addr say", self.address);
        let whom = match (&state.contact, state.next()) {
            (Contact::Made, Some(Next::Wait(whom))) => whom.clone(),
            (Contact::Lost(reason), _) => format!("{machine_0}: {reason}"),
            _ => machine_0,
        };
        format!("machine {} is waiting for {whom}", state.report.launcher.node)
    }

    fn lost(&self, reason: impl Into<String>) -> LaunchError {
        LaunchError::FirstMachineLost { address: self.address.clone(), reason: reason.into() }
    }

    fn state(&self) -> MutexGuard<'_, UplinkState> {
        lock(&self.shared.0)
    }
}

struct Connection {
    meeting: Meeting,
    store: Option<(StoreClient, Owner)>,
    /// The id of the job that has admitted this launcher. It joins no other.
    job: Option<String>,
    /// How many connections in a row were accepted and not answered.
    unanswered: usize,
}

impl Connection {
    fn exchange(&mut self, report: &Report) -> Result<(Status, String), Contact> {
        let is_first_machine = report.launcher.node == 0;
        let (mut store, owner) = match self.store.take() {
            Some(open) => open,
            None => self.open(is_first_machine)?,
        };
        let reply = store.report(&postcard::to_stdvec(report).expect("plain data")).map_err(lost)?;
        let refused = |reason| Contact::Closed(owner.refusal(&self.meeting, reason));
        let outcome = match postcard::from_bytes(&reply) {
            Ok(Reply::Admitted(status)) => Ok((*status, self.job.insert(owner.id.clone()).clone())),
            Ok(Reply::Undecided(reason)) => Err(Contact::Lost(reason)),
            Ok(Reply::Refused(reason)) => Err(refused(reason)),
            Err(_) => Err(refused("this launcher is no part of it".into())),
        };
        if is_first_machine && outcome.is_ok() {
            // Its own roster stays in reach when the cable is out.
            self.meeting = self.meeting.on_loopback(self.meeting.port);
        }
        self.store = Some((store, owner));
        outcome
    }

    fn open(&mut self, is_first_machine: bool) -> Result<(StoreClient, Owner), Contact> {
        let Meeting { host, port, secret } = &self.meeting;
        let address = self.meeting.address();
        let unanswered = std::mem::take(&mut self.unanswered);
        let stream = match gate::connect(host, *port) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused && self.job.is_some() => {
                let reason = "its launcher has ended".into();
                return Err(Contact::Closed(LaunchError::FirstMachineLost { address, reason }));
            }
            outcome => outcome.map_err(lost)?,
        };
        let opened = gate::prove(stream, secret, REPLY_LIMIT)
            .and_then(|stream| StoreClient::over(stream, REPLY_LIMIT))
            .and_then(|mut store| Ok((Owner::of(&mut store)?, store)));
        let closed = |reason| Contact::Closed(LaunchError::Rendezvous { address, reason });
        match opened {
            Ok((Some(owner), _)) if self.job.as_ref().is_some_and(|job| *job != owner.id) => {
                Err(Contact::Closed(owner.refusal(&self.meeting, "this launcher's own job has ended")))
            }
            Ok((Some(owner), store)) => Ok((store, owner)),
            Ok((None, _)) => {
                Err(closed("it has another version of burn-ddp: install the same on all".into()))
            }
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidData) => {
                Err(closed(error.to_string()))
            }
            Err(error) if gate::is_timeout(&error) && !is_first_machine => {
                self.unanswered = unanswered + 1;
                Err(if self.unanswered < FROZEN_AFTER { lost(error) } else { Contact::Frozen })
            }
            Err(error) => Err(lost(error)),
        }
    }
}

fn lost(error: io::Error) -> Contact {
    Contact::Lost(gate::explain(&error))
}
