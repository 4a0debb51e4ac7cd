//! What the transports know of a group: its size, its control plane and its counters.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use burn_ddp_kernels::costs::{self, Cost};
use burn_ddp_launch::internal::{Call, Session};
use serde::{Serialize, de::DeserializeOwned};

use crate::config::GroupConfig;
use crate::error::GroupError;
use crate::trace::{Lane, Stamp, Trace};

/// All ranks' values together must fit in one message of the control plane.
const MAX_TOTAL_BYTES: usize = 255 << 20;

/// What a group shares with its transport's threads.
pub(crate) struct Context {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    /// A lone rank has none.
    pub(crate) session: Option<Session>,
    pub(crate) collectives: AtomicU64,
    pub(crate) exchanges: AtomicU64,
    pub(crate) bytes: AtomicU64,
    /// Nanoseconds that callers have been blocked on other ranks.
    pub(crate) waited: AtomicU64,
    pub(crate) trace: Option<Trace>,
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

    /// Waits for every rank's value for a posted call.
    pub(crate) fn collect(&self, call: &Call) -> Result<Vec<Vec<u8>>, GroupError> {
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
        let result = blocked();
        self.waited.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    /// Starts an exchange of small values.
    pub(crate) fn post<T: Serialize>(
        self: &Arc<Self>,
        name: String,
        value: &T,
        limit: Duration,
    ) -> Result<Posted<T>, GroupError> {
        let bytes = rmp_serde::to_vec_named(value)
            .map_err(|error| GroupError::Argument(format!("{name} cannot serialise its value: {error}")))?;
        let most = MAX_TOTAL_BYTES / self.world_size;
        if bytes.len() > most {
            return Err(GroupError::Argument(format!(
                "{name} was given {} bytes, and the limit on {} ranks is {most}: use all_gather",
                bytes.len(),
                self.world_size
            )));
        }
        let sent = match &self.session {
            Some(session) => {
                session.check()?;
                Sent::Call(self.clone(), session.post(name, bytes, limit))
            }
            None => Sent::Alone(bytes),
        };
        Ok(Posted(sent, PhantomData))
    }
}

enum Sent {
    Alone(Vec<u8>),
    Call(Arc<Context>, Call),
}

/// An exchange that has been started.
#[must_use]
pub struct Posted<T>(Sent, PhantomData<fn() -> T>);

impl<T: DeserializeOwned> Posted<T> {
    /// Every rank's value, in rank order.
    pub fn wait(self) -> Result<Vec<T>, GroupError> {
        let values = match self.0 {
            Sent::Call(context, call) => context.collect(&call)?,
            Sent::Alone(bytes) => vec![bytes],
        };
        let decode = |(rank, bytes): (usize, &Vec<u8>)| {
            rmp_serde::from_slice(bytes).map_err(|error| {
                let expected = std::any::type_name::<T>();
                GroupError::Argument(format!("rank {rank} sent a value that is not a {expected}: {error}"))
            })
        };
        values.iter().enumerate().map(decode).collect()
    }
}

/// The group while it is being set up.
pub(crate) struct Setup<'a> {
    pub(crate) config: &'a GroupConfig,
    pub(crate) context: &'a Arc<Context>,
}

impl Setup<'_> {
    pub(crate) fn limit(&self) -> Duration {
        Duration::from_secs_f64(self.config.join_timeout)
    }

    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>, GroupError> {
        self.context.post(name.into(), value, self.limit())?.wait()
    }

    /// Shares the outcome of a step of set-up, so that all ranks fail with the first error.
    pub(crate) fn agree<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        outcome: Result<T, String>,
    ) -> Result<Vec<T>, GroupError> {
        let outcomes = self.exchange(name, &outcome)?.into_iter().enumerate();
        outcomes
            .map(|(rank, outcome)| {
                outcome.map_err(|error| GroupError::Transport(format!("rank {rank}: {error}")))
            })
            .collect()
    }
}
