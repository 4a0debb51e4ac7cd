//! Runs numbered jobs ahead on threads, and hands their results over in order.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

/// Results that a thread may have ready, beside the one it holds.
const AHEAD: usize = 2;

pub(super) struct Prefetch<T> {
    job: Arc<dyn Fn(usize) -> T + Send + Sync>,
    /// Job `n` goes to thread `n % threads`. Dropping these ends the threads.
    results: Vec<Receiver<T>>,
}

impl<T: Send + 'static> Prefetch<T> {
    pub(super) fn start(
        jobs: usize,
        threads: usize,
        job: impl Fn(usize) -> T + Send + Sync + 'static,
    ) -> Self {
        let job: Arc<dyn Fn(usize) -> T + Send + Sync> = Arc::new(job);
        let threads = threads.min(jobs);
        let spawn = |first| {
            let job = job.clone();
            let (sender, receiver) = sync_channel(AHEAD);
            std::thread::spawn(move || {
                (first..jobs).step_by(threads).all(|number| sender.send(job(number)).is_ok())
            });
            receiver
        };
        Self { results: (0..threads).map(spawn).collect(), job }
    }

    /// Jobs must be taken in order. `None` means that the job panicked.
    pub(super) fn take(&self, number: usize) -> Option<T> {
        match self.results.len() {
            0 => Some((self.job)(number)),
            threads => self.results[number % threads].recv().ok(),
        }
    }
}
