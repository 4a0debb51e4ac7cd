//! Tells glibc's allocator when to keep freed memory, and when to return it.

/// Keeps freed tensors' memory for the next step. By default glibc returns the top of its heap whenever
/// backward has emptied it, and every step then faults its activations in afresh.
///
/// It leaves alone a process whose environment tunes the allocator.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(raise_thresholds);
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code, reason = "the allocator has no safe interface")]
fn raise_thresholds() {
    let tunes = ["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "GLIBC_TUNABLES"];
    if tunes.iter().all(|name| std::env::var_os(name).is_none()) {
        // SAFETY: both take the allocator's lock, and change only where later blocks come from and go.
        unsafe {
            libc::mallopt(libc::M_MMAP_MAX, 0);
            libc::mallopt(libc::M_TRIM_THRESHOLD, libc::c_int::MAX);
        }
    }
}

/// Smaller buffers are not worth a look at `/proc`.
const LARGE_BYTES: usize = 1 << 20;

/// Before a large allocation, returns the heap's holes to the system if the process has grown since
/// they were last returned. Memory that is merely being reused stays, and is not faulted in again.
///
/// Sharding frees many large blocks: without this, a rank's peak is about a third above what it holds.
pub fn make_room(bytes: usize) {
    if bytes >= LARGE_BYTES {
        trim_if_grown();
    }
}

fn trim_if_grown() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    const GROWTH_BYTES: usize = 8 << 20;
    // The heap belongs to the process, so this does too.
    static LOWEST_BYTES: AtomicUsize = AtomicUsize::new(0);

    let resident = || crate::resident::bytes().unwrap_or(0);
    let now = resident();
    if now > LOWEST_BYTES.fetch_min(now, Relaxed) + GROWTH_BYTES {
        return_freed_memory();
        LOWEST_BYTES.store(resident(), Relaxed);
    }
}

/// Returns the heap's holes to the system, so that the resident size is what is in use.
#[allow(unsafe_code, reason = "the allocator has no safe interface")]
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it has no preconditions, takes the allocator's locks, and touches only free blocks.
    unsafe {
        libc::malloc_trim(0);
    }
}
