//! Ends the deadlock of a recomputed block that uses a tracked tensor from outside.
//!
//! Backward holds the lock of its graph while the block runs again, and Burn takes that lock for any operation on a
//! tensor of the graph. Burn shows neither the operation nor the lock. So a thread watches for the symptom: the
//! block's thread sleeps on a lock, no other thread is at work, and no rank is being waited for.

use std::collections::BTreeMap;
use std::fs;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Once};
use std::time::Duration;

use burn_ddp_allreduce::internal::is_waiting_for_ranks;
use burn_ddp_launch::internal::{exit_at_once, lock, say, spawn};

const POLL: Duration = Duration::from_millis(100);
/// How many polls in a row must find the process asleep.
const POLLS: u32 = 20;
/// The exit code of a panic.
const EXIT_CODE: i32 = 101;

#[derive(Clone)]
struct Block {
    thread: PathBuf,
    caller: &'static Location<'static>,
    is_on_the_cpu: bool,
}

/// The blocks that are running again, by a number of their own.
static RUNNING: Mutex<BTreeMap<u64, Block>> = Mutex::new(BTreeMap::new());

thread_local!(static THREAD: Option<PathBuf> = fs::canonicalize("/proc/thread-self").ok());

/// Runs a block's second forward pass.
pub(super) fn watch<T>(
    caller: &'static Location<'static>,
    is_on_the_cpu: bool,
    forward: impl FnOnce() -> T,
) -> T {
    static WATCHER: Once = Once::new();
    static NUMBERS: AtomicU64 = AtomicU64::new(0);
    struct Entry(u64);
    impl Drop for Entry {
        fn drop(&mut self) {
            lock(&RUNNING).remove(&self.0);
        }
    }
    let Some(thread) = THREAD.with(Clone::clone) else { return forward() };
    WATCHER.call_once(|| drop(spawn(keep_watch)));
    let entry = Entry(NUMBERS.fetch_add(1, Relaxed));
    lock(&RUNNING).insert(entry.0, Block { thread, caller, is_on_the_cpu });
    forward()
}

fn keep_watch() {
    let mut suspect = None;
    let mut polls = 0;
    loop {
        std::thread::sleep(POLL);
        let newest = lock(&RUNNING).last_key_value().map(|(number, block)| (*number, block.clone()));
        let Some((number, block)) = newest else { continue };
        let is_same_block = suspect.replace(number) == Some(number);
        polls = if is_same_block && is_stalled(&block.thread) { polls + 1 } else { 0 };
        if polls == POLLS {
            report(&block);
        }
    }
}

/// Names the block, and on the CPU ends the process. On a GPU the host may only be waiting for a long queue, so the
/// rank is left to the other ranks' deadline.
fn report(Block { caller, is_on_the_cpu, .. }: &Block) {
    let cure = "pass it among the inputs, or detach it";
    if *is_on_the_cpu {
        say::error(format!("recompute: the block at {caller} uses a tracked tensor from outside: {cure}"));
        exit_at_once(EXIT_CODE);
    }
    say::error(format!(
        "recompute: the block at {caller} is blocked. If it uses a tracked tensor from outside, {cure}"
    ));
}

fn is_stalled(thread: &Path) -> bool {
    let waits_in = fs::read_to_string(thread.join("wchan")).unwrap_or_default();
    let is_awake = |thread: &u32| burn_ddp_common::proc::state(thread) != Some('S');
    let awake = burn_ddp_common::proc::threads("self").into_iter().filter(is_awake);
    // This watcher is itself awake, so one awake thread is allowed.
    waits_in.contains("futex") && !is_waiting_for_ranks() && awake.count() <= 1
}
