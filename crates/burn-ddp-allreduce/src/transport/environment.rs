//! The variables through which alone NCCL and Burn can be told some things.
//!
//! Adding a variable can move the whole environment under a C library's thread that is reading it.
//! Replacing one swaps a pointer, and glibc never frees the old text. So all are added before CUDA
//! starts its threads, with values that change nothing, and later they are only replaced.

use crate::GroupConfig;

const DEFAULT_DEVICE: &str = "BURN_DEVICE";
/// Each one's value for a job that shares no GPU, and for one that does.
const WHEN_SHARING: [(&str, &str, &str); 2] =
    [("NCCL_SOCKET_IFNAME", "", "lo"), ("NCCL_IB_DISABLE", "0", "1")];
const HOST: &str = "NCCL_HOSTID";

fn set(name: &str, value: &str) {
    // SAFETY: Rust's readers take the standard library's lock, and the module's comment covers C's.
    unsafe { std::env::set_var(name, value) };
}

fn add(name: &str, value: &str) {
    if std::env::var_os(name).is_none() {
        set(name, value);
    }
}

/// Must come before the first CUDA call.
pub(crate) fn prepare(config: &GroupConfig) {
    add(DEFAULT_DEVICE, "cuda");
    // Connecting on first use would make that call wait for its peers.
    add("NCCL_RUNTIME_CONNECT", "0");
    if config.share_gpus {
        WHEN_SHARING.iter().for_each(|(name, neutral, _)| add(name, neutral));
        // NCCL's own id of a host is made of the same two.
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        add(HOST, &format!("{}{}", rustix::system::uname().nodename().to_string_lossy(), boot.trim()));
    }
}

/// NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk over TCP.
pub(super) fn pose_as_own_machine(rank: usize, is_one_machine: bool) {
    set(HOST, &format!("burn-ddp-rank-{rank}"));
    for (name, neutral, sharing) in WHEN_SHARING {
        if is_one_machine && std::env::var_os(name).is_some_and(|value| value == neutral) {
            set(name, sharing);
        }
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
