//! A deterministic, prefetching loader over Burn's `Dataset` and `Batcher`.
//!
//! Threads fetch and augment. The batcher runs on the caller's thread, because each thread that
//! touches a GPU keeps a stream and a memory pool for good.

use std::cell::Cell;
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_config::require;
use burn_ddp_config::{json_config, setters};
use burn_ddp_optim::BatchPlan;
use serde::{Deserialize, Serialize};

use super::device::training_device;
use super::prefetch::Prefetch;
use super::{DistributedSampler, Remainder, SampleRng};
use crate::error::Result;
use crate::seed::{self, Purpose};
use crate::{DdpError, PerRank, Resumable, agree};

/// How to cut a dataset into each rank's micro-batches.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ShardedLoaderConfig {
    batch_size: usize,
    #[serde(default = "one")]
    accumulation: usize,
    #[serde(default)]
    shuffle: Option<u64>,
    #[serde(default)]
    remainder: Remainder,
    #[serde(default = "one")]
    workers: usize,
}
json_config!(ShardedLoaderConfig);

fn one() -> usize {
    1
}

impl ShardedLoaderConfig {
    /// For training, with `batch_size` samples in one rank's micro-batch.
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, accumulation: 1, shuffle: None, remainder: Remainder::Pad, workers: 1 }
    }

    /// For evaluation: every sample exactly once, in order, on the device without autodiff.
    pub fn evaluation(batch_size: usize) -> Self {
        Self::new(batch_size).with_remainder(Remainder::Exact)
    }

    setters! {
        /// The micro-batches in a step. Default: 1.
        with_accumulation(accumulation: usize);
        /// Shuffles each epoch anew from this seed, which also seeds augmentation. Default: no.
        with_shuffle(shuffle: u64);
        /// What happens to samples that do not divide evenly.
        with_remainder(remainder: Remainder);
        /// The threads that fetch and augment ahead, or 0 for none. Default: 1.
        with_workers(workers: usize);
    }

    /// Checks that all ranks have the same settings and as many samples. Collective.
    ///
    /// The batcher gets the device that the group's replica trains on, or under [`Remainder::Exact`]
    /// the group's device without autodiff.
    pub fn init<I: Send + Sync + Clone + 'static, O>(
        &self,
        group: &Group,
        dataset: impl Dataset<I> + 'static,
        batcher: impl Batcher<I, O> + 'static,
    ) -> Result<ShardedLoader<I, O>> {
        self.validate().map_err(DdpError::Config)?;
        let mut settings = serde_json::json!(Self { workers: 0, ..self.clone() });
        settings["dataset length"] = dataset.len().into();
        agree::on_settings(group, "ShardedLoaderConfig", &settings)?;
        let sampler = DistributedSampler::new(dataset.len(), group.rank(), group.world_size())?;
        let sampler = sampler.with_shuffle(self.shuffle).with_remainder(self.remainder);
        let step = self.batch_size * self.accumulation;
        if self.remainder != Remainder::Exact && sampler.dealt(0, step) == 0 {
            let (len, global) = (dataset.len(), step * group.world_size());
            return Err(DdpError::Data(format!(
                "the dataset's {len} samples give no step at a global batch of {global}"
            )));
        }
        Ok(ShardedLoader {
            config: self.clone(),
            sampler,
            dataset: Arc::new(dataset),
            batcher: Box::new(batcher),
            augment: None,
            group: group.clone(),
            device: (self.remainder == Remainder::Exact).then(|| group.device()),
            position: Cell::default(),
            unfinished: Cell::new(false),
            ends_step: Cell::new(true),
        })
    }

    fn validate(&self) -> Result<(), String> {
        let sizes = [("batch_size", self.batch_size, 1 << 30), ("accumulation", self.accumulation, 1 << 16)];
        for (key, value, most) in sizes {
            require((1..=most).contains(&value), key, value, &format!("from 1 to {most}"))?;
        }
        require(self.workers <= 1024, "workers", self.workers, "at most 1024")
    }
}

type Augment<I> = Arc<dyn Fn(I, &mut SampleRng) -> I + Send + Sync>;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Position {
    epoch: u64,
    /// Samples of this epoch that all ranks together have been handed.
    offset: usize,
}

/// This rank's micro-batches, epoch after epoch.
pub struct ShardedLoader<I, O> {
    config: ShardedLoaderConfig,
    sampler: DistributedSampler,
    dataset: Arc<dyn Dataset<I>>,
    batcher: Box<dyn Batcher<I, O>>,
    augment: Option<Augment<I>>,
    group: Group,
    device: Option<Device>,
    position: Cell<Position>,
    /// Whether the last iterator stopped before the end of its epoch.
    unfinished: Cell<bool>,
    ends_step: Cell<bool>,
}

impl<I, O> std::fmt::Debug for ShardedLoader<I, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ShardedLoader({:?}, {:?})", self.config, self.position.get())
    }
}

