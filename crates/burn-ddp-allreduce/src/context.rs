//! What the transports know of a group: its size, its control plane and its counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use burn_ddp_kernels::costs::{self, Cost};
use burn_ddp_launch::internal::{Call, Session};
use serde::{Serialize, de::DeserializeOwned};

use crate::error::GroupError;
use crate::merge::First;
use crate::posted::Audience;
use crate::trace::{Lane, Stamp, Trace};

/// What a group shares with its transport's threads.
pub(crate) struct Context {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    /// The connection to the control plane. A job of one rank has none.
    pub(crate) session: Option<Session>,
    pub(crate) counts: [AtomicU64; 4],
    pub(crate) trace: Option<Arc<Trace>>,
    /// The context of the group that this one was split from.
    pub(crate) parent: Option<Arc<Self>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Count {
    Collectives,
    Exchanges,
    Bytes,
    /// How long callers have been blocked on other ranks.
    Nanoseconds,
}

impl Context {
    /// The session, for a transport. Only a lone rank has none, and it has no transport.
    pub(crate) fn transport_session(&self) -> &Session {
        self.session.as_ref().expect("a transport has a session")
    }

    /// Fails the job on every rank.
    pub(crate) fn abort(&self, reason: impl std::fmt::Display) -> GroupError {
        match &self.session {
            Some(session) => session.abort(reason.to_string()).into(),
            None => GroupError::Argument(reason.to_string()),
        }
    }

    /// Adds to one of this group's counters, and to the same counter of its parent.
    pub(crate) fn count(&self, what: Count, amount: u64) {
        self.counts[what as usize].fetch_add(amount, Relaxed);
        self.parent.iter().for_each(|parent| parent.count(what, amount));
    }

    pub(crate) fn total(&self, what: Count) -> u64 {
        self.counts[what as usize].load(Relaxed)
    }

    pub(crate) fn write_trace(&self) {
        let has_failed = self.session.as_ref().is_some_and(|session| session.check().is_err());
        self.trace.iter().for_each(|trace| trace.finish(self.rank, has_failed));
    }

    /// Waits for the result of a posted call.
    pub(crate) fn collect(&self, call: &Call) -> Result<Vec<u8>, GroupError> {
        costs::count(Cost::RoundTrip);
        let started = Stamp::now();
        let values = self.wait(|| self.transport_session().collect(call));
        if let Some(trace) = &self.trace {
            trace.record(Lane::OtherRanks, "wait for other ranks", started, Stamp::now());
        }
        Ok(values?)
    }

    /// Counts the time that `blocked` takes as waiting.
    pub(crate) fn wait<T>(&self, blocked: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        WAITING.fetch_add(1, Relaxed);
        let result = blocked();
        WAITING.fetch_sub(1, Relaxed);
        self.count(Count::Nanoseconds, started.elapsed().as_nanos() as u64);
        result
    }
}

/// This process's threads that are blocked on other ranks.
static WAITING: AtomicU64 = AtomicU64::new(0);

/// Whether any thread of this process is blocked on other ranks.
pub fn is_waiting_for_ranks() -> bool {
    WAITING.load(Relaxed) > 0
}

/// The group while it is being set up.
pub struct Setup<'a> {
    pub(crate) limit: Duration,
    pub(crate) context: &'a Arc<Context>,
}

impl Setup<'_> {
    /// This process's rank in the group.
    pub fn rank(&self) -> usize {
        self.context.rank
    }

    /// Fails the job on every rank.
    pub fn abort(&self, reason: impl std::fmt::Display) -> GroupError {
        self.context.abort(reason)
    }

    /// Every rank's value in rank order, read as `T`. The ranks get `extra_time` on top of the deadline of set-up.
    pub fn exchange<T: DeserializeOwned>(
        &self,
        name: &str,
        own: &impl Serialize,
        extra_time: Duration,
    ) -> Result<Vec<T>, GroupError> {
        self.context.post_list(name.into(), own, Audience::All, self.limit + extra_time)?.wait()
    }

    /// Gives this rank's own result of a step of set-up, unless the step has failed on any rank.
    pub(crate) fn require<T>(&self, name: &str, outcome: Result<T, String>) -> Result<T, GroupError> {
        self.agree(name, outcome.as_ref().map(drop).map_err(String::clone))?;
        outcome.map_err(GroupError::Transport)
    }

    /// Shares the outcome of a step of set-up. All ranks get rank 0's value, or fail with the first error.
    pub(crate) fn agree<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        outcome: Result<T, String>,
    ) -> Result<T, GroupError> {
        let rank = self.context.transport_session().job_rank(self.context.rank);
        let error = outcome.as_ref().err().map(|error| First(format!("rank {rank}: {error}")));
        let own = (error, First(outcome));
        let (error, First(outcome)) = self.context.post_merge(name.into(), &own, self.limit)?.wait()?;
        error.map_or(outcome, |First(error)| Err(error)).map_err(GroupError::Transport)
    }
}
