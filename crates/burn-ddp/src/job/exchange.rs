//! Exchanges of small values. Each first serves the ranks that are still waiting for a sharded weight.

use burn_ddp_allreduce::GroupError;
use burn_ddp_allreduce::internal::{Exchanges, Merge, Posted};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Job;

type Result<T> = std::result::Result<T, GroupError>;

impl Job {
    /// Starts merging every rank's `value`.
    pub(crate) fn post<T: Merge>(&self, name: &str, value: &T) -> Result<Posted<T>> {
        self.serve_gathers()?;
        self.group.post(name, value)
    }

    pub(crate) fn merge<T: Merge>(&self, name: &str, value: &T) -> Result<T> {
        self.post(name, value)?.wait()
    }

    /// Returns once all ranks have come to the call of this name.
    pub(crate) fn meet(&self, name: &str) -> Result<()> {
        self.merge(name, &())
    }

    /// Every rank's value. Its cost grows with the group, so it is not for every step.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&self, name: &str, value: &T) -> Result<Vec<T>> {
        self.serve_gathers()?;
        self.group.exchange_as(name, value)
    }

    /// Every rank's value on rank 0, and none elsewhere.
    pub(crate) fn gather_on_first<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>> {
        self.serve_gathers()?;
        self.group.gather_on_first(name, value)
    }

    /// Sends `bytes` to the rank `distance` further on, and gives what the rank as far back has sent.
    /// Only a later merge shows that those are of the same call.
    pub(crate) fn pass_on(&self, name: &str, bytes: Vec<u8>, distance: usize) -> Result<Vec<u8>> {
        self.serve_gathers()?;
        self.group.pass_on(name, bytes, distance)
    }
}
