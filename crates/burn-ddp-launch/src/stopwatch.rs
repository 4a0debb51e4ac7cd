//! A clock that stands still while the process is suspended.

use std::time::{Duration, Instant};

/// A longer gap between two readings is taken for a suspension.
const LONGEST_GAP: Duration = Duration::from_secs(2);

/// It must be read more often than [`LONGEST_GAP`].
pub(crate) struct Stopwatch {
    read_at: Instant,
    awake: Duration,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self { read_at: Instant::now(), awake: Duration::ZERO }
    }

    pub(crate) fn elapsed(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.read_at, Instant::now());
        self.awake += (self.read_at - before).min(LONGEST_GAP);
        self.awake
    }
}
