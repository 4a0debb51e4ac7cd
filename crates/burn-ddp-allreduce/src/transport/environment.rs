//! The variables through which NCCL, MPI and Burn take some of their settings.
//!
//! Every change takes the standard library's lock, so it is safe beside any Rust thread. A C library reads without that
//! lock, and adding a variable can free the list under it. So variables are added or removed only while a group starts.
//! During training a value is only replaced, which leaves the list where it is.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

#[cfg(feature = "gpu")]
const DEFAULT_DEVICE: &str = "BURN_DEVICE";

/// `None` removes the variable.
fn change(name: &str, value: Option<impl AsRef<OsStr>>) {
    // SAFETY: see above. `GroupConfig::init` tells a program to call it before a C library starts threads.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// New values of variables. `None` removes one.
pub(super) type Changes = BTreeMap<String, Option<String>>;

/// The earlier values, which come back when it is dropped.
struct Undo<'a>(Vec<(&'a str, Option<OsString>)>);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|(name, value)| change(name, value.as_ref()));
    }
}

/// Runs `work` with these changes, and then undoes them, also after a panic.
pub(super) fn during<T>(changes: &Changes, work: impl FnOnce() -> T) -> T {
    let _undo = Undo(changes.keys().map(|name| (name.as_str(), std::env::var_os(name))).collect());
    changes.iter().for_each(|(name, value)| change(name, value.as_ref()));
    work()
}

/// Runs `work` while the variable has this value, if it has any. So it may be called beside a C library's threads.
#[cfg(any(feature = "gpu", test))]
fn replacing<T>(name: &str, value: &str, work: impl FnOnce() -> T) -> T {
    // A second thread would take the first one's value for the program's, and put it back for good.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = burn_ddp_launch::internal::lock(&TURN);
    let changes = std::env::var_os(name).map(|_| (name.into(), Some(value.into())));
    during(&Changes::from_iter(changes), work)
}

#[cfg(feature = "gpu")]
fn add(name: &str, value: &str) {
    if std::env::var_os(name).is_none() {
        change(name, Some(value));
    }
}

/// Must come before NCCL starts.
#[cfg(feature = "gpu")]
pub(crate) fn prepare() {
    // Connecting on first use would make that call wait for its peers.
    #[cfg(feature = "cuda")]
    add("NCCL_RUNTIME_CONNECT", "0");
    // This is Burn's own choice, written down so that `on_the_host` can change it.
    add(DEFAULT_DEVICE, if cfg!(feature = "cuda") { "cuda" } else { "wgpu" });
}

/// NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk over TCP.
#[cfg(feature = "cuda")]
pub(super) fn pose_as_own_machine(rank: usize, is_one_machine: bool) {
    change("NCCL_HOSTID", Some(format!("burn-ddp-rank-{rank}")));
    if is_one_machine {
        add("NCCL_SOCKET_IFNAME", "lo");
        add("NCCL_IB_DISABLE", "1");
    }
}

/// Runs `load` while Burn's default device is the host, and not GPU 0.
pub fn on_the_host<T>(load: impl FnOnce() -> T) -> T {
    #[cfg(feature = "gpu")]
    return replacing(DEFAULT_DEVICE, "flex", load);
    #[cfg(not(feature = "gpu"))]
    load()
}

#[cfg(test)]
mod tests {
    use super::*;

    unsafe extern "C" {
        static environ: *const *const std::ffi::c_char;
    }

    #[test]
    fn replacing_a_value_leaves_the_list_in_place_and_is_undone_on_any_thread_or_panic() {
        const NAME: &str = "BURN_DDP_TEST_REPLACED";
        // SAFETY: it only reads the pointer, which no other test changes.
        let list = || unsafe { (&raw const environ).read_volatile() }.addr();
        assert_eq!(replacing(NAME, "ours", || std::env::var_os(NAME)), None);
        change(NAME, Some("the program's"));
        let before = list();
        let replace = |value: &str| {
            for _ in 0..2000 {
                let seen = replacing(NAME, value, || {
                    std::thread::yield_now();
                    (std::env::var(NAME).unwrap(), list())
                });
                assert_eq!(seen, (value.into(), before));
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| replace("one"));
            replace("another");
        });
        assert!(std::panic::catch_unwind(|| replacing(NAME, "ours", || panic!("a damaged record"))).is_err());
        assert_eq!(std::env::var(NAME).unwrap(), "the program's");
    }
}
