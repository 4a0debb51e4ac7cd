//! A stream loader's settings, and what is checked before it starts.

use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn_ddp_allreduce::Group;
use burn_ddp_common::{json_config, require, setters};
use serde::{Deserialize, Serialize};

use super::{Stream, StreamLoader};
use crate::DdpError;
use crate::data::{Dealer, Sizes};
use crate::error::Result;
use crate::job::agree;

pub(super) const EMPTY: &str = "the stream has no items";

/// How to cut a [`Stream`] into each rank's micro-batches.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct StreamLoaderConfig {
    pub(super) batch_size: usize,
    #[serde(default = "one")]
    pub(super) accumulation: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    global_batch: Option<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) balance: bool,
    #[serde(default)]
    pub(super) shuffle: Option<u64>,
    #[serde(default = "default_buffer")]
    pub(super) buffer: usize,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) evaluation: bool,
}
json_config!(StreamLoaderConfig);

fn one() -> usize {
    1
}

fn default_buffer() -> usize {
    10_000
}

impl StreamLoaderConfig {
    /// With `batch_size` items in a micro-batch.
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            accumulation: 1,
            global_batch: None,
            balance: false,
            shuffle: None,
            buffer: default_buffer(),
            evaluation: false,
        }
    }

    /// For evaluation: every [`iter`](StreamLoader::iter) starts at the first item, and batches are on the device
    /// without autodiff.
    pub fn evaluation(batch_size: usize) -> Self {
        Self { evaluation: true, ..Self::new(batch_size) }
    }

    setters! {
        /// Each rank's micro-batches in a step, without a global batch. Default: 1.
        with_accumulation(accumulation: usize);
        /// The items in a step, on any number of ranks, as for
        /// [a dataset](crate::ShardedLoaderConfig::with_global_batch). Default: none.
        with_global_batch(global_batch: impl Into<Option<usize>>);
        /// Deals a global batch by each rank's measured speed. Default: no, as evenly as it divides.
        with_balance(balance: bool);
        /// Shuffles the parts anew in each epoch, and the items in the buffer. Default: no.
        with_shuffle(shuffle: u64);
        /// The items that a rank holds, or under a global batch all ranks together. Two steps' worth more are read ahead.
        /// Default: 10,000.
        with_buffer(buffer: usize);
    }

    /// Checks that all ranks have the same settings and stream. Collective.
    pub fn init<S: Stream, O>(
        &self,
        group: &Group,
        stream: S,
        batcher: impl Batcher<S::Item, O> + 'static,
    ) -> Result<StreamLoader<S::Item, O>> {
        self.validate().map_err(DdpError::Config)?;
        let mut settings = serde_json::json!(self);
        settings["stream"] = describe(&stream).into();
        agree::on_settings(group, "StreamLoaderConfig", &settings)?;
        if stream.parts() == 0 {
            return Err(DdpError::Data(EMPTY.into()));
        }
        let dealer = Dealer::new(group, self.sizes()).map_err(DdpError::Config)?;
        Ok(StreamLoader::new(self.clone(), group, dealer, Arc::new(stream), Box::new(batcher)))
    }

    fn sizes(&self) -> Sizes {
        let Self { batch_size, accumulation, global_batch, balance, evaluation, .. } = *self;
        Sizes { batch_size, accumulation, global_batch, balance, is_for_evaluation: evaluation }
    }

    fn validate(&self) -> Result<(), String> {
        self.sizes().validate()?;
        require(self.buffer > 0, "buffer", self.buffer, "at least 1")
    }
}

pub(super) fn describe(stream: &(impl Stream + ?Sized)) -> String {
    format!("{} parts {}", stream.parts(), stream.fingerprint()).trim_end().into()
}
