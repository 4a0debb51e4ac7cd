//! Machine 0's decisions, as pure functions of the launchers' reports and the time: which launcher has each
//! machine's place, when an attempt starts and with whom, and when the job ends.
//!
//! A launcher changes nothing here until it has a place.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use signal_hook::consts::SIGTERM;

use super::report::{Activity, Launcher, Next, Reply, Report, Start, Status};
use super::{Launch, START_WAIT};
use crate::notices::News;

/// A launcher that is silent for this long may be lost.
const LEASE: Duration = Duration::from_secs(3);
/// An attempt takes only launchers that have reported this recently, since a dead one would cost it a restart.
const FRESH: Duration = Duration::from_secs(1);

struct Place {
    launcher: Launcher,
    activity: Activity,
    /// The last attempt that it has started ranks for.
    attempt: Option<usize>,
    heard_at: Duration,
    /// How many of its reports have arrived.
    reports: usize,
    /// When each other launcher first asked for this place, and how many reports had arrived by then.
    claims: HashMap<String, (Duration, usize)>,
}

impl Place {
    fn new(launcher: Launcher, activity: Activity, now: Duration) -> Self {
        Self { launcher, activity, attempt: None, heard_at: now, reports: 0, claims: HashMap::new() }
    }

    fn is_alive(&self, now: Duration) -> bool {
        self.activity != Activity::Leaving && now - self.heard_at < LEASE
    }

    fn is_ready(&self, now: Duration) -> bool {
        self.activity == Activity::Waiting && now - self.heard_at < FRESH
    }
}

struct Attempt {
    start: Start,
    /// The ids of its launchers.
    members: HashSet<String>,
    news: News,
}

enum Stage {
    Gathering { since: Duration },
    Running,
    Over(Next),
}

pub(super) struct Roster {
    launch: Launch,
    places: BTreeMap<usize, Place>,
    attempts: Vec<Attempt>,
    /// The commands that have been in an attempt.
    commands: HashSet<[u8; 32]>,
    stage: Stage,
}

impl Roster {
    /// The roster of machine 0's `launcher`, at time zero.
    pub(super) fn new(launch: &Launch, launcher: Launcher) -> Self {
        Self {
            launch: launch.clone(),
            // It is not ready until its first report, which shows that `--master-addr` leads here.
            places: [(0, Place::new(launcher, Activity::Running, Duration::ZERO))].into(),
            attempts: Vec::new(),
            commands: HashSet::new(),
            stage: Stage::Gathering { since: Duration::ZERO },
        }
    }

    pub(super) fn answer(&mut self, report: Report, now: Duration) -> Reply {
        if let Err(reply) = self.admit(&report.launcher, now) {
            return reply;
        }
        self.record(&report, now);
        if let Stage::Gathering { since } = self.stage {
            self.gather(now - since, now);
        }
        Reply::Admitted(self.status(&report, now).into())
    }

    /// A machine has been turned away for its secret. Once the job has started, that was a stranger.
    pub(super) fn note_wrong_secret(&mut self, reason: String, now: Duration) {
        if self.attempts.is_empty() && self.absent(now).len() > self.launch.nodes - self.launch.min_nodes {
            self.stage = Stage::Over(Next::GiveUp(reason));
        }
    }

    /// Whether a launcher has yet to hear that the job has ended.
    pub(super) fn has_listeners(&self, now: Duration) -> bool {
        matches!(self.stage, Stage::Over(_)) && self.places.range(1..).any(|(_, place)| place.is_alive(now))
    }

