//! Small values of which every rank needs only the combination.

use burn_ddp_allreduce::GroupError;
use burn_ddp_allreduce::internal::Posted;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) trait Merge: Serialize + DeserializeOwned {
    /// Combines some ranks' value with that of the ranks after them. It must be associative, but for rounding.
    fn merge(self, later: Self) -> Self;
}

impl Merge for f64 {
    fn merge(self, later: Self) -> Self {
        self + later
    }
}

/// A value that this rank has contributed to.
#[must_use]
pub(crate) struct Merging<T>(pub(super) Posted<T>);

impl<T: Merge> Merging<T> {
    pub(crate) fn wait(self) -> Result<T, GroupError> {
        Ok(self.0.wait()?.into_iter().reduce(T::merge).expect("a group has a rank"))
    }
}
