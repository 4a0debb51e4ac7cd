//! This rank's wish to stop, from the program or from a signal.

use burn_ddp_allreduce::GroupError;
use burn_ddp_launch::internal::StopSignal;

use super::facts::{Facts, Intent};

pub(super) struct Stop {
    signal: StopSignal,
    pub(super) is_requested: bool,
    /// The signal that a step has reported to all ranks.
    pub(super) reported_signal: Option<i32>,
    /// The requests to stop that came with a deferred step. They were known too late for its report, and go into the
    /// next.
    delayed: Wishes,
}

#[derive(Default)]
struct Wishes {
    stop: bool,
    signal: Option<i32>,
}

impl Stop {
    pub(super) fn listen() -> Result<Self, GroupError> {
        Ok(Self {
            signal: StopSignal::listen()?,
            is_requested: false,
            reported_signal: None,
            delayed: Wishes::default(),
        })
    }

    /// Adds this rank's requests to stop. The program's request is for one step, and a signal stays for all later
    /// ones.
    pub(super) fn add_to(&mut self, intent: Intent) -> Intent {
        Intent { stop: std::mem::take(&mut self.is_requested), signal: self.signal.received(), ..intent }
    }

    /// Whether the next step will say to stop, even if no rank asks for that in it.
    pub(super) fn is_due(&self) -> bool {
        self.delayed.stop || self.delayed.signal.is_some()
    }

    /// Adds the delayed requests to the facts of a step that reports at once.
    pub(super) fn catch_up(&mut self, facts: &mut Facts) {
        let delayed = std::mem::take(&mut self.delayed);
        facts.stop |= delayed.stop;
        facts.signal = facts.signal.or(delayed.signal);
    }

    /// Gives a deferred step the delayed requests, and keeps its own for the next step.
    pub(super) fn delay(&mut self, facts: &mut Facts) {
        std::mem::swap(&mut self.delayed.stop, &mut facts.stop);
        std::mem::swap(&mut self.delayed.signal, &mut facts.signal);
    }
}
