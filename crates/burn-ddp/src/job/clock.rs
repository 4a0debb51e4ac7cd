//! Where a rank's time goes. Data and waits are measured, and the rest is compute.

use std::time::{Duration, Instant};

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;
use derive_more::{Add, Mul, Sub};
use serde::{Deserialize, Serialize};

use super::Job;

/// In seconds of the host's clock.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, Add, Sub, Mul)]
pub(crate) struct Times {
    pub(crate) data: f64,
    pub(crate) compute: f64,
    /// For other ranks, and for tensors to travel.
    pub(crate) waiting: f64,
}

impl Times {
    /// What the rank needs by itself.
    pub(crate) fn busy(self) -> f64 {
        self.data + self.compute
    }

    pub(crate) fn total(self) -> f64 {
        self.busy() + self.waiting
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Activity {
    Data,
    /// No part of a step, such as an evaluation or a save.
    Aside,
}

/// A group's totals so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Ledger {
    is_in_activity: bool,
    data: Duration,
    aside: Duration,
    waited_aside: Duration,
}

/// Counts `work` as `activity`, unless it is part of another.
pub(crate) fn during<T>(group: &Group, activity: Activity, work: impl FnOnce() -> T) -> T {
    let job = Job::of(group);
    let ledger = &job.state.ledger;
    if std::mem::replace(&mut lock(ledger).is_in_activity, true) {
        return work();
    }
    let started = Instant::now();
    let waited = group.waited();
    let result = if activity == Activity::Data { group.traced("data", work) } else { work() };
    let elapsed = started.elapsed();
    let waited = group.waited() - waited;
    let mut ledger = lock(ledger);
    ledger.is_in_activity = false;
    match activity {
        Activity::Data => ledger.data += elapsed.saturating_sub(waited),
        Activity::Aside => {
            ledger.aside += elapsed;
            ledger.waited_aside += waited;
        }
    }
    result
}

/// The totals at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    at: Instant,
    ledger: Ledger,
    waited: Duration,
}

impl Mark {
    pub(crate) fn now(group: &Group) -> Self {
        let ledger = *lock(&Job::of(group).state.ledger);
        Self { at: Instant::now(), ledger, waited: group.waited().saturating_sub(ledger.waited_aside) }
    }

    pub(crate) fn since(&self, earlier: &Self) -> Times {
        let total = (self.at - earlier.at).saturating_sub(self.ledger.aside - earlier.ledger.aside);
        let data = self.ledger.data - earlier.ledger.data;
        let waiting = self.waited.saturating_sub(earlier.waited);
        let [data, compute, waiting] =
            [data, total.saturating_sub(data + waiting), waiting].map(|time| time.as_secs_f64());
        Times { data, compute, waiting }
    }
}
