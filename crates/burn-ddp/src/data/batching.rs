//! Decides whether a loader's workers may run its batcher.
//!
//! A device has one generator for all threads. A batcher that drew from it on a worker would take numbers from
//! dropout at moments that differ from run to run. So it runs on the loop's thread until it is known not to draw.
//!
//! Only drawing from the generator shows whether it has been used, and its state cannot be put back. So in training
//! the first batch is made a second time at the end of its step, just before the generator is seeded anew.
//!
//! Workers make no tensors on a GPU, where each thread keeps a stream and a memory pool for good.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use burn::data::dataloader::batcher::Batcher;
use burn::tensor::Device;

use crate::job::{BeforeSeeding, Usage};
use crate::seed;

pub(super) struct Batching<I, O> {
    pub(super) batcher: Arc<dyn Batcher<I, O>>,
    /// Whether the batcher is known not to draw random numbers from the device.
    is_safe: Arc<AtomicBool>,
    trial: OnceLock<Arc<BeforeSeeding>>,
}

impl<I: Send + Sync + Clone + 'static, O: 'static> Batching<I, O> {
    pub(super) fn new(batcher: impl Batcher<I, O> + 'static) -> Self {
        Self { batcher: Arc::new(batcher), is_safe: Arc::default(), trial: OnceLock::new() }
    }

    pub(super) fn may_run_on_workers(&self, device: &Device) -> bool {
        *device == Device::flex() && self.is_safe.load(Relaxed)
    }

    /// Has the end of this step try the batcher on `items`, unless that has been done.
    pub(super) fn try_after_step(&self, usage: &Usage, items: &[I], device: &Device) {
        if *device != Device::flex() || self.is_safe.load(Relaxed) {
            return;
        }
        self.trial.get_or_init(|| {
            let (batcher, is_safe) = (self.batcher.clone(), self.is_safe.clone());
            let (items, device) = (items.to_vec(), device.clone());
            usage.before_seeding(move || {
                let (_, draws) = seed::watch_draws(&device, || batcher.batch(items, &device));
                is_safe.store(!draws, Relaxed);
            })
        });
    }

    /// Tries the batcher as `batch` calls it. That moves the generator to another stream, so it is for passes that are
    /// not trained on. It must be done with and without workers, or their draws would differ.
    pub(super) fn try_now<T>(&self, device: &Device, batch: impl FnOnce() -> T) -> T {
        if *device != Device::flex() {
            return batch();
        }
        let (batch, draws) = seed::watch_draws(device, batch);
        self.is_safe.store(!draws, Relaxed);
        batch
    }
}
