//! Runs numbered jobs ahead on threads, and hands their results over in order.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

/// Results that a thread may have ready, beside the one it holds.
const AHEAD: usize = 2;

pub(super) struct Prefetch<T> {
    job: Arc<dyn Fn(usize) -> T + Send + Sync>,
    first: usize,
    /// The threads take turns, from the job `first` on. Dropping these ends the threads.
    results: Vec<Receiver<T>>,
}

impl<T: Send + 'static> Prefetch<T> {
    pub(super) fn start(
        jobs: Range<usize>,
        threads: usize,
        job: impl Fn(usize) -> T + Send + Sync + 'static,
    ) -> Self {
        let job: Arc<dyn Fn(usize) -> T + Send + Sync> = Arc::new(job);
        let threads = threads.min(jobs.len());
        let spawn = |first| {
            let job = job.clone();
            let (sender, receiver) = sync_channel(AHEAD);
            std::thread::spawn(move || {
                (first..jobs.end).step_by(threads).all(|number| sender.send(job(number)).is_ok())
            });
            receiver
        };
        Self { results: (jobs.start..jobs.start + threads).map(spawn).collect(), first: jobs.start, job }
    }

    /// Jobs must be taken in order. `None` means that the job panicked.
    pub(super) fn take(&self, number: usize) -> Option<T> {
        match self.results.len() {
            0 => Some((self.job)(number)),
            threads => self.results[(number - self.first) % threads].recv().ok(),
        }
    }
}