    fn admit(&mut self, launcher: &Launcher, now: Duration) -> Result<(), Reply> {
        let node = launcher.node;
        if self.places.get(&node).is_some_and(|place| place.launcher.id == launcher.id) {
            return Ok(());
        }
        // A script may start the next job on this machine while machine 0 is still closing the last.
        if matches!(self.stage, Stage::Over(_)) {
            return Err(Reply::Undecided("the job there is ending".into()));
        }
        self.check_same_job(launcher).map_err(Reply::Refused)?;
        let is_in_use = self.places.get(&node).is_some_and(|place| self.is_running(&place.launcher));
        if let Some(place) = self.places.get_mut(&node) {
            // The holder may have died just now, or be about to come back over a cable that was out. So only what
            // it does after the claim counts.
            let (claimed_at, earlier) =
                *place.claims.entry(launcher.id.clone()).or_insert((now, place.reports));
            // One report proves nothing: TCP delivers a dead launcher's last one once its cable is back.
            let has_answered = place.reports - earlier >= 2;
            let reason = format!("its --node-rank {node} is {}", place.launcher.process);
            if node == 0 || (place.is_alive(now) && has_answered) {
                return Err(Reply::Refused(reason));
            }
            let may_report = place.activity != Activity::Leaving && now - claimed_at < LEASE;
            if is_in_use || may_report || place.is_alive(now) {
                return Err(Reply::Undecided(reason));
            }
        }
        self.places.insert(node, Place::new(launcher.clone(), Activity::Waiting, now));
        Ok(())
    }

    /// The machines that start a job may differ in their arguments, as they do on unlike devices.
    fn check_same_job(&self, launcher: &Launcher) -> Result<(), String> {
        let first = &self.places[&0].launcher;
        if launcher.flags != first.flags {
            return Err(format!("it has {}, and this launcher has {}", first.flags, launcher.flags));
        }
        let is_alike = if self.attempts.is_empty() {
            launcher.program == first.program
        } else {
            self.commands.contains(&launcher.command)
        };
        if is_alike || first.has_job_name {
            return Ok(());
        }
        Err("this launcher has another command (to allow that, give all machines one --rdzv-id)".into())
    }

    fn is_running(&self, launcher: &Launcher) -> bool {
        matches!(self.stage, Stage::Running)
            && self.attempts.last().is_some_and(|attempt| attempt.members.contains(&launcher.id))
    }

    fn record(&mut self, report: &Report, now: Duration) {
        let Report { launcher, activity, .. } = report;
        if let Some(place) = self.places.get_mut(&launcher.node) {
            (place.activity, place.attempt, place.heard_at) = (*activity, report.attempt, now);
            place.reports += 1;
        }
        if let Some(attempt) = report.attempt.and_then(|number| self.attempts.get_mut(number)) {
            attempt.news = attempt.news.clone().or(report.news.clone());
        }
        let last = self.attempts.len().checked_sub(1);
        // A short program can end on machine 0 before another machine has heard of the start.
        let is_behind =
            |place: &Place| place.is_alive(now) && self.is_running(&place.launcher) && place.attempt != last;
        let has_ended_attempt = launcher.node == 0
            && self.is_running(launcher)
            && *activity == Activity::Waiting
            && report.attempt == last
            && !self.places.values().any(is_behind);
        match (launcher.node, activity, &self.stage) {
            (_, _, Stage::Over(_)) => {}
            (0, Activity::Waiting, _) if has_ended_attempt && report.code != 0 && self.may_restart() => {
                self.stage = Stage::Gathering { since: now };
                // A launcher may have died since its last report.
                for (_, place) in self.places.range_mut(1..).filter(|(_, place)| place.is_ready(now)) {
                    place.activity = Activity::Running;
                }
            }
            (0, ..) if has_ended_attempt || *activity == Activity::Leaving => {
                self.stage = Stage::Over(Next::End(report.code, last));
            }
            (1.., _, Stage::Running) if report.attempt != last => self.record_absentee(report),
            _ => {}
        }
    }

    /// Records the report of a launcher that has no ranks in the running attempt.
    fn record_absentee(&mut self, report: &Report) {
        let node = report.launcher.node;
        let is_member = self.is_running(&report.launcher);
        // Only a job that has lost a machine has shown that it can resume on another number of them.
        let was_lost = !is_member && self.attempts.iter().any(|attempt| attempt.start.nodes.contains(&node));
        let Some(Attempt { news, .. }) = self.attempts.last_mut() else { return };
        match report.activity {
            Activity::Waiting if was_lost => news.returned = news.returned.or(Some(node)),
            Activity::Leaving if is_member => {
                news.cause.get_or_insert((None, format!("machine {node} was stopped as the job started")));
                news.stop_signal.get_or_insert(SIGTERM);
            }
            _ => {}
        }
    }

    /// An attempt that ended because a machine was told to stop is no failure.
    fn failures(&self) -> usize {
        self.attempts.iter().filter(|attempt| attempt.news.stop_signal.is_none()).count()
    }

