//! A loader's workers, which fetch and augment ahead, and run the batcher if they may.
//!
//! A device has one generator for all threads. A batcher that drew from it on a worker would take numbers from
//! dropout at moments that differ from run to run. So it runs on the loop's thread until it is known not to draw.
//!
//! Only drawing from the generator shows whether it has been used, and its state cannot be put back. So in training
//! one more batch is made at the end of a step, just before the generator is seeded anew.
//!
//! Workers make no tensors on a GPU, where each thread keeps a stream and a memory pool for good.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};

use burn::data::dataloader::batcher::Batcher;
use burn::tensor::Device;

use crate::error::{DdpError, Result};
use crate::job::{BeforeSeeding, Job};
use crate::seed;

/// The batches that each worker may be ahead of the loop.
pub(super) const BATCHES_AHEAD: usize = 3;
const PANICKED: &str = "the dataset, the augmentation or the batcher panicked";

pub(super) enum Fetched<I, O> {
    Samples(Vec<I>),
    Batch(O),
}

type Task<T> = Box<dyn FnOnce() -> Result<T> + Send>;
/// Dropping these ends the thread.
type Worker<T> = (Sender<Task<T>>, Receiver<Result<T>>);

/// Threads that take turns at the batches, and hand them over in order.
pub(super) struct Workers<I, O> {
    count: usize,
    threads: Vec<Worker<Fetched<I, O>>>,
    /// Without threads, a task waits here until its batch is taken.
    inline: VecDeque<Task<Fetched<I, O>>>,
    submitted: usize,
    taken: usize,
    batcher: Arc<dyn Batcher<I, O>>,
    /// The device that the workers batch on, if they do.
    pub(super) device: Option<Device>,
}

impl<I: Send + 'static, O: Send + 'static> Workers<I, O> {
    pub(super) fn new(count: usize, batching: &Batching<I, O>, device: Option<Device>) -> Self {
        let batcher = batching.batcher.clone();
        Self { count, threads: Vec::new(), inline: VecDeque::new(), submitted: 0, taken: 0, batcher, device }
    }

    /// Burn's `==` on devices looks only at the hardware.
    pub(super) fn batch_on(&self, device: &Option<Device>) -> bool {
        let strategy = |device: &Option<Device>| device.as_ref().map(Device::gradient_checkpointing_strategy);
        self.device == *device && strategy(&self.device) == strategy(device)
    }

    pub(super) fn have_room(&self) -> bool {
        self.submitted - self.taken <= BATCHES_AHEAD * self.count
    }

    /// Adds the batch of the samples that `fetch` gives. The batcher is not called for none.
    pub(super) fn submit(&mut self, fetch: impl FnOnce() -> Result<Vec<I>> + Send + 'static) {
        let (batcher, device) = (self.batcher.clone(), self.device.clone());
        let task = Box::new(move || {
            let samples = fetch()?;
            Ok(match device {
                Some(device) if !samples.is_empty() => Fetched::Batch(batcher.batch(samples, &device)),
                _ => Fetched::Samples(samples),
            })
        });
        if self.threads.len() < self.count {
            self.threads.push(spawn());
        }
        match self.submitted.checked_rem(self.count) {
            // If the worker has panicked, `take` says so.
            Some(turn) => _ = self.threads[turn].0.send(task),
            None => self.inline.push_back(task),
        }
        self.submitted += 1;
    }

    /// Waits for the oldest batch that was submitted.
    pub(super) fn take(&mut self) -> Result<Fetched<I, O>> {
        let turn = self.taken.checked_rem(self.count);
        self.taken += 1;
        match turn {
            Some(turn) => self.threads[turn].1.recv().map_err(|_| DdpError::Data(PANICKED.into()))?,
            None => self.inline.pop_front().expect("a batch was submitted")(),
        }
    }
}

fn spawn<T: Send + 'static>() -> Worker<T> {
    let (submit, tasks) = channel::<Task<T>>();
    let (finish, results) = channel();
    std::thread::spawn(move || tasks.into_iter().all(|task| finish.send(task()).is_ok()));
    (submit, results)
}

/// A batcher, and whether workers may run it.
pub(super) struct Batching<I, O> {
    batcher: Arc<dyn Batcher<I, O>>,
    /// One worker leaves the batcher on the loop's thread, where one with state gives the same batches in every run.
    has_several_workers: bool,
    /// Whether the batcher is known not to draw random numbers from the device.
    is_safe: Arc<AtomicBool>,
    trial: OnceLock<Arc<BeforeSeeding>>,
}

impl<I, O> Batching<I, O> {
    pub(super) fn new(batcher: impl Batcher<I, O> + 'static, workers: usize) -> Self {
        let batcher = Arc::new(batcher);
        Self { batcher, has_several_workers: workers > 1, is_safe: Arc::default(), trial: OnceLock::new() }
    }

    pub(super) fn may_run_on_workers(&self, device: &Device) -> bool {
        self.has_several_workers && *device == Device::flex() && self.is_safe.load(Relaxed)
    }

    /// Runs the batcher, unless a worker has.
    pub(super) fn finish(&self, fetched: Fetched<I, O>, device: &Device) -> O {
        match fetched {
            Fetched::Samples(samples) => self.batcher.batch(samples, device),
            Fetched::Batch(batch) => batch,
        }
    }

    /// Like `finish`, and tries the batcher on the way. That moves the generator to another stream, so it is for batches
    /// that are not trained on. It must be done with and without workers, or their draws would differ.
    pub(super) fn finish_and_try(&self, fetched: Fetched<I, O>, device: &Device) -> O {
        if *device != Device::flex() {
            return self.finish(fetched, device);
        }
        let (batch, draws) = seed::watch_draws(device, || self.finish(fetched, device));
        self.is_safe.store(!draws, Relaxed);
        batch
    }

    /// Has the end of the next step try the batcher on `samples`, unless that has been done.
    pub(super) fn try_after_step(&self, job: &Job, device: &Device, samples: impl FnOnce() -> Vec<I>)
    where
        I: Send + 'static,
        O: 'static,
    {
        if !self.has_several_workers || *device != Device::flex() || self.is_safe.load(Relaxed) {
            return;
        }
        self.trial.get_or_init(|| {
            let (batcher, is_safe) = (self.batcher.clone(), self.is_safe.clone());
            let (samples, device) = (samples(), device.clone());
            job.before_seeding(move || {
                if !samples.is_empty() {
                    let (_, draws) = seed::watch_draws(&device, || batcher.batch(samples, &device));
                    is_safe.store(!draws, Relaxed);
                }
            })
        });
    }
}
