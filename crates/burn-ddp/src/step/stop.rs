//! This rank's wish to stop, from the program or from a signal.

use burn_ddp_allreduce::GroupError;
use burn_ddp_launch::internal::StopSignal;

use super::facts::{Facts, Intent};

pub(super) struct Stop {
    signal: StopSignal,
    pub(super) is_requested: bool,
    /// Whether a step has reported a signal to any rank.
    pub(super) has_reported_signal: bool,
    /// The wishes of a deferred step, which became known too late for its own report.
    delayed: Wishes,
}

#[derive(Default)]
struct Wishes {
    stop: bool,
    signalled: bool,
}

impl Stop {
    pub(super) fn listen() -> Result<Self, GroupError> {
        Ok(Self {
            signal: StopSignal::listen()?,
            is_requested: false,
            has_reported_signal: false,
            delayed: Wishes::default(),
        })
    }

    /// A request counts for one step, and a signal for all.
    pub(super) fn add_to(&mut self, intent: Intent) -> Intent {
        let (stop, signalled) = (std::mem::take(&mut self.is_requested), self.signal.received().is_some());
        Intent { stop, signalled, ..intent }
    }

    /// Whether the next step will say to stop, whatever ranks wish in it.
    pub(super) fn is_due(&self) -> bool {
        self.delayed.stop || self.delayed.signalled
    }

    /// Adds the delayed wishes to those of a step that reports at once.
    pub(super) fn catch_up(&mut self, facts: &mut Facts) {
        let delayed = std::mem::take(&mut self.delayed);
        facts.stop |= delayed.stop;
        facts.signalled |= delayed.signalled;
    }

    /// Gives a deferred step the delayed wishes, and delays its own.
    pub(super) fn delay(&mut self, facts: &mut Facts) {
        std::mem::swap(&mut self.delayed.stop, &mut facts.stop);
        std::mem::swap(&mut self.delayed.signalled, &mut facts.signalled);
    }
}
