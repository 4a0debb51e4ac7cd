//! A child process whose output is kept, and which never outlives its test.

use std::net::UdpSocket;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use burn_ddp_common::proc::{children, state};
use rustix::process::{Pid, Signal, kill_process};

/// Generous, because tests share a few cores. Only a hang reaches it.
const DEADLINE: Duration = Duration::from_secs(240);

/// A process that is killed when dropped.
pub struct Running {
    child: Child,
    log: tempfile::NamedTempFile,
}

/// How a process ended.
pub struct Ended {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output and error, together.
    pub output: String,
}

impl Ended {
    /// The output of a process that must have succeeded.
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert!(self.status.success(), "{}:\n{}", self.status, self.output);
        self.output
    }

    /// The output of a process that must have failed, and not by a panic.
    #[track_caller]
    pub fn failed(self) -> String {
        assert!(!self.status.success() && !self.output.contains("panicked"), "{}", self.output);
        self.output
    }
}

impl Running {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().expect("a temporary file");
        let sink = || log.as_file().try_clone().expect("a second handle");
        let child = command.stdin(Stdio::null()).stdout(sink()).stderr(sink()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), log }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its output so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).expect("the log")).into_owned()
    }

    /// Waits until it has printed `text`.
    pub fn wait_for(&mut self, text: &str) {
        poll(|| self.has_ended() || self.output().contains(text));
        crate::assert_mentions(self.output(), &[text]);
    }

    /// The ids of its direct children, oldest first.
    pub fn children(&self) -> Vec<u32> {
        children(self.pid())
    }

    /// Waits for its end.
    pub fn finish(mut self) -> Ended {
        assert!(poll(|| self.has_ended()), "it hung:\n{}", self.output());
        self.kill()
    }

    pub(crate) fn kill(mut self) -> Ended {
        let _ = self.child.kill();
        Ended { status: self.child.wait().expect("its status"), output: self.output() }
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("its status").is_some()
    }

    pub(crate) fn is_frozen(&self) -> bool {
        state(self.pid()) == Some('T')
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A port for a job that the test starts. It is below those that the system hands out, and those that jobs derive.
pub fn free_port() -> u16 {
    let ports = 10_000..20_000;
    let start = std::process::id() as usize * 64 % ports.len();
    // Holding the same number in UDP keeps other tests off it, and leaves it free in TCP.
    let reserve = |port: &u16| UdpSocket::bind(("127.0.0.1", *port)).map(std::mem::forget).is_ok();
    ports.clone().skip(start).chain(ports).find(reserve).expect("a free port")
}

/// Whether `pid` exists and is not a zombie.
pub fn is_alive(pid: u32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

/// Sends `which` to a process that the test started.
pub fn signal(pid: u32, which: Signal) {
    kill_process(Pid::from_raw(pid as i32).expect("a process id"), which).expect("a live process");
}

/// Waits for `condition`, and fails the test at the deadline.
#[track_caller]
pub fn wait_until(condition: impl FnMut() -> bool) {
    assert!(poll(condition), "still waiting after {DEADLINE:?}");
}

pub(crate) fn poll(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > DEADLINE {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}
