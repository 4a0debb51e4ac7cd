//! Collectives on small host values. They travel on the control plane and never wait for a device.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};

use crate::context::Posted;
use crate::{Group, GroupError};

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
        self.post_within("barrier", &(), limit)?.wait().map(drop)
    }

    /// An exchange that errors call `name`.
    #[doc(hidden)]
    pub fn exchange_as<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>, GroupError> {
        self.post(name, value)?.wait()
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
        let context = &self.inner.context;
        context.exchanges.fetch_add(1, Relaxed);
        context.post(self.describe(name.into()), value, limit)
    }
}
