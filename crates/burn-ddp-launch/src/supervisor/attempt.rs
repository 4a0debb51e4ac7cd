//! Waits for one attempt at a job, and finds out why it failed.

use std::time::Duration;

use signal_hook::consts::SIGTERM;

use super::STORE_POLL;
use super::process::{self, RankProcess};
use crate::notices::{Cause, Notices};
use crate::signals::StopSignal;
use crate::stopwatch::Stopwatch;
use crate::{gate, say};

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

/// The job has `world_size` ranks on all machines.
pub(super) fn supervise(
    mut ranks: Vec<RankProcess>,
    world_size: usize,
    notices: &mut Notices,
    signal: &StopSignal,
) -> Ending {
    let mut stop_signal = None;
    let mut first_exit = None;
    let mut reported = None::<Cause>;
    let mut failed_at = None;
    let mut clock = Stopwatch::start();
    let mut polled_at = Duration::ZERO;
    let mut asked_grace = Duration::ZERO;
    let mut has_forwarded = false;
    let mut has_finisher = false;
    loop {
        let now = clock.elapsed();
        ranks.iter_mut().for_each(RankProcess::poll);
        let has_failed = |rank: &RankProcess| rank.failure().is_some() && rank.stopped_for().is_none();
        first_exit = first_exit.or(ranks.iter().position(has_failed));
        if !has_finisher && ranks.iter().any(RankProcess::has_succeeded) {
            has_finisher = true;
            notices.record_finish();
        }
        let over = ranks.iter().all(|rank| rank.status.is_some());
        if over || now - polled_at > STORE_POLL {
            reported = reported
                .or_else(|| notices.cause().ok().flatten().or_else(|| frozen(&mut ranks, notices, now)));
            asked_grace = failed_at.and_then(|_| notices.grace()).unwrap_or(asked_grace);
            stop_signal = stop_signal.or_else(|| notices.stop_signal());
            reported = reported.or_else(|| turned_away(world_size, notices));
            let is_undisturbed = !over && stop_signal.is_none() && failed_at.is_none() && reported.is_none();
            if is_undisturbed && must_make_room(&ranks, notices) {
                stop_signal = Some(SIGTERM);
                notices.record_stop_signal(SIGTERM);
                ranks.iter().for_each(|rank| rank.pass_on(SIGTERM));
            }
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
        if let Some(signal) = signal.received()
            && !has_forwarded
        {
            has_forwarded = true;
            stop_signal = Some(signal);
            notices.record_stop_signal(signal);
            say::info("asking the ranks to stop; a second signal kills them");
            ranks.iter().for_each(|rank| rank.pass_on(signal));
        }
        std::thread::sleep(POLL);
    }
    let has_left = |rank: &RankProcess| rank.has_succeeded() || rank.stopped_for().is_some();
    match stop_signal {
        Some(signal) if ranks.iter().all(has_left) => return Ending::Stopped(signal),
        None if ranks.iter().all(RankProcess::has_succeeded) => return Ending::Finished,
        _ => {}
    }
    let stopped = || {
        let signal = ranks.iter().find_map(RankProcess::stopped_for)?;
        Some((format!("the ranks have stopped for {}", process::name(signal)), 128 + signal))
    };
    let Some((line, code)) = explain(&ranks, first_exit, reported, notices.suspect()).or_else(stopped) else {
        return Ending::Finished;
    };
    notices.record_cause(&(None, line.clone()));
    Ending::Failed(line, code)
}

/// Whether to stop the job so that a machine can come back. One machine's request stops all ranks, so only the first
/// makes it.
fn must_make_room(ranks: &[RankProcess], notices: &mut Notices) -> bool {
    ranks[0].rank == 0 && notices.returned().is_some() && !notices.has_any_finished()
}

/// Whether ranks are missing because their machine has another secret.
fn turned_away(world_size: usize, notices: &mut Notices) -> Option<Cause> {
    let reason = gate::overdue_refusal()?;
    (0..world_size).any(|rank| notices.presence(rank).is_none()).then_some((None, reason))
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
    // If a rank was killed, the error that the ranks were given did not end it.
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
