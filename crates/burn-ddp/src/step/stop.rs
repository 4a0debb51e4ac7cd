//! This rank's wish to stop, from the program or from a signal.

use burn_ddp_allreduce::GroupError;
use burn_ddp_launch::internal::StopSignal;

use super::facts::Intent;

pub(super) struct Stop {
    signal: StopSignal,
    pub(super) is_requested: bool,
    /// Whether a step has reported a signal to any rank.
    pub(super) has_reported_signal: bool,
}

impl Stop {
    pub(super) fn listen() -> Result<Self, GroupError> {
        Ok(Self { signal: StopSignal::listen()?, is_requested: false, has_reported_signal: false })
    }

    /// A request counts for one step, and a signal for all.
    pub(super) fn add_to(&mut self, intent: Intent) -> Intent {
        let (stop, signalled) = (std::mem::take(&mut self.is_requested), self.signal.received().is_some());
        Intent { stop, signalled, ..intent }
    }
}