    /// Whether the job continues if its last attempt does not finish.
    fn may_restart(&self) -> bool {
        match self.attempts.last().and_then(|attempt| attempt.news.stop_signal) {
            Some(_) => self.launch.min_nodes < self.launch.nodes,
            None => self.failures() <= self.launch.max_restarts,
        }
    }

    fn absent(&self, now: Duration) -> Vec<usize> {
        let is_absent = |node: &usize| !self.places.get(node).is_some_and(|place| place.is_ready(now));
        (0..self.launch.nodes).filter(is_absent).collect()
    }

    fn gather(&mut self, waited: Duration, now: Duration) {
        let Launch { nodes: all, min_nodes, node_wait, .. } = self.launch;
        let absent = self.absent(now);
        let has_enough = all - absent.len() >= min_nodes && !absent.contains(&0);
        let is_overdue = waited > START_WAIT.max(node_wait);
        // Its ranks may be saving the checkpoint that the next attempt should resume from.
        let is_one_busy = self.places.values().any(|place| place.is_alive(now) && !place.is_ready(now));
        if absent.is_empty() || (has_enough && waited >= node_wait && (!is_one_busy || is_overdue)) {
            self.start(&absent);
        } else if is_overdue {
            let (absent, seconds) = (name(&absent), waited.as_secs());
            let reason =
                format!("{absent} did not come in {seconds} s, and the job needs {min_nodes} of {all}");
            self.stage = Stage::Over(Next::GiveUp(reason));
        }
    }

    fn start(&mut self, absent: &[usize]) {
        let all = self.launch.nodes;
        let nodes: Vec<_> = (0..all).filter(|node| !absent.contains(node)).collect();
        let why = |News { stop_signal, returned, .. }: &News| match (stop_signal, returned) {
            (Some(_), Some(node)) => format!("machine {node} has come back, so the job starts again with it"),
            (Some(_), None) => "another machine was told to stop, so the job starts again without it".into(),
            (None, _) => format!("restart {} of {}", self.failures(), self.launch.max_restarts),
        };
        let mut remarks = Vec::from_iter(self.attempts.last().map(|attempt| why(&attempt.news)));
        if !absent.is_empty() {
            remarks.push(format!(
                "going on with {} of {all} machines, without {}",
                nodes.len(),
                name(absent)
            ));
        }
        let launchers = || nodes.iter().map(|node| &self.places[node].launcher);
        self.commands.extend(launchers().map(|launcher| launcher.command));
        let members = launchers().map(|launcher| launcher.id.clone()).collect();
        let first_nodes = self.attempts.first().map_or(nodes.len(), |first| first.start.nodes.len());
        let start = Start { attempt: self.attempts.len(), nodes, first_nodes, remarks };
        self.attempts.push(Attempt { start, members, news: News::default() });
        self.stage = Stage::Running;
    }

    fn status(&self, report: &Report, now: Duration) -> Status {
        let is_member = self.is_running(&report.launcher);
        let next = match (&self.stage, self.attempts.last()) {
            (Stage::Over(end), _) => end.clone(),
            (Stage::Running, Some(Attempt { start, .. })) if is_member => {
                if report.attempt == Some(start.attempt) {
                    Next::Wait("machine 0's ranks to end".into())
                } else {
                    Next::Start(start.clone())
                }
            }
            (Stage::Running, _) => Next::Wait("the job's next restart, which will take it in".into()),
            (Stage::Gathering { .. }, _) => {
                let Launch { nodes, min_nodes, .. } = self.launch;
                Next::Wait(format!("{}: the job needs {min_nodes} of {nodes}", name(&self.absent(now))))
            }
        };
        let reported = report.attempt.and_then(|number| self.attempts.get(number));
        let news = reported.map(|attempt| attempt.news.clone()).unwrap_or_default();
        Status { news, may_restart: !is_member || self.may_restart(), next }
    }
}

fn name(nodes: &[usize]) -> String {
    let numbers: Vec<_> = nodes.iter().map(usize::to_string).collect();
    format!("machine{} {}", if nodes.len() == 1 { "" } else { "s" }, numbers.join(", "))
}

#[cfg(test)]
mod tests;
