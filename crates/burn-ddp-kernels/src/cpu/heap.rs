//! Tells glibc's allocator when to keep freed memory, and when to return it.
//!
//! Unlike a pool of our own tensors, this helps Burn's tensors too, and blocks of all sizes share one heap.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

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

/// For a smaller allocation, reading `/proc` would cost more than a trim could save.
const LARGE_BYTES: usize = 1 << 20;
const GROWTH_BYTES: usize = 8 << 20;

// These are statics, because the heap belongs to the whole process.
/// The lowest resident size since the last trim.
static LOWEST_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The most that has been in use at a trim, with the allocation that caused it.
static NEEDED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The most memory that a forward pass has taken for its activations.
static ACTIVATION_BYTES: AtomicUsize = AtomicUsize::new(0);

fn resident() -> usize {
    burn_ddp_common::process::resident_bytes().unwrap_or(0)
}

/// Before a large allocation, returns the heap's holes to the system if the process is growing past what it
/// has been seen to need. Sharding frees many large blocks: without this, a rank's peak is about a third above
/// what it holds.
///
/// Free memory up to the size of the activations is kept. The next forward pass wants that memory again, and faulting
/// it in
/// at every step takes a third of a transformer's time.
pub fn make_room(bytes: usize) {
    if bytes < LARGE_BYTES {
        return;
    }
    let now = resident();
    let has_grown = now > LOWEST_BYTES.fetch_min(now, Relaxed) + GROWTH_BYTES;
    if has_grown && now + bytes > NEEDED_BYTES.load(Relaxed) + ACTIVATION_BYTES.load(Relaxed) {
        return_freed_memory();
        let in_use = resident();
        LOWEST_BYTES.store(in_use, Relaxed);
        NEEDED_BYTES.fetch_max(in_use + bytes, Relaxed);
    }
}

/// Measures a job's next forward pass, for [`make_room`].
#[derive(Debug)]
pub struct ForwardPass(usize);

impl ForwardPass {
    /// Call this once the model's state is in place.
    pub fn expect() -> Self {
        return_freed_memory();
        Self(resident())
    }

    /// Call this as backward starts. `others` are the bytes of the growth that may be weights and gradients, and not
    /// activations.
    pub fn end(self, others: usize) {
        return_freed_memory();
        ACTIVATION_BYTES.fetch_max(resident().saturating_sub(self.0 + others), Relaxed);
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
