//! Turns the first of some signals into a request to stop, and lets a second SIGTERM or SIGINT kill.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use crate::LaunchError;

/// The signals that ask a job to stop. Open MPI kills its ranks soon after it has passed on any of these but
/// SIGUSR1.
pub(crate) const STOPS: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGUSR1];
/// Ctrl-C reaches a rank from the terminal and again from a launcher. That is one request.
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
    let caught =
        STOPS.into_iter().filter(|signal| *signal != SIGHUP || !burn_ddp_common::process::ignores_hangups());
    let mut signals = Signals::new(caught).map_err(|error| LaunchError::system("catch signals", error))?;
    // Our launcher passes on a signal that its rank may have had too, at any delay. A second one kills the launcher,
    // and the rank with it.
    let is_supervised = std::env::var_os(crate::job::LAUNCHER_PORT).is_some();
    crate::threads::spawn(move || {
        let mut first: Option<Instant> = None;
        for signal in signals.forever() {
            match first {
                None if LISTENERS.load(SeqCst) > 0 => {
                    first = Some(Instant::now());
                    RECEIVED.store(signal, SeqCst);
                }
                Some(_) if is_supervised => {}
                // A terminal that closes hangs up more than once.
                Some(first) if first.elapsed() < ECHO || [SIGHUP, SIGUSR1].contains(&signal) => {}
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
