//! What every system can say of a process. A process that has gone gives `None` or `false`.
//!
//! Linux reads the process's status itself for what `sysinfo` lacks, and for what is asked many times a second:
//! `sysinfo` reads the whole machine's `/proc/stat` for each answer.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Once;

use rustix::process::{Resource, getrlimit, setrlimit};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

use crate::{is_linux, proc};

const SIGHUP: i32 = 1;

fn ask<T>(pid: u32, what: ProcessRefreshKind, read: impl FnOnce(&Process) -> T) -> Option<T> {
    // On Linux, `sysinfo` raises the limit on open files at its first use, and every rank would inherit that.
    static FIRST_USE: Once = Once::new();
    FIRST_USE.call_once(|| {
        let limit = getrlimit(Resource::Nofile);
        sysinfo::set_open_files_limit(0);
        let _ = setrlimit(Resource::Nofile, limit);
    });
    let pid = Pid::from_u32(pid);
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, what.without_tasks());
    system.process(pid).map(read)
}

/// Whether a signal has stopped it.
pub fn is_stopped(pid: u32) -> bool {
    if is_linux() {
        return proc::state(pid) == Some('T');
    }
    ask(pid, ProcessRefreshKind::nothing(), Process::status) == Some(ProcessStatus::Stop)
}

/// The id of its parent.
pub fn parent(pid: u32) -> Option<u32> {
    ask(pid, ProcessRefreshKind::nothing(), Process::parent)?.map(Pid::as_u32)
}

/// Whether it was started with the variable `name`.
pub fn has_variable(pid: u32, name: &str) -> bool {
    let start = format!("{name}=");
    let has_it = |process: &Process| {
        process.environ().iter().any(|entry| entry.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    ask(pid, ProcessRefreshKind::nothing().with_environ(UpdateKind::Always), has_it) == Some(true)
}

/// The bytes of this process that are resident now.
pub fn resident_bytes() -> Option<usize> {
    if is_linux() {
        return status_bytes("VmRSS");
    }
    ask(std::process::id(), ProcessRefreshKind::nothing().with_memory(), |process| process.memory() as usize)
}

/// The most bytes of this process that have been resident. Only Linux says.
pub fn peak_resident_bytes() -> Option<usize> {
    is_linux().then(|| status_bytes("VmHWM"))?
}

/// The memory limits of this process's own control group, which a batch system or systemd sets.
pub fn cgroup_limits() -> Option<sysinfo::CGroupLimits> {
    ask(std::process::id(), ProcessRefreshKind::nothing(), Process::cgroup_limits)?
}

fn status_bytes(name: &str) -> Option<usize> {
    let kibibytes: usize = proc::status("self", name)?.strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}

/// Whether this process ignores SIGHUP, as it does under `nohup`.
pub fn ignores_hangups() -> bool {
    if is_linux() {
        let mask = proc::status("self", "SigIgn").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        return mask.is_some_and(|mask| mask >> (SIGHUP - 1) & 1 == 1);
    }
    // A child inherits an ignored signal, and so outlives its own.
    let child = Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).status();
    child.is_ok_and(|status| status.signal() != Some(SIGHUP))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::Stdio;

    use super::*;

    #[test]
    fn a_child_has_its_parent_and_its_variables_and_can_be_stopped() {
        let mut command = Command::new("sh");
        command.args(["-c", "echo; kill -STOP $$"]).env("MARK", "1").stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let pid = child.id();
        let has_stopped = (0..6000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            is_stopped(pid)
        });
        let facts = (has_stopped, parent(pid), has_variable(pid, "MARK"), has_variable(pid, "MAR"));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(facts, (true, Some(std::process::id()), true, false));
        assert_eq!((is_stopped(pid), parent(pid)), (false, None));
        assert!(!is_stopped(std::process::id()));
    }

    #[test]
    fn asking_about_a_process_leaves_the_limit_on_open_files() {
        let limit = rustix::process::Rlimit { current: Some(200), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        assert!(parent(std::process::id()).is_some());
        assert_eq!(getrlimit(Resource::Nofile), limit);
    }

    #[test]
    fn memory_that_is_written_is_resident() {
        let before = resident_bytes().unwrap();
        let _memory = std::hint::black_box(vec![1u8; 64 << 20]);
        assert!((60 << 20..80 << 20).contains(&(resident_bytes().unwrap() - before)));
    }
}
