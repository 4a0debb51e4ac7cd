//! Waits for one attempt at a job, and finds out why it failed.

use std::time::Duration;

use signal_hook::consts::SIGTERM;

use super::process::{self, RankProcess};
use super::report::REPORT_EVERY;
use super::uplink::Uplink;
use crate::notices::{Cause, News, Presence};
use crate::say;
use crate::signals::StopSignal;
use crate::stopwatch::Stopwatch;
use crate::store::Keys;

const POLL: Duration = Duration::from_millis(10);
/// How long the survivors of a failure get to print their own errors.
const GRACE: Duration = Duration::from_secs(3);

/// How an attempt ended on this machine.
pub(super) enum Ending {
    Finished,
    /// Its ranks have left by themselves, after this signal to some machine's launcher.
    Stopped(i32),
    /// With a line on why, and an exit code.
    Failed(String, i32),
}

/// This machine's part of an attempt.
pub(super) struct Attempt<'a> {
    pub(super) number: usize,
    pub(super) ranks: Vec<RankProcess>,
    /// Where the ranks leave their notices.
    pub(super) keys: &'a Keys,
    pub(super) uplink: &'a Uplink,
}

impl Attempt<'_> {
    pub(super) fn supervise(mut self, signal: &StopSignal) -> Ending {
        let mut news = News::default();
        let mut first_exit = None;
        let mut reported = None::<Cause>;
        let mut failed_at = None;
        let mut clock = Stopwatch::start();
        let mut polled_at = Duration::ZERO;
        let mut has_asked_ranks = false;
        let mut has_seen_signal = false;
        loop {
            let now = clock.elapsed();
            self.ranks.iter_mut().for_each(RankProcess::poll);
            let has_failed = |rank: &RankProcess| rank.failure().is_some() && rank.stopped_for().is_none();
            first_exit = first_exit.or(self.ranks.iter().position(has_failed));
            let over = self.ranks.iter().all(|rank| rank.status.is_some());
            if over || now - polled_at > REPORT_EVERY {
                news = self.exchange_news(over);
                reported = reported.or(news.cause.clone()).or_else(|| self.frozen(&news, now));
                polled_at = now;
            }
            if first_exit.is_some() || reported.is_some() {
                failed_at.get_or_insert(now);
            }
            let blamed = reported.as_ref().and_then(|(rank, _)| *rank);
            let may_be_saving = |rank: &RankProcess| Some(rank.rank) != blamed && rank.is_running();
            let is_out_of_time =
                |waited| waited > GRACE && (waited > news.grace || !self.ranks.iter().any(may_be_saving));
            if over || failed_at.is_some_and(|at| is_out_of_time(now - at)) {
                break;
            }
            let received = signal.received();
            if received.is_some() && !std::mem::replace(&mut has_seen_signal, true) {
                say::info("asking the ranks to stop; a second signal kills them");
            }
            let must_make_room = failed_at.is_none() && self.must_make_room(&news);
            if let Some(signal) = received.or(must_make_room.then_some(SIGTERM))
                && !std::mem::replace(&mut has_asked_ranks, true)
            {
                self.ask_to_stop(signal);
            }
            std::thread::sleep(POLL);
        }
        let stop_signal = signal.received().or(news.stop_signal);
        self.uplink.add_news(News { stop_signal, ..News::default() });
        let has_left = |rank: &RankProcess| rank.has_succeeded() || rank.stopped_for().is_some();
        match stop_signal {
            Some(signal) if self.ranks.iter().all(has_left) => return Ending::Stopped(signal),
            None if self.ranks.iter().all(RankProcess::has_succeeded) => return Ending::Finished,
            _ => {}
        }
        let stopped = || {
            let signal = self.ranks.iter().find_map(RankProcess::stopped_for)?;
            Some((format!("the ranks have stopped for {}", process::name(signal)), 128 + signal))
        };
        let Some((line, code)) = explain(&self.ranks, first_exit, reported, news.suspect).or_else(stopped)
        else {
            return Ending::Finished;
        };
        self.uplink.add_news(News { cause: Some((None, line.clone())), ..News::default() });
        Ending::Failed(line, code)
    }

    /// Passes on what this machine's ranks have said, and returns what all machines know. Only the last exchange
    /// waits for machine 0.
    fn exchange_news(&self, is_last: bool) -> News {
        let has_finisher = self.ranks.iter().any(RankProcess::has_succeeded);
        let own = News { has_finisher, ..News::from_ranks(self.keys, self.number) };
        self.uplink.add_news(own.clone());
        if is_last {
            self.uplink.flush();
        }
        self.uplink.news().or(own)
    }

    /// Whether to stop the job so that a machine can come back. One machine's request stops all ranks, so only the
    /// first makes it.
    fn must_make_room(&self, news: &News) -> bool {
        self.ranks[0].rank == 0 && news.returned.is_some() && news.stop_signal.is_none() && !news.has_finisher
    }

    /// The other launchers hear of it first, or they would take their ranks' exits for the job's end.
    fn ask_to_stop(&self, signal: i32) {
        self.uplink.add_news(News { stop_signal: Some(signal), ..News::default() });
        self.uplink.flush();
        self.ranks.iter().for_each(|rank| rank.pass_on(signal));
    }

    /// Once the others have finished, no heartbeat is missed. Until then the job may be suspended as a whole.
    fn frozen(&mut self, news: &News, now: Duration) -> Option<Cause> {
        let mut overdue = Vec::new();
        for rank in self.ranks.iter_mut().filter(|rank| rank.status.is_none()) {
            if rank.presence.is_none() {
                rank.presence = Presence::of(self.keys, self.number, rank.rank);
            }
            overdue.push((rank.rank, rank.frozen_too_long(now)));
        }
        if overdue.iter().any(|(_, patience)| patience.is_none()) {
            return None;
        }
        if !news.has_finisher && self.uplink.is_in_contact() {
            self.ranks.iter_mut().for_each(RankProcess::forgive);
            return None;
        }
        let (rank, patience) = *overdue.first()?;
        let seconds = patience?.as_secs_f64();
        Some((
            Some(rank),
            format!("rank {rank} has been silent for {seconds} s after the others finished: it is frozen"),
        ))
    }
}

fn explain(
    ranks: &[RankProcess],
    first_exit: Option<usize>,
    reported: Option<Cause>,
    suspect: Option<(usize, String)>,
) -> Option<(String, i32)> {
    let exit_of = |rank: &RankProcess| {
        let (how, code) = process::describe(rank.failure()?);
        Some((format!("rank {} {how}", rank.rank), code))
    };
    let local = |blamed| ranks.iter().find(|rank| Some(rank.rank) == blamed);
    // If a rank was killed, the error that the ranks were given did not end it.
    let is_killed = ranks.iter().any(RankProcess::was_killed);
    match (suspect, reported) {
        (Some((rank, reason)), _) if !is_killed => {
            let (line, code) =
                local(Some(rank)).and_then(exit_of).unwrap_or((format!("rank {rank} failed"), 1));
            Some((format!("{line}: {reason}"), code))
        }
        (_, Some((blamed, line))) => Some(local(blamed).and_then(exit_of).unwrap_or((line, 1))),
        (_, None) => exit_of(&ranks[first_exit?]),
    }
}
