//! Waits for one attempt at a job, and finds out why it failed.

use std::time::Duration;

use super::STORE_POLL;
use super::process::{self, RankProcess};
use crate::notices::{Cause, Notices};
use crate::say;
use crate::signals::StopSignal;
use crate::stopwatch::Stopwatch;

const POLL: Duration = Duration::from_millis(10);
/// How long the survivors of a failure get to print their own errors.
const GRACE: Duration = Duration::from_secs(3);

/// If it fails, returns a line on why, and an exit code.
pub(super) fn supervise(
    mut ranks: Vec<RankProcess>,
    notices: &mut Notices,
    signal: &StopSignal,
) -> Option<(String, i32)> {
    let (mut first_exit, mut reported, mut failed_at) = (None, None::<Cause>, None);
    let (mut clock, mut polled_at) = (Stopwatch::start(), Duration::ZERO);
    let mut asked_grace = Duration::ZERO;
    let (mut has_forwarded, mut has_finisher) = (false, false);
    loop {
        let now = clock.elapsed();
        ranks.iter_mut().for_each(RankProcess::poll);
        first_exit = first_exit.or(ranks.iter().position(|rank| rank.failure().is_some()));
        if !has_finisher && ranks.iter().any(RankProcess::has_succeeded) {
            has_finisher = true;
            notices.record_finish();
        }
        let over = ranks.iter().all(|rank| rank.status.is_some());
        if over || now - polled_at > STORE_POLL {
            reported = reported
                .or_else(|| notices.cause().ok().flatten().or_else(|| frozen(&mut ranks, notices, now)));
            asked_grace = failed_at.and_then(|_| notices.grace()).unwrap_or(asked_grace);
            polled_at = now;
        }
        if first_exit.is_some() || reported.is_some() {
            failed_at.get_or_insert(now);
        }
        let blamed = reported.as_ref().and_then(|(rank, _)| *rank);
        let may_be_saving = |rank: &RankProcess| Some(rank.rank) != blamed && rank.is_running();
        let is_out_of_time =
            |waited| waited > GRACE && (waited > asked_grace || !ranks.iter().any(may_be_saving));
        if over || failed_at.is_some_and(|at| is_out_of_time(now - at)) {
            break;
        }
        if signal.received().is_some() && !has_forwarded {
            has_forwarded = true;
            say::info("asking the ranks to stop; a second signal kills them");
            ranks.iter().for_each(RankProcess::terminate);
        }
        std::thread::sleep(POLL);
    }
    if ranks.iter().all(RankProcess::has_succeeded) {
        return None;
    }
    let outcome = explain(&ranks, first_exit, reported, notices.suspect())?;
    notices.record_cause(&(None, outcome.0.clone()));
    Some(outcome)
}

/// Once the others have finished, no heartbeat is missed. Until then the job may be suspended as a whole.
fn frozen(ranks: &mut [RankProcess], notices: &mut Notices, now: Duration) -> Option<Cause> {
    let mut overdue = Vec::new();
    for rank in ranks.iter_mut().filter(|rank| rank.status.is_none()) {
        if rank.presence.is_none() {
            rank.presence = notices.presence(rank.rank);
        }
        overdue.push((rank.rank, rank.frozen_too_long(now)));
    }
    if overdue.iter().any(|(_, patience)| patience.is_none()) {
        return None;
    }
    if !notices.has_any_finished() {
        ranks.iter_mut().for_each(RankProcess::forgive);
        return None;
    }
    let (rank, patience) = *overdue.first()?;
    let seconds = patience?.as_secs_f64();
    Some((
        Some(rank),
        format!("rank {rank} has been silent for {seconds} s after the others finished: it is frozen"),
    ))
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
    // A rank that was killed did not end by the error that it was given.
    let is_killed = ranks.iter().any(RankProcess::was_killed);
    match (suspect.filter(|_| !is_killed), reported) {
        (Some((rank, reason)), _) => {
            let (line, code) =
                local(Some(rank)).and_then(exit_of).unwrap_or((format!("rank {rank} failed"), 1));
            Some((format!("{line}: {reason}"), code))
        }
        (None, Some((blamed, line))) => Some(local(blamed).and_then(exit_of).unwrap_or((line, 1))),
        (None, None) => exit_of(&ranks[first_exit?]),
    }
}
