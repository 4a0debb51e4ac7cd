//! The memory that this process can get. Asking for more would abort it, or have it killed.

use rustix::process::{Resource, getrlimit};
use sysinfo::System;

/// Anything up to this size is not worth asking the system about.
const SMALL_BYTES: u64 = 64 << 20;

/// The error goes on from its subject.
pub(crate) fn check(bytes: u64) -> Result<(), String> {
    if bytes <= SMALL_BYTES {
        return Ok(());
    }
    let system = memory();
    let with_swap = |memory: u64| memory.saturating_add(system.total_swap());
    let limits = [
        (getrlimit(Resource::As).current, "`ulimit -v`"),
        (getrlimit(Resource::Data).current, "`ulimit -d`"),
        (Some(with_swap(system.total_memory())), "this machine"),
        (system.cgroup_limits().map(|limits| with_swap(limits.total_memory)), "this container"),
    ];
    match limits.into_iter().filter_map(|(limit, name)| Some((limit?, name))).min() {
        Some((limit, name)) if bytes > limit => Err(format!(
            "needs at least {} MiB of memory on a rank, and the limit of {name} is {} MiB",
            bytes >> 20,
            limit >> 20
        )),
        _ => Ok(()),
    }
}

/// Refuses what does not fit beside all that is in use now, even with swap.
pub(crate) fn check_free(bytes: usize) -> Result<(), String> {
    if bytes as u64 <= SMALL_BYTES {
        return Ok(());
    }
    let free = free_bytes() + memory().free_swap() as usize;
    if bytes > free {
        return Err(format!("that takes {} MiB where {} MiB are free", bytes >> 20, free >> 20));
    }
    Ok(())
}

/// What all processes of this machine, or of this container, can still take without swapping.
pub(crate) fn free_bytes() -> usize {
    let system = memory();
    let limits = [system.cgroup_limits(), burn_ddp_common::process::cgroup_limits()];
    let free = limits.into_iter().flatten().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    free.fold(system.available_memory(), u64::min) as usize
}

fn memory() -> System {
    let mut system = System::new();
    system.refresh_memory();
    system
}
