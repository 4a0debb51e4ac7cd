//! The variables through which alone NCCL and Burn can be told some things.
//!
//! `set_var` can free the list of variables under a C library's thread that is reading it. So a change here makes
//! a new list, points `environ` at it in one store, and never frees the old one.

use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use burn_ddp_launch::internal::lock;

const DEFAULT_DEVICE: &str = "BURN_DEVICE";

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

fn set(name: &str, value: &str) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    let start = format!("{name}=");
    let entry = CString::new(format!("{start}{value}")).expect("a variable has no zero byte");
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
    list.extend([entry.into_raw().cast_const(), std::ptr::null()]);
    current.store(list.leak().as_mut_ptr(), Ordering::Release);
}

fn add(name: &str, value: &str) {
    if std::env::var_os(name).is_none() {
        set(name, value);
    }
}

/// Must come before NCCL starts.
pub(crate) fn prepare() {
    // Connecting on first use would make that call wait for its peers.
    add("NCCL_RUNTIME_CONNECT", "0");
    add(DEFAULT_DEVICE, "cuda");
}

/// NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk over TCP.
pub(super) fn pose_as_own_machine(rank: usize, is_one_machine: bool) {
    set("NCCL_HOSTID", &format!("burn-ddp-rank-{rank}"));
    if is_one_machine {
        add("NCCL_SOCKET_IFNAME", "lo");
        add("NCCL_IB_DISABLE", "1");
    }
}

/// Runs `load` while Burn's default device is the host, and not GPU 0.
pub fn on_the_host<T>(load: impl FnOnce() -> T) -> T {
    let Ok(before) = std::env::var(DEFAULT_DEVICE) else { return load() };
    set(DEFAULT_DEVICE, "flex");
    let result = load();
    set(DEFAULT_DEVICE, &before);
    result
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
            set(&format!("BURN_DDP_TEST_{}", number / 2), &number.to_string());
        }
        assert_eq!(first(), before);
        assert_eq!(std::env::var("BURN_DDP_TEST_7").unwrap(), "15");
        assert_eq!(std::env::vars().filter(|(name, _)| name == "BURN_DDP_TEST_7").count(), 1);
    }
}
