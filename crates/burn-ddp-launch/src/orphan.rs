//! Makes a rank die with its launcher, even one that was killed outright.

use std::sync::Once;
use std::time::Duration;

use rustix::process::{self, Pid, Signal};

/// Asks the kernel to kill this process when its parent dies. This survives `exec`, and works
/// even while the process is frozen. It lapses if the calling thread ends. Only Linux can do it.
pub fn die_with_parent() {
    #[cfg(target_os = "linux")]
    if burn_ddp_common::is_linux() {
        let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
    }
}

/// Kills this process once `pid` is gone, also where a wrapper script stands between them.
pub(crate) fn watch_launcher(pid: i32) {
    static STARTED: Once = Once::new();
    let Some(launcher) = Pid::from_raw(pid.max(0)) else { return };
    STARTED.call_once(|| {
        let parent = process::getppid();
        crate::threads::spawn(move || {
            die_with_parent();
            while process::getppid() == parent
                && process::test_kill_process(launcher) != Err(rustix::io::Errno::SRCH)
            {
                std::thread::sleep(Duration::from_millis(200));
            }
            let _ = process::kill_process(process::getpid(), Signal::KILL);
        });
    });
}
