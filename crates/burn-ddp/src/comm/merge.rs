//! A merge that may still be under way.

use burn_ddp_allreduce::GroupError;
use burn_ddp_allreduce::internal::Posted;

/// A merge of all ranks' values, which may still be under way.
#[must_use]
pub(crate) enum Merging<T> {
    Posted(Posted<T>),
    Merged(T),
}

impl<T> Merging<T> {
    pub(crate) fn wait(self) -> Result<T, GroupError> {
        match self {
            Self::Posted(posted) => posted.wait(),
            Self::Merged(value) => Ok(value),
        }
    }
}
