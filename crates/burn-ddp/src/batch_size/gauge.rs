//! Measures what a trial adds to this rank's memory.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use burn::tensor::Device;
use burn_ddp_common::process::resident_bytes;

use crate::peak_bytes;

/// A process fills a few megabytes in this time.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// Reads this rank's memory: a GPU's pool, or else the resident size.
pub(super) struct Gauge {
    device: Device,
    pub(super) start: usize,
}

impl Gauge {
    pub(super) fn start(device: Device) -> Self {
        let gauge = Self { device, start: 0 };
        gauge.release();
        Self { start: gauge.held(), ..gauge }
    }

    pub(super) fn is_of_host(&self) -> bool {
        self.device == Device::flex()
    }

    /// Gives back what the allocator has kept.
    fn release(&self) {
        burn_ddp_kernels::return_freed_memory();
        self.device.memory_cleanup();
    }

    /// With what the allocator has kept.
    fn held(&self) -> usize {
        _ = self.device.sync();
        let reserved = self
            .device
            .memory_pool_usage()
            .filter(|_| !self.is_of_host())
            .map(|pool| pool.bytes_reserved as usize);
        reserved.or_else(resident_bytes).unwrap_or(0)
    }

    pub(super) fn in_use(&self) -> usize {
        self.held().saturating_sub(self.start)
    }

    /// Runs `trial`. On the host, another thread calls `alarm` as soon as the trial has added so many `bytes`.
    pub(super) fn with_alarm<T>(
        &self,
        bytes: usize,
        alarm: impl FnOnce() + Send,
        trial: impl FnOnce() -> T,
    ) -> T {
        if !self.is_of_host() {
            return trial();
        }
        let most = self.start.saturating_add(bytes);
        std::thread::scope(|scope| {
            let (_until_done, done) = mpsc::channel::<()>();
            scope.spawn(move || {
                while done.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                    if resident_bytes().is_some_and(|held| held > most) {
                        return alarm();
                    }
                }
            });
            trial()
        })
    }

    pub(super) fn watch(&self) -> Peak<'_> {
        self.release();
        Peak { gauge: self, record: peak_bytes(&self.device), most: 0 }
    }
}

/// The most that a trial has added.
pub(super) struct Peak<'a> {
    gauge: &'a Gauge,
    /// The process's own peak before it. That says something only if the trial passes it.
    record: Option<usize>,
    most: usize,
}

impl Peak<'_> {
    pub(super) fn look(&mut self) {
        self.most = self.most.max(self.gauge.in_use());
    }

    pub(super) fn end(mut self) -> usize {
        self.look();
        let record = peak_bytes(&self.gauge.device).filter(|record| Some(*record) > self.record);
        self.gauge.release();
        self.most.max(record.unwrap_or(0).saturating_sub(self.gauge.start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_that_passes_its_room_raises_the_alarm_while_it_still_runs() {
        let gauge = Gauge::start(Device::flex());
        gauge.with_alarm(usize::MAX, || panic!("it fits"), || std::thread::sleep(10 * LOOK_EVERY));
        let (alarm, heard) = mpsc::channel();
        let trial = || {
            let _memory = std::hint::black_box(vec![1u8; 256 << 20]);
            heard.recv_timeout(Duration::from_secs(60))
        };
        gauge.with_alarm(16 << 20, || alarm.send(()).unwrap(), trial).unwrap();
    }
}
