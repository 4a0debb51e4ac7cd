//! The loaders' settings, and their checks.

use burn_ddp_allreduce::Group;
use burn_ddp_common::{json_config, require, setters};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Remainder;
use crate::error::{DdpError, Result};
use crate::job::agree;

pub(super) const MOST_MICRO_BATCHES: usize = 1 << 16;

/// What the two configs have in common, for the code that their loaders share.
#[derive(Debug, Clone, Copy)]
pub(super) struct Settings {
    pub(super) batch_size: usize,
    pub(super) accumulation: usize,
    pub(super) global_batch: Option<usize>,
    pub(super) balance: bool,
    pub(super) workers: usize,
    pub(super) is_for_evaluation: bool,
}

impl Settings {
    fn validate(self) -> Result<(), String> {
        let within =
            |key, value, most| require((1..=most).contains(&value), key, value, &format!("from 1 to {most}"));
        within("batch_size", self.batch_size, 1 << 30)?;
        within("accumulation", self.accumulation, MOST_MICRO_BATCHES)?;
        require(self.workers <= 1024, "workers", self.workers, "at most 1024")?;
        let Some(global_batch) = self.global_batch else {
            return require(!self.balance, "balance", true, "off without a `global_batch` to share out");
        };
        within("global_batch", global_batch, self.batch_size.saturating_mul(MOST_MICRO_BATCHES))?;
        let unset = "left unset with a `global_batch`, which decides it";
        require(self.accumulation == 1, "accumulation", self.accumulation, unset)?;
        require(!self.is_for_evaluation, "global_batch", global_batch, "left unset for evaluation")
    }
}

/// Declares a config with the common keys and its own. Under `#[serde(flatten)]`, errors would not name the key.
macro_rules! loader_config {
    ($(#[$doc:meta])* $name:ident { $($(#[$serde:meta])* $key:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            batch_size: usize,
            #[serde(default = "one")]
            accumulation: usize,
            #[serde(default, skip_serializing_if = "Option::is_none")]
            global_batch: Option<usize>,
            #[serde(default, skip_serializing_if = "std::ops::Not::not")]
            balance: bool,
            #[serde(default)]
            pub(super) shuffle: Option<u64>,
            $($(#[$serde])* pub(super) $key: $type,)*
            #[serde(default = "one")]
            workers: usize,
        }
        json_config!($name);

        impl $name {
            /// For training, with `batch_size` samples in a micro-batch.
            pub fn new(batch_size: usize) -> Self {
                Self {
                    batch_size,
                    accumulation: 1,
                    global_batch: None,
                    balance: false,
                    shuffle: None,
                    $($key: $default,)*
                    workers: 1,
                }
            }

            setters! {
                /// Each rank's micro-batches in a step, without a global batch. Default: 1.
                with_accumulation(accumulation: usize);
                /// The samples in a step, on any number of ranks. They are cut evenly into as few micro-batches as the
                /// batch size allows, and those are assigned to the ranks. Take a step whenever
                /// [`ends_step`](crate::Loader::ends_step) says so. Default: none, so that each rank adds its own batch.
                with_global_batch(global_batch: impl Into<Option<usize>>);
                /// Shares out a global batch by each rank's measured speed. Default: no, as evenly as it divides.
                with_balance(balance: bool);
                /// Shuffles each epoch anew from this seed, which also seeds augmentation. Default: no.
                with_shuffle(shuffle: u64);
                /// The threads that fetch and augment ahead, or 0 for none. Two or more also run the batcher, unless its
                /// device is a GPU, or it draws random numbers from the device. Default: 1.
                with_workers(workers: usize);
            }

            pub(super) fn settings(&self) -> Settings {
                let Self { batch_size, accumulation, global_batch, balance, workers, .. } = *self;
                let is_for_evaluation = self.is_for_evaluation();
                Settings { batch_size, accumulation, global_batch, balance, workers, is_for_evaluation }
            }

            /// Checks the settings, and that all ranks have the same ones and the same `data`. Collective.
            pub(super) fn agree(&self, group: &Group, data_key: &str, data: Value) -> Result<()> {
                self.validate().map_err(DdpError::Config)?;
                // Workers change no result, so ranks may differ in them.
                let mut settings = json!(Self { workers: 0, ..self.clone() });
                settings[data_key] = data;
                agree::on_settings(group, stringify!($name), &settings)
            }
        }
    };
}

fn one() -> usize {
    1
}

loader_config! {
    /// How to cut a dataset into each rank's micro-batches.
    ShardedLoaderConfig {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        lazy_shuffle: Option<u64> = None,
        #[serde(default)]
        remainder: Remainder = Remainder::Pad,
    }
}

impl ShardedLoaderConfig {
    /// For evaluation: every sample exactly once, in order, on the device without autodiff.
    pub fn evaluation(batch_size: usize) -> Self {
        Self::new(batch_size).with_remainder(Remainder::Exact)
    }

    setters! {
        /// Shuffles each epoch without a list of the samples, for datasets of more than about 10^7 samples. For the same
        /// seed it gives a different order than `with_shuffle`.
        with_lazy_shuffle(lazy_shuffle: u64);
        /// What happens to samples that do not divide evenly.
        with_remainder(remainder: Remainder);
    }

    fn is_for_evaluation(&self) -> bool {
        self.remainder == Remainder::Exact
    }

    fn validate(&self) -> Result<(), String> {
        self.settings().validate()?;
        let Some(seed) = self.lazy_shuffle else { return Ok(()) };
        require(self.shuffle.is_none(), "lazy_shuffle", seed, "left out if `shuffle` is set")
    }
}

loader_config! {
    /// How to cut a [`Stream`](crate::Stream) into each rank's micro-batches. A shuffle reorders the stream's parts, and
    /// the items in the buffer.
    StreamLoaderConfig {
        #[serde(default = "default_buffer")]
        buffer: usize = default_buffer(),
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        evaluation: bool = false,
    }
}

fn default_buffer() -> usize {
    10_000
}

impl StreamLoaderConfig {
    /// For evaluation: every [`iter`](crate::StreamLoader::iter) starts at the first item, and batches are on the device
    /// without autodiff.
    pub fn evaluation(batch_size: usize) -> Self {
        Self { evaluation: true, ..Self::new(batch_size) }
    }

    setters! {
        /// The items that a rank holds, or under a global batch all ranks together. Two steps' worth more are read ahead.
        /// Default: 10,000.
        with_buffer(buffer: usize);
    }

    fn is_for_evaluation(&self) -> bool {
        self.evaluation
    }

    fn validate(&self) -> Result<(), String> {
        self.settings().validate()?;
        require(self.buffer > 0, "buffer", self.buffer, "at least 1")
    }
}
