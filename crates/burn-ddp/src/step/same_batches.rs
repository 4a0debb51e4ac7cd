//! Finds ranks that train on the same batches, as they do under Burn's own `DataLoader`.
//!
//! Two ranks do if a fingerprint of theirs is equal in both of a replica's first two steps, and has changed between
//! them. One step could be chance or a warm-up, and a fingerprint that stays the same says nothing of the batch.
//! Honest ranks differ in the first step, which ends the check.

use std::collections::HashMap;

use burn_ddp_layers::internal::InputWatch;
use serde::{Deserialize, Serialize};

use crate::config::DdpConfig;
use crate::error::{DdpError, Result};

/// What one rank's step shows of its batches: the norm of its own gradient, and a digest of the layers' inputs.
/// Dropout changes the first, and only our layers give the second.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprints([Option<Fingerprint>; 2]);

/// A value that must change between the steps, and one that need only be equal on both ranks.
type Fingerprint = [u64; 2];

#[derive(Default)]
pub(super) struct SameBatches {
    world_size: usize,
    is_on: bool,
    /// Until the step's first micro-batch has come.
    watch: Option<InputWatch>,
    inputs: Option<Fingerprint>,
    /// Each rank's in the first step.
    first: Option<Vec<Fingerprints>>,
}

impl SameBatches {
    pub(super) fn new(config: &DdpConfig, world_size: usize) -> Self {
        let is_on = world_size > 1 && !config.allow_same_batches;
        Self { world_size, is_on, watch: is_on.then(InputWatch::start), ..Self::default() }
    }

    /// Comes after each forward pass. Data that this library has sharded needs no check.
    pub(super) fn note_micro_batch(&mut self, is_sharded: bool) {
        if is_sharded {
            *self = Self::default();
        } else if let Some(watch) = self.watch.take() {
            self.inputs = watch.digests();
        }
    }

    /// This rank's, while the check is on. Only then does it call `norm_sq`, which waits for the device.
    pub(super) fn fingerprints(&self, norm_sq: impl FnOnce() -> Option<f64>) -> Option<Fingerprints> {
        let norm = || norm_sq().filter(|norm_sq| norm_sq.is_normal()).map(|norm_sq| [norm_sq.to_bits(), 0]);
        self.is_on.then(|| Fingerprints([norm(), self.inputs]))
    }

    /// `all` are this step's fingerprints, in rank order. A rank that has none has ended the check for all.
    pub(super) fn check(&mut self, all: &[Fingerprints]) -> Result<()> {
        let Self { first, world_size, .. } = std::mem::take(self);
        if all.is_empty() || all.len() < world_size {
            return Ok(());
        }
        let Some(first) = first else {
            if equal_ranks(all.len(), |rank, kind| all[rank].0[kind]).is_some() {
                self.watch_again(all.to_vec());
            }
            return Ok(());
        };
        let both = |rank: usize, kind: usize| {
            first[rank].0[kind].zip(all[rank].0[kind]).filter(|(first, second)| first[0] != second[0])
        };
        let Some([one, other]) = equal_ranks(all.len(), both) else { return Ok(()) };
        // A loop that goes on gets the error again.
        self.watch_again(first);
        Err(DdpError::Step(format!(
            "ranks {one} and {other} train on the same batches, as under Burn's own `DataLoader`: give each rank its \
             share with a `ShardedLoader`, or set `DdpConfig::with_allow_same_batches` if that is meant"
        )))
    }

    fn watch_again(&mut self, first: Vec<Fingerprints>) {
        *self = Self {
            world_size: first.len(),
            is_on: true,
            watch: Some(InputWatch::start()),
            inputs: None,
            first: Some(first),
        };
    }
}

/// Two ranks that have the same `value` for one kind of fingerprint.
fn equal_ranks<T: Eq + std::hash::Hash>(
    world_size: usize,
    value: impl Fn(usize, usize) -> Option<T>,
) -> Option<[usize; 2]> {
    let mut seen = HashMap::new();
    let mut all = (0..world_size).flat_map(|rank| [(rank, 0), (rank, 1)]);
    all.find_map(|(rank, kind)| Some([seen.insert((kind, value(rank, kind)?), rank)?, rank]))
}
