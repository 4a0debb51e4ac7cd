//! What a library has worked out for each problem, and the objects that it holds for that.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::hash::Hash;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use burn_ddp_kernels::cube::stream::on_device_thread;
use cubecl::device::DeviceId;
use cubecl::prelude::Client;

/// Data whose shapes keep changing would add plans without end. When the cache has this many, it is cleared.
const MOST_PLANS: usize = 4096;

static REFUSALS: AtomicUsize = AtomicUsize::new(0);

/// How often a library has had no plan, so that other kernels ran in its place.
pub(crate) fn refusals() -> usize {
    REFUSALS.load(Relaxed)
}

/// One of a library's objects, such as a descriptor. Dropping this destroys it.
pub(super) struct Object {
    pub(super) raw: *mut c_void,
    destroy: unsafe extern "C" fn(*mut c_void) -> c_int,
}

// SAFETY: descriptors are plain data, which belong to no thread. Calls change them, so they are not `Sync`.
unsafe impl Send for Object {}

impl Object {
    /// # Safety
    /// `create` must write an object that `destroy` takes, or fail.
    pub(super) unsafe fn new<E>(
        create: impl FnOnce(*mut *mut c_void) -> Result<(), E>,
        destroy: unsafe extern "C" fn(*mut c_void) -> c_int,
    ) -> Result<Self, E> {
        let mut raw = std::ptr::null_mut();
        create(&raw mut raw)?;
        Ok(Self { raw, destroy })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: it was created for this function, and nothing else destroys it.
        unsafe { (self.destroy)(self.raw) };
    }
}

type Known<Problem, Plan> = HashMap<(DeviceId, Problem), Option<Arc<Plan>>>;

/// A problem that the library has no kernel for has no plan.
pub(super) struct Plans<Problem, Plan>(Mutex<Known<Problem, Plan>>);

impl<Problem: Copy + Eq + Hash + Send + Sync, Plan: Send + Sync> Plans<Problem, Plan> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// `make` runs on the device's thread.
    ///
    /// # Panics
    /// If the library fails, as Burn's own operations do.
    pub(super) fn get(
        &self,
        client: &Client,
        problem: Problem,
        make: impl FnOnce() -> Result<Option<Plan>, String> + Send,
    ) -> Option<Arc<Plan>> {
        let key = (client.service_id().device, problem);
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = known().get(&key).cloned();
        let plan = found.unwrap_or_else(|| {
            let plan = on_device_thread(client, make).unwrap_or_else(|error| panic!("{error}")).map(Arc::new);
            let mut known = known();
            if known.len() == MOST_PLANS {
                known.clear();
            }
            known.insert(key, plan.clone());
            plan
        });
        if plan.is_none() {
            REFUSALS.fetch_add(1, Relaxed);
        }
        plan
    }
}
