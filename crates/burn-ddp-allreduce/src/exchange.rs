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
        Exchange::new(self, "exchange").all_gather(value)
    }

    /// The sum of a metric over all ranks.
    pub fn sum(&self, value: f64) -> Result<f64, GroupError> {
        Exchange::new(self, "sum").merge(&value)
    }

    /// The mean of a metric over all samples, from each rank's `total` over its `count` samples.
    /// It is NaN if no rank has any.
    pub fn mean(&self, total: f64, count: usize) -> Result<f64, GroupError> {
        let (total, count) = Exchange::new(self, "mean").merge(&(total, count))?;
        Ok(total / count as f64)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<(), GroupError> {
        self.barrier_within(self.timeout())
    }

    /// A barrier with a deadline of its own, for waiting while one rank prepares data. A rank that
    /// dies meanwhile is still noticed at once.
    pub fn barrier_within(&self, limit: Duration) -> Result<(), GroupError> {
        Exchange { limit, ..Exchange::new(self, "barrier") }.merge(&())
    }
}

/// One exchange on a group. In `burn-ddp` only `job/` makes these.
pub struct Exchange<'a> {
    context: &'a Arc<Context>,
    description: String,
    limit: Duration,
}

impl<'a> Exchange<'a> {
    /// Errors use its `name`.
    pub fn new(group: &'a Group, name: &str) -> Self {
        let context = &group.inner.context;
        context.count(Count::Exchanges, 1);
        Self { context, description: group.describe(name.into()), limit: group.timeout() }
    }

    /// Starts merging every rank's `value`.
    pub fn post<T: Merge>(self, value: &T) -> Result<Posted<T>, GroupError> {
        self.context.post_merge(self.description, value, self.limit)
    }

    /// Merges every rank's `value`.
    pub fn merge<T: Merge>(self, value: &T) -> Result<T, GroupError> {
        self.post(value)?.wait()
    }

    /// Gives every rank's `value` to every rank. Its cost grows with the group, so it is not for every step.
    pub fn all_gather<T: Serialize + DeserializeOwned>(self, value: &T) -> Result<Vec<T>, GroupError> {
        self.context.post_list(self.description, value, Audience::All, self.limit)?.wait()
    }

    /// Every rank's value on rank 0, and none elsewhere.
    pub fn gather<T: Serialize + DeserializeOwned>(self, value: &T) -> Result<Vec<T>, GroupError> {
        self.context.post_list(self.description, value, Audience::FirstRank, self.limit)?.wait()
    }

    /// Sends `bytes` to `rank + distance`, and returns what `rank - distance` sent.
    /// Only a later merge shows that both are of the same call.
    pub fn ring_shift(self, bytes: Vec<u8>, distance: usize) -> Result<Vec<u8>, GroupError> {
        self.context.ring_shift(self.description, bytes, distance, self.limit)
    }
}
