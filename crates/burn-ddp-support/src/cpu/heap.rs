//! Keeps the resident size near the bytes in use while buckets come and go.
//!
//! glibc keeps freed blocks of up to 32 MiB in its heap, and sharding frees many: without this, a
//! rank's peak is about a third above what it holds.

/// Smaller buffers are not worth a look at `/proc`.
const LARGE_BYTES: usize = 1 << 20;

/// Before a large allocation, returns the heap's holes to the system if the process has grown since
/// they were last returned. Memory that is merely being reused stays, and is not faulted in again.
pub fn make_room(bytes: usize) {
    if bytes >= LARGE_BYTES {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        trim_if_grown();
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code, reason = "the allocator has no safe interface")]
fn trim_if_grown() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    const GROWTH_BYTES: usize = 8 << 20;
    // The heap belongs to the process, so this does too.
    static LOWEST_BYTES: AtomicUsize = AtomicUsize::new(0);

    let resident = || crate::resident::bytes().unwrap_or(0);
    let now = resident();
    if now > LOWEST_BYTES.fetch_min(now, Relaxed) + GROWTH_BYTES {
        // SAFETY: it has no preconditions, takes the allocator's locks, and touches only free blocks.
        unsafe { libc::malloc_trim(0) };
        LOWEST_BYTES.store(resident(), Relaxed);
    }
}
