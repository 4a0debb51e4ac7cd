//! Turns the first SIGTERM or SIGINT into a request to stop, and lets the second kill.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::LaunchError;

/// Ctrl-C reaches a rank from the terminal and again from its launcher. That is one request.
const ECHO: Duration = Duration::from_millis(250);

// Signal handlers belong to the process, so their state does too.
static LISTENERS: AtomicUsize = AtomicUsize::new(0);
static RECEIVED: AtomicI32 = AtomicI32::new(0);

/// While one of these lives, the first signal is only recorded.
pub struct StopSignal(());

impl StopSignal {
    /// Starts listening.
    pub fn listen() -> Result<Self, LaunchError> {
        static INSTALLED: OnceLock<Result<(), LaunchError>> = OnceLock::new();
        LISTENERS.fetch_add(1, SeqCst);
        let listener = Self(());
        INSTALLED.get_or_init(install).clone().map(|()| listener)
    }

    /// The signal that asked to stop, if one has.
    pub fn received(&self) -> Option<i32> {
        Some(RECEIVED.load(SeqCst)).filter(|signal| *signal != 0)
    }
}

impl Drop for StopSignal {
    fn drop(&mut self) {
        LISTENERS.fetch_sub(1, SeqCst);
    }
}

fn install() -> Result<(), LaunchError> {
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|error| LaunchError::system("catch signals", error))?;
    std::thread::spawn(move || {
        let mut first: Option<Instant> = None;
        for signal in signals.forever() {
            match first {
                None if LISTENERS.load(SeqCst) > 0 => {
                    first = Some(Instant::now());
                    RECEIVED.store(signal, SeqCst);
                }
                Some(first) if first.elapsed() < ECHO => {}
                _ => drop(signal_hook::low_level::emulate_default_handler(signal)),
            }
        }
    });
    Ok(())
}

/// Ends the process without running C libraries' exit handlers, which can wait for a stuck GPU.
pub fn exit_at_once(code: i32) -> ! {
    signal_hook::low_level::exit(code)
}
