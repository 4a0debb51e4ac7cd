//! What all ranks' times say together: their mean, and whether one holds the others up.

use serde::{Deserialize, Serialize};

use crate::comm::Merge;
use crate::job::clock::Times;

/// A smaller lag, as a share of the step or in seconds, is ordinary jitter.
const LEAST_SHARE: f64 = 0.1;
const LEAST_SECONDS: f64 = 1e-3;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pace {
    ranks: usize,
    sum: Times,
    /// The rank that was busy for longest, with its times. Of equal ones it is the lowest.
    slowest: (usize, Times),
}

/// A rank that needs `seconds` more than the others do on average.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Straggler {
    pub(crate) rank: usize,
    pub(crate) seconds: f64,
    pub(crate) cause: Cause,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    Data,
    Compute,
}

impl Cause {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Data => "data loading",
            Self::Compute => "compute",
        }
    }
}

impl Pace {
    pub(crate) fn of_rank(rank: usize, times: Times) -> Self {
        Self { ranks: 1, sum: times, slowest: (rank, times) }
    }

    pub(crate) fn mean(&self) -> Times {
        self.sum.times(1.0 / self.ranks as f64)
    }

    /// How long the mean rank would wait for the slowest, were communication free.
    pub(crate) fn spread(&self) -> f64 {
        self.slowest.1.busy() - self.mean().busy()
    }

    pub(crate) fn straggler(&self) -> Option<Straggler> {
        let (rank, own) = self.slowest;
        if self.ranks == 1 {
            return None;
        }
        let others = self.sum.plus(own.times(-1.0)).times(1.0 / (self.ranks - 1) as f64);
        let data = own.data - others.data;
        let compute = own.compute - others.compute;
        let seconds = data + compute;
        let cause = if data > compute { Cause::Data } else { Cause::Compute };
        (seconds >= LEAST_SECONDS.max(LEAST_SHARE * self.mean().total())).then_some(Straggler {
            rank,
            seconds,
            cause,
        })
    }
}

impl Merge for Pace {
    fn merge(self, later: Self) -> Self {
        let slowest =
            if later.slowest.1.busy() > self.slowest.1.busy() { later.slowest } else { self.slowest };
        Self { ranks: self.ranks + later.ranks, sum: self.sum.plus(later.sum), slowest }
    }
}