impl<I: Send + Sync + Clone + 'static, O> ShardedLoader<I, O> {
    /// Passes every sample through `augment`, on the loader's threads.
    #[must_use]
    pub fn with_augmentation(
        mut self,
        augment: impl Fn(I, &mut SampleRng) -> I + Send + Sync + 'static,
    ) -> Self {
        self.augment = Some(Arc::new(augment));
        self
    }

    /// Sets the device that the batcher gets.
    #[must_use]
    pub fn with_device(mut self, device: Device) -> Self {
        self.device = Some(device);
        self
    }

    /// The global batch and the steps in an epoch, for a schedule. That batch is never larger than an epoch.
    pub fn plan(&self) -> BatchPlan {
        let epoch = self.sampler.dealt(0, self.step_samples());
        let global_batch = (self.step_samples() * self.sampler.world_size).min(epoch.max(1));
        BatchPlan::new(global_batch, epoch.div_ceil(global_batch))
    }

    /// The number of epochs whose last batch has been handed out.
    pub fn epoch(&self) -> u64 {
        self.position.get().epoch
    }

    /// Makes the next [`iter`](Self::iter) start `epoch`. Training does not need it.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.go_to(Position { epoch, offset: 0 });
    }

    /// Whether the batch just handed out is the last of its step.
    pub fn ends_step(&self) -> bool {
        self.ends_step.get()
    }

    /// The next epoch's batches, or after a resume the rest of the interrupted one.
    pub fn iter(&self) -> Batches<'_, I, O> {
        if self.unfinished.replace(true) {
            self.end_epoch();
        }
        let Position { epoch, offset } = self.position.get();
        let (size, seed) = (self.config.batch_size, self.config.shuffle.unwrap_or(0));
        let indices = self.sampler.indices_from(epoch, offset, self.step_samples());
        let count = indices.len().div_ceil(size);
        if count == 0 {
            self.end_epoch();
        }
        let (dataset, augment) = (self.dataset.clone(), self.augment.clone());
        let fetch = move |index: &usize| {
            let item = dataset
                .get(*index)
                .map_err(|error| DdpError::Data(format!("could not read sample {index}: {error}")))?;
            Ok(match &augment {
                Some(augment) => augment(
                    item,
                    &mut SampleRng::new(seed::derive(seed, Purpose::Sample, [epoch, *index as u64])),
                ),
                None => item,
            })
        };
        let items = move |batch: usize| indices[batch * size..].iter().take(size).map(&fetch).collect();
        Batches { loader: self, items: Prefetch::start(count, self.config.workers, items), next: 0, count }
    }
}

impl<I, O> ShardedLoader<I, O> {
    fn step_samples(&self) -> usize {
        self.config.batch_size * self.config.accumulation
    }

    fn go_to(&self, position: Position) {
        self.position.set(position);
        self.unfinished.set(false);
    }

    fn end_epoch(&self) {
        self.go_to(Position { epoch: self.position.get().epoch + 1, offset: 0 });
    }
}

/// One epoch of a [`ShardedLoader`].
pub struct Batches<'a, I, O> {
    loader: &'a ShardedLoader<I, O>,
    items: Prefetch<Result<Vec<I>>>,
    next: usize,
    count: usize,
}

impl<I: Send + 'static, O> Iterator for Batches<'_, I, O> {
    type Item = Result<O>;

    fn next(&mut self) -> Option<Result<O>> {
        if self.next == self.count {
            return None;
        }
        let (loader, items) = (self.loader, self.items.take(self.next));
        self.next += 1;
        let (position, last) = (loader.position.get(), self.next == self.count);
        let offset = position.offset + loader.config.batch_size * loader.sampler.world_size;
        loader.position.set(Position { offset, ..position });
        loader.ends_step.set(last || self.next.is_multiple_of(loader.config.accumulation));
        if last {
            loader.end_epoch();
        }
        let items =
            items.unwrap_or_else(|| Err(DdpError::Data("the dataset or the augmentation panicked".into())));
        let device = loader.device.clone().unwrap_or_else(|| training_device(&loader.group));
        Some(items.map(|items| loader.batcher.batch(items, &device)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count - self.next, Some(self.count - self.next))
    }
}

impl<I: Send + 'static, O> ExactSizeIterator for Batches<'_, I, O> {}

#[derive(Serialize, Deserialize)]
struct Saved {
    position: Position,
    samples: usize,
    shuffle: Option<u64>,
}

impl<I, O> Resumable for ShardedLoader<I, O> {
    fn save(&self) -> Result<Vec<u8>, String> {
        let saved =
            Saved { position: self.position.get(), samples: self.sampler.len, shuffle: self.config.shuffle };
        serde_json::to_vec(&saved).map_err(|error| error.to_string())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        let saved: Saved = serde_json::from_slice(saved).map_err(|_| "it is not a loader's position")?;
        if saved.samples != self.sampler.len {
            return Err(format!(
                "its dataset had {} samples, and this one has {}",
                saved.samples, self.sampler.len
            ));
        }
        // The rest of the epoch exists only in the saved order.
        self.config.shuffle = saved.shuffle;
        self.sampler = self.sampler.clone().with_shuffle(saved.shuffle);
        self.go_to(saved.position);
        Ok(())
    }

    /// A position counts all ranks' samples, and rank 0 is the last to run out.
    fn per_rank(&self) -> PerRank {
        PerRank::Never
    }
}
