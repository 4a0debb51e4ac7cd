//! Says what a long wait is for.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use crate::say;

const FIRST: Duration = Duration::from_secs(5);
const LATER: Duration = Duration::from_secs(60);

/// Repeats a message about a wait, until it is dropped or there is nothing more to say.
pub(crate) struct Reminder(#[expect(dead_code, reason = "dropping it ends the thread")] Sender<()>);

impl Reminder {
    pub(crate) fn start(line: impl Fn() -> Option<String> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        crate::threads::spawn(move || {
            let mut pause = FIRST;
            while receiver.recv_timeout(pause) == Err(RecvTimeoutError::Timeout)
                && let Some(line) = line()
            {
                say::warn(line);
                pause = LATER;
            }
        });
        Self(sender)
    }
}
