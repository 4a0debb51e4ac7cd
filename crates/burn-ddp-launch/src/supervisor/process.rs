//! One rank as a child process, with its output labelled.

use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use burn_ddp_common::process::is_stopped;
use rustix::process::{Pid, Signal, kill_process};

use crate::notices::Presence;
use crate::signals::STOPS;

/// A line longer than this is passed on in pieces.
const LONGEST_LINE: u64 = 1 << 16;
/// A grandchild can hold a pipe open for ever.
const DRAIN: Duration = Duration::from_secs(1);
/// For a rank that never said how long it may be frozen.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct RankProcess {
    pub(super) rank: usize,
    pub(super) status: Option<ExitStatus>,
    pub(super) presence: Option<Presence>,
    frozen_since: Option<Duration>,
    child: Child,
    relays: Vec<JoinHandle<()>>,
}

impl RankProcess {
    pub(super) fn spawn(rank: usize, command: &mut Command) -> io::Result<Self> {
        // Rank 0 keeps a terminal, so that it can draw a progress bar.
        let output = |terminal: bool| if rank == 0 && terminal { Stdio::inherit() } else { Stdio::piped() };
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.stdout(output(io::stdout().is_terminal()));
        let mut child = command.stderr(output(io::stderr().is_terminal())).spawn()?;
        let stdout = child.stdout.take().map(|pipe| relay(rank, pipe, io::stdout()));
        let stderr = child.stderr.take().map(|pipe| relay(rank, pipe, io::stderr()));
        Ok(Self {
            rank,
            status: None,
            presence: None,
            frozen_since: None,
            child,
            relays: stdout.into_iter().chain(stderr).collect(),
        })
    }

    pub(super) fn poll(&mut self) {
        self.status = self.child.try_wait().ok().flatten();
    }

    pub(super) fn failure(&self) -> Option<ExitStatus> {
        self.status.filter(|status| !status.success())
    }

    /// The signal that the rank has stopped for by itself, going by an exit code of 128 plus that signal.
    pub(super) fn stopped_for(&self) -> Option<i32> {
        let code = self.status?.code()?;
        STOPS.into_iter().find(|signal| code == 128 + signal)
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    pub(super) fn was_killed(&self) -> bool {
        self.status.is_some_and(|status| status.signal().is_some())
    }

    pub(super) fn is_running(&self) -> bool {
        self.status.is_none() && !self.is_frozen()
    }

    fn is_frozen(&self) -> bool {
        let pids = [Some(self.child.id()), self.presence.as_ref().map(|presence| presence.pid)];
        pids.into_iter().flatten().any(is_stopped)
    }

    /// Returns the limit if the rank has been stopped by a signal for longer than that. A debugger's stop does not
    /// count.
    pub(super) fn frozen_too_long(&mut self, now: Duration) -> Option<Duration> {
        if !self.is_frozen() {
            self.forgive();
            return None;
        }
        let patience = self.presence.as_ref().map_or(DEFAULT_PATIENCE, |presence| presence.patience);
        (now - *self.frozen_since.get_or_insert(now) > patience).then_some(patience)
    }

    pub(super) fn forgive(&mut self) {
        self.frozen_since = None;
    }

    /// A rank that a script has put in the background ignores SIGINT, so that one goes on as SIGTERM.
    pub(super) fn pass_on(&self, signal: i32) {
        if self.status.is_none() {
            let _ = kill_process(
                Pid::from_child(&self.child),
                Signal::from_named_raw(signal)
                    .filter(|signal| *signal != Signal::INT)
                    .unwrap_or(Signal::TERM),
            );
        }
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let start = Instant::now();
        while !self.relays.iter().all(JoinHandle::is_finished) && start.elapsed() < DRAIN {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn relay(
    rank: usize,
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
) -> JoinHandle<()> {
    crate::threads::spawn(move || {
        let mut from = BufReader::new(from);
        loop {
            let mut line = format!("[rank {rank}] ").into_bytes();
            if !matches!(from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line), Ok(1..)) {
                return;
            }
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            // Keep reading even if nobody listens, or the rank would block on its pipe.
            let _ = to.write_all(&line);
        }
    })
}

pub(super) fn name(signal: i32) -> String {
    format!("signal {signal} ({})", signal_hook::low_level::signal_name(signal).unwrap_or("unknown"))
}

/// How a process ended, in words, and as the exit code that a shell would give.
pub(super) fn describe(status: ExitStatus) -> (String, i32) {
    match (status.signal(), status.code().unwrap_or(1)) {
        (Some(signal), _) => (format!("was killed by {}", name(signal)), 128 + signal),
        (None, code) => (format!("failed with exit code {code}"), code),
    }
}
