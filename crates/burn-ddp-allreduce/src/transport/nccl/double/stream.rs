//! The stream for collectives, which is a thread.

use std::sync::LazyLock;
use std::sync::mpsc::{self, Sender};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// Puts `job` on the stream for collectives.
pub(crate) fn launch(job: Job) {
    static STREAM: LazyLock<Sender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || jobs.into_iter().for_each(|job| job()));
        sender
    });
    STREAM.send(job).unwrap();
}
