//! Collectives on small host values. They travel on the control plane and never wait for a device.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use burn_ddp_launch::internal::{Call, Session};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Group, GroupError};

/// All ranks' values together must fit in one message of the control plane.
const MAX_TOTAL_BYTES: usize = 255 << 20;

enum Sent {
    Alone(Vec<u8>),
    Call(Call),
}

/// An exchange that has been started.
#[must_use]
pub struct Posted<T>(Sent, PhantomData<fn() -> T>);

impl<T: DeserializeOwned> Posted<T> {
    pub(crate) fn send(
        session: Option<&Session>,
        name: &str,
        value: &T,
        world_size: usize,
        limit: Duration,
    ) -> Result<Self, GroupError>
    where
        T: Serialize,
    {
        let bytes = rmp_serde::to_vec_named(value)
            .map_err(|error| GroupError::Argument(format!("{name} cannot serialise its value: {error}")))?;
        let most = MAX_TOTAL_BYTES / world_size;
        if bytes.len() > most {
            return Err(GroupError::Argument(format!(
                "{name} was given {} bytes, and the limit on {world_size} ranks is {most}: use all_gather",
                bytes.len()
            )));
        }
        let sent = match session {
            Some(session) => {
                session.check()?;
                Sent::Call(session.post(name.to_owned(), bytes, limit))
            }
            None => Sent::Alone(bytes),
        };
        Ok(Self(sent, PhantomData))
    }

    pub(crate) fn receive(self, session: Option<&Session>) -> Result<Vec<T>, GroupError> {
        let values = match (self.0, session) {
            (Sent::Call(call), Some(session)) => session.collect(&call)?,
            (Sent::Alone(bytes), _) => vec![bytes],
            (Sent::Call(_), None) => unreachable!("a call belongs to a session"),
        };
        let decode = |(rank, bytes): (usize, &Vec<u8>)| {
            rmp_serde::from_slice(bytes).map_err(|error| {
                let expected = std::any::type_name::<T>();
                GroupError::Argument(format!("rank {rank} sent a value that is not a {expected}: {error}"))
            })
        };
        values.iter().enumerate().map(decode).collect()
    }

    /// Every rank's value, in rank order.
    pub fn wait(self, group: &Group) -> Result<Vec<T>, GroupError> {
        self.receive(group.0.context.session.as_ref())
    }
}

impl Group {
    /// Gives every rank's `value` to every rank, in rank order.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>, GroupError> {
        self.exchange_as("exchange", value)
    }

    /// The sum of a metric over all ranks.
    pub fn sum(&self, value: f64) -> Result<f64, GroupError> {
        Ok(self.exchange_as("sum", &value)?.iter().sum())
    }

    /// The mean of a metric over all samples, from each rank's `total` over its `count` samples.
    /// It is NaN if no rank has any.
    pub fn mean(&self, total: f64, count: usize) -> Result<f64, GroupError> {
        let parts = self.exchange_as("mean", &(total, count))?;
        let count: usize = parts.iter().map(|part| part.1).sum();
        Ok(parts.iter().map(|part| part.0).sum::<f64>() / count as f64)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<(), GroupError> {
        self.barrier_within(self.timeout())
    }

    /// A barrier with a deadline of its own, for waiting while one rank prepares data. A rank that
    /// dies meanwhile is still noticed at once.
    pub fn barrier_within(&self, limit: Duration) -> Result<(), GroupError> {
        self.post_within("barrier", &(), limit)?.wait(self).map(drop)
    }

    /// An exchange that errors call `name`.
    #[doc(hidden)]
    pub fn exchange_as<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>, GroupError> {
        self.post(name, value)?.wait(self)
    }

    #[doc(hidden)]
    pub fn post<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Posted<T>, GroupError> {
        self.post_within(name, value, self.timeout())
    }

    fn post_within<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
        limit: Duration,
    ) -> Result<Posted<T>, GroupError> {
        let context = &self.0.context;
        context.exchanges.fetch_add(1, Relaxed);
        Posted::send(context.session.as_ref(), name, value, context.world_size, limit)
    }
}
