//! Collectives on small host values. They travel on the control plane and never wait for a device.

use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};

use crate::context::{Context, Count};
use crate::merge::Merge;
use crate::posted::{Audience, Posted};
use crate::{Group, GroupError};

impl Group {
    /// Gives every rank's `value` to every rank, in rank order.
    #[doc(alias("all_gather_object"))]
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>, GroupError> {
        self.exchange_as("exchange", value)
    }

    /// The sum of a metric over all ranks.
    pub fn sum(&self, value: f64) -> Result<f64, GroupError> {
        self.merge("sum", &value)
    }

    /// The mean of a metric over all samples, from each rank's `total` over its `count` samples.
    /// It is NaN if no rank has any.
    pub fn mean(&self, total: f64, count: usize) -> Result<f64, GroupError> {
        let (total, count) = self.merge("mean", &(total, count))?;
        Ok(total / count as f64)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<(), GroupError> {
        self.barrier_within(self.timeout())
    }

    /// A barrier with a deadline of its own, for waiting while one rank prepares data. A rank that
    /// dies meanwhile is still noticed at once.
    pub fn barrier_within(&self, limit: Duration) -> Result<(), GroupError> {
        self.counted().post_merge(self.describe("barrier".into()), &(), limit)?.wait()
    }

    fn counted(&self) -> &Arc<Context> {
        self.inner.context.count(Count::Exchanges, 1);
        &self.inner.context
    }
}

/// A group's exchanges that have a `name`, which errors use. In `burn-ddp` only `job/` calls them.
pub trait Exchanges {
    /// Starts merging every rank's `value`.
    fn post<T: Merge>(&self, name: &str, value: &T) -> Result<Posted<T>, GroupError>;

    /// Merges every rank's `value`.
    fn merge<T: Merge>(&self, name: &str, value: &T) -> Result<T, GroupError> {
        self.post(name, value)?.wait()
    }

    /// Gives every rank's `value` to every rank. Its cost grows with the group, so it is not for every step.
    fn exchange_as<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>, GroupError>;

    /// Every rank's value on rank 0, and none elsewhere.
    fn gather_on_first<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>, GroupError>;

    /// Ring shift: sends `bytes` to `rank + distance`, and returns what `rank - distance` sent.
    /// Only a later merge shows that both are of the same call.
    fn pass_on(&self, name: &str, bytes: Vec<u8>, distance: usize) -> Result<Vec<u8>, GroupError>;
}

impl Exchanges for Group {
    fn exchange_as<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>, GroupError> {
        self.counted().post_list(self.describe(name.into()), value, Audience::All, self.timeout())?.wait()
    }

    fn post<T: Merge>(&self, name: &str, value: &T) -> Result<Posted<T>, GroupError> {
        self.counted().post_merge(self.describe(name.into()), value, self.timeout())
    }

    fn gather_on_first<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>, GroupError> {
        self.counted()
            .post_list(self.describe(name.into()), value, Audience::FirstRank, self.timeout())?
            .wait()
    }

    fn pass_on(&self, name: &str, bytes: Vec<u8>, distance: usize) -> Result<Vec<u8>, GroupError> {
        self.counted().pass_on(self.describe(name.into()), bytes, distance, self.timeout())
    }
}
