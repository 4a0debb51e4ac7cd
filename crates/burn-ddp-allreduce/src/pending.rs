//! The result of a collective that may still be running.

use crate::GroupError;

/// A collective in flight.
#[derive(derive_more::Debug)]
#[must_use = "a collective's result, and its error, come from `wait`"]
#[debug("Pending")]
pub struct Pending<T>(Box<dyn FnOnce() -> Result<T, GroupError> + Send>);

impl<T: Send + 'static> Pending<T> {
    /// The result. On the host this blocks until it is there. With NCCL it returns once all ranks have
    /// made the call, and the device's later work waits instead.
    pub fn wait(self) -> Result<T, GroupError> {
        self.0()
    }

    pub(crate) fn new(wait: impl FnOnce() -> Result<T, GroupError> + Send + 'static) -> Self {
        Self(Box::new(wait))
    }

    #[doc(hidden)]
    pub fn ready(result: Result<T, GroupError>) -> Self {
        Self::new(|| result)
    }

    #[doc(hidden)]
    pub fn map<U: Send + 'static>(self, then: impl FnOnce(T) -> U + Send + 'static) -> Pending<U> {
        Pending::new(|| self.wait().map(then))
    }
}
