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

impl Merge for bool {
    fn merge(self, later: Self) -> Self {
        self || later
    }
}

impl<A: Merge, B: Merge> Merge for (A, B) {
    fn merge(self, later: Self) -> Self {
        (self.0.merge(later.0), self.1.merge(later.1))
    }
}

/// A value that this rank has contributed to.
#[must_use]
pub(crate) enum Merging<T> {
    Posted(Posted<T>),
    Merged(T),
}

impl<T: Merge> Merging<T> {
    pub(crate) fn wait(self) -> Result<T, GroupError> {
        match self {
            Self::Posted(posted) => {
                Ok(posted.wait()?.into_iter().reduce(T::merge).expect("a group has a rank"))
            }
            Self::Merged(value) => Ok(value),
        }
    }
}
