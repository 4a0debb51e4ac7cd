//! Counts what this process's steps ask of a device beside kernels, so that tests can set limits on it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Something that takes the host's time.
#[derive(Debug, Clone, Copy)]
pub enum Cost {
    /// A wait for a value from the device.
    Read,
    /// A wait until Burn's queue of operations has been handed to the device.
    Flush,
    /// A table copied to the device.
    Upload,
    /// A CUDA event made.
    Event,
    /// A wait for all ranks' answers over the control plane.
    RoundTrip,
}

static COUNTS: [AtomicU64; 5] = [const { AtomicU64::new(0) }; 5];

/// Counts one more of `cost`.
pub fn count(cost: Cost) {
    COUNTS[cost as usize].fetch_add(1, Relaxed);
}

/// The counts since the last call, in the order of [`Cost`].
pub fn take() -> [u64; 5] {
    COUNTS.each_ref().map(|count| count.swap(0, Relaxed))
}
