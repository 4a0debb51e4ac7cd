//! Shares a kernel's tasks between the caller and Flex's thread pool.
//!
//! Each task writes its own part of the result, so the result does not depend on who ran which.
//! The number of threads may decide where tasks are cut, but never the order of a sum.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The elements that make a pass over memory worth handing to another thread.
pub(super) const TASK_ELEMENTS: usize = 1 << 14;

/// How long an idle thread stays awake. A kernel takes about this long, and waking takes a tenth of it.
const SPIN: Duration = Duration::from_millis(1);

/// The pool's threads that are in [`linger`].
static LINGERING: AtomicUsize = AtomicUsize::new(0);

/// A large task that runs on the same threads as a kernel's small tasks, which then even out the load.
pub(super) type Chore<'a> = Box<dyn FnOnce() + Send + 'a>;

pub(super) fn count() -> usize {
    rayon::current_num_threads()
}

/// How many items of `elements` each make one task.
pub(super) fn items_per_task(elements: usize) -> usize {
    TASK_ELEMENTS.div_ceil(elements.max(1))
}

/// Deals neighbouring items into lots. Lots shrink toward the end, so that threads finish together.
pub(super) fn in_lots<T>(items: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
    let mut items = items.into_iter().collect::<Vec<_>>().into_iter();
    let mut lots = Vec::new();
    while items.len() > 0 {
        let size = items.len().div_ceil(2 * count() - 1);
        lots.push(items.by_ref().take(size).collect());
    }
    lots
}

pub(super) fn for_each<T: Send>(tasks: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
    for_each_with(tasks, || (), |(), task| run(task));
}

/// Each thread that takes part makes itself one `scratch`.
pub(super) fn for_each_with<T: Send, S>(
    tasks: impl IntoIterator<Item = T>,
    scratch: impl Fn() -> S + Sync,
    run: impl Fn(&mut S, T) + Sync,
) {
    for_each_after(Vec::new(), tasks, scratch, run);
}

/// As [`for_each_with`], but `chores` are handed out first.
pub(super) fn for_each_after<T: Send, S>(
    chores: Vec<Chore>,
    tasks: impl IntoIterator<Item = T>,
    scratch: impl Fn() -> S + Sync,
    run: impl Fn(&mut S, T) + Sync,
) {
    let tasks: Vec<_> = tasks.into_iter().collect();
    let helpers = count().min(chores.len() + tasks.len()).saturating_sub(1);
    let chores = Mutex::new(chores.into_iter());
    let tasks = Mutex::new(tasks.into_iter());
    let work = || {
        while let Some(chore) = next(&chores) {
            chore();
        }
        let mut own = None;
        while let Some(task) = next(&tasks) {
            run(own.get_or_insert_with(&scratch), task);
        }
    };
    if helpers == 0 {
        return work();
    }
    let finished = AtomicUsize::new(0);
    rayon::in_place_scope(|scope| {
        for _ in 0..helpers {
            scope.spawn(|_| {
                work();
                finished.fetch_add(1, Ordering::Relaxed);
                if LINGERING.fetch_add(1, Ordering::Relaxed) < helpers {
                    rayon::spawn(linger);
                } else {
                    LINGERING.fetch_sub(1, Ordering::Relaxed);
                }
            });
        }
        work();
        // Leaving the scope sleeps until the helpers are done, and they nearly are.
        let start = Instant::now();
        while finished.load(Ordering::Relaxed) < helpers && start.elapsed() < SPIN {
            std::thread::yield_now();
        }
    });
}

fn next<T>(queue: &Mutex<impl Iterator<Item = T>>) -> Option<T> {
    queue.lock().unwrap_or_else(PoisonError::into_inner).next()
}

/// Keeps one of the pool's threads awake and looking for work. It would otherwise sleep between two kernels.
fn linger() {
    let mut busy = Instant::now();
    while busy.elapsed() < SPIN {
        match rayon::yield_now() {
            Some(rayon::Yield::Executed) => busy = Instant::now(),
            _ => std::thread::yield_now(),
        }
    }
    LINGERING.fetch_sub(1, Ordering::Relaxed);
}
