//! A loader's settings, and what is checked before it starts.

use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn_ddp_allreduce::Group;
use burn_ddp_common::{json_config, require, setters};
use serde::{Deserialize, Serialize};

use super::batching::Batching;
use super::order::Shuffle;
use super::rounds::Rounds;
use super::{Dealer, DistributedSampler, Remainder, ShardedLoader, Sizes};
use crate::DdpError;
use crate::error::Result;
use crate::job::agree;

/// How to cut a dataset into each rank's micro-batches.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ShardedLoaderConfig {
    pub(super) batch_size: usize,
    #[serde(default = "one")]
    pub(super) accumulation: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    global_batch: Option<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    balance: bool,
    #[serde(default)]
    shuffle: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lazy_shuffle: Option<u64>,
    #[serde(default)]
    pub(super) remainder: Remainder,
    #[serde(default = "one")]
    pub(super) workers: usize,
}
json_config!(ShardedLoaderConfig);

fn one() -> usize {
    1
}

impl ShardedLoaderConfig {
    /// For training, with `batch_size` samples in a micro-batch.
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            accumulation: 1,
            global_batch: None,
            balance: false,
            shuffle: None,
            lazy_shuffle: None,
            remainder: Remainder::Pad,
            workers: 1,
        }
    }

    /// For evaluation: every sample exactly once, in order, on the device without autodiff.
    pub fn evaluation(batch_size: usize) -> Self {
        Self::new(batch_size).with_remainder(Remainder::Exact)
    }

    setters! {
        /// Each rank's micro-batches in a step, without a global batch. Default: 1.
        with_accumulation(accumulation: usize);
        /// The samples in a step, on any number of ranks. They are cut evenly into as few micro-batches as the batch size
        /// allows, and those are dealt to the ranks. Take a step whenever [`ends_step`](ShardedLoader::ends_step) says so.
        /// Default: none, so that each rank adds its own batch.
        with_global_batch(global_batch: impl Into<Option<usize>>);
        /// Deals a global batch by each rank's measured speed. Default: no, as evenly as it divides.
        with_balance(balance: bool);
        /// Shuffles each epoch anew from this seed, which also seeds augmentation. Default: no.
        with_shuffle(shuffle: u64);
        /// Shuffles each epoch without a list of the samples, for datasets of more than about 10^7. For the same
        /// seed it gives a different order than `with_shuffle`.
        with_lazy_shuffle(lazy_shuffle: u64);
        /// What happens to samples that do not divide evenly.
        with_remainder(remainder: Remainder);
        /// The threads that fetch and augment ahead, or 0 for none. Two or more also run the batcher, unless its device
        /// is a GPU, or it draws random numbers from the device. Default: 1.
        with_workers(workers: usize);
    }

    /// Checks that all ranks have the same settings and as many samples. Collective.
    ///
    /// The batcher gets the device that the group's replica trains on, or under [`Remainder::Exact`]
    /// the group's device without autodiff.
    pub fn init<I: Send + Sync + Clone + 'static, O: Send + 'static>(
        &self,
        group: &Group,
        dataset: impl Dataset<I> + 'static,
        batcher: impl Batcher<I, O> + 'static,
    ) -> Result<ShardedLoader<I, O>> {
        self.validate().map_err(DdpError::Config)?;
        let mut settings = serde_json::json!(Self { workers: 0, ..self.clone() });
        settings["dataset length"] = dataset.len().into();
        agree::on_settings(group, "ShardedLoaderConfig", &settings)?;
        let mut sampler = DistributedSampler::new(dataset.len(), group.rank(), group.world_size())?
            .with_remainder(self.remainder);
        sampler.shuffle = self.shuffle.map(Shuffle::Listed).or(self.lazy_shuffle.map(Shuffle::Lazy));
        let dealer = Dealer::new(group, self.sizes()).map_err(DdpError::Config)?;
        let rounds = Rounds::new(self, &sampler, dealer.as_ref(), false);
        if self.remainder != Remainder::Exact && rounds.steps_after(0) == 0 {
            let len = dataset.len();
            let global = rounds.step_entries();
            return Err(DdpError::Data(format!(
                "the dataset's {len} samples give no step at a global batch of {global}"
            )));
        }
        // Each rank checks that there is memory for its own list and those of the local ranks before it. So a
        // machine's last rank checks for all.
        agree::on_success(
            group,
            "sampler memory",
            sampler.check_room(group.local_rank() + 1),
            DdpError::Data,
        )?;
        Ok(ShardedLoader::new(
            self.clone(),
            group,
            sampler,
            dealer,
            Arc::new(dataset),
            Batching::new(batcher),
        ))
    }

    /// The default keeps the batcher on the loop's thread, where one with state gives the same batches in every run.
    pub(super) fn batches_on_workers(&self) -> bool {
        self.workers > 1
    }

    fn sizes(&self) -> Sizes {
        let Self { batch_size, accumulation, global_batch, balance, remainder, .. } = *self;
        Sizes {
            batch_size,
            accumulation,
            global_batch,
            balance,
            is_for_evaluation: remainder == Remainder::Exact,
        }
    }

    fn validate(&self) -> Result<(), String> {
        self.sizes().validate()?;
        let has_one_order = self.shuffle.is_none() || self.lazy_shuffle.is_none();
        require(
            has_one_order,
            "lazy_shuffle",
            self.lazy_shuffle.unwrap_or(0),
            "left out if `shuffle` is set",
        )?;
        require(self.workers <= 1024, "workers", self.workers, "at most 1024")
    }
}
