//! The variables through which NCCL, MPI and Burn take some of their settings.
//!
//! `set_var` can free the list of variables under a C library's thread that is reading it. So a change here makes
//! a new list, points `environ` at it in one store, and never frees the old one.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use burn_ddp_launch::internal::lock;

#[cfg(feature = "gpu")]
const DEFAULT_DEVICE: &str = "BURN_DEVICE";

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// `None` removes the variable.
fn change(name: &str, value: Option<&str>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    let start = format!("{name}=");
    let entry =
        value.map(|value| CString::new(format!("{start}{value}")).expect("a variable has no zero byte"));
    // SAFETY: `environ` is an aligned pointer, which others only read. Changing the environment beside other
    // threads is already unsafe for whoever does it.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let mut list = Vec::new();
    let mut next = current.load(Ordering::Acquire);
    // SAFETY: the list is null, or has C strings up to a null.
    unsafe {
        while !next.is_null() && !(*next).is_null() {
            if !CStr::from_ptr(*next).to_bytes().starts_with(start.as_bytes()) {
                list.push(*next);
            }
            next = next.add(1);
        }
    }
    list.extend(entry.map(|entry| entry.into_raw().cast_const()));
    list.push(std::ptr::null());
    current.store(list.leak().as_mut_ptr(), Ordering::Release);
}

/// New values of variables. `None` removes one.
pub(super) type Changes = BTreeMap<String, Option<String>>;

/// Runs `work` with these changes, and then undoes them.
pub(super) fn during<T>(changes: &Changes, work: impl FnOnce() -> T) -> T {
    let before: Changes = changes.keys().map(|name| (name.clone(), std::env::var(name).ok())).collect();
    let apply = |changes: &Changes| changes.iter().for_each(|(name, value)| change(name, value.as_deref()));
    apply(changes);
    let result = work();
    apply(&before);
    result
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
    change("NCCL_HOSTID", Some(&format!("burn-ddp-rank-{rank}")));
    if is_one_machine {
        add("NCCL_SOCKET_IFNAME", "lo");
        add("NCCL_IB_DISABLE", "1");
    }
}

/// Runs `load` while Burn's default device is the host, and not GPU 0.
pub fn on_the_host<T>(load: impl FnOnce() -> T) -> T {
    #[cfg(feature = "gpu")]
    if std::env::var_os(DEFAULT_DEVICE).is_some() {
        return during(&Changes::from([(DEFAULT_DEVICE.into(), Some("flex".into()))]), load);
    }
    load()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_a_thread_is_reading_outlives_every_change() {
        // SAFETY: it only reads the pointer.
        let old = unsafe { environ };
        // SAFETY: the list has at least `PATH`.
        let first = || unsafe { CStr::from_ptr(*old) }.to_owned();
        let before = first();
        for number in 0..200 {
            change(&format!("BURN_DDP_TEST_{}", number / 2), Some(&number.to_string()));
        }
        assert_eq!(first(), before);
        assert_eq!(std::env::var("BURN_DDP_TEST_7").unwrap(), "15");
        assert_eq!(std::env::vars().filter(|(name, _)| name == "BURN_DDP_TEST_7").count(), 1);
    }
}
