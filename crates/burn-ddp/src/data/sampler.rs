//! Deals one permutation an epoch to the ranks, like cards.
//!
//! Whatever ranks have consumed together is a prefix of the permutation. One number therefore
//! records the position, and another world size can go on from it.

use serde::{Deserialize, Serialize};

use super::SampleRng;
use crate::DdpError;
use crate::error::Result;
use crate::seed::{self, Purpose};

/// What happens to the samples at the end of an epoch that do not divide evenly.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Remainder {
    /// The epoch's first samples are repeated until all ranks have equally many. For training.
    #[default]
    Pad,
    /// They are left out. A loader leaves out a whole step that would not be full. For training.
    Drop,
    /// Every sample comes exactly once, so some ranks have one fewer. For evaluation.
    Exact,
}

/// The indices that one rank visits in each epoch.
///
/// ```
/// use burn_ddp::{DistributedSampler, Remainder};
///
/// let sampler = DistributedSampler::new(10, 1, 4)?.with_remainder(Remainder::Exact);
/// assert_eq!(sampler.indices(0), [1, 5, 9]);
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[derive(Debug, Clone)]
pub struct DistributedSampler {
    pub(super) len: usize,
    rank: usize,
    pub(super) world_size: usize,
    seed: Option<u64>,
    remainder: Remainder,
    next_epoch: u64,
}

impl DistributedSampler {
    /// A sampler over `len` samples, in order and padded.
    pub fn new(len: usize, rank: usize, world_size: usize) -> Result<Self> {
        if rank >= world_size {
            return Err(DdpError::Config(format!(
                "`rank` is {rank}, but must be below the world size, {world_size}"
            )));
        }
        Ok(Self { len, rank, world_size, seed: None, remainder: Remainder::Pad, next_epoch: 0 })
    }

    /// Shuffles each epoch anew. All ranks must pass the same seed.
    #[must_use]
    pub fn with_shuffle(mut self, seed: impl Into<Option<u64>>) -> Self {
        self.seed = seed.into();
        self
    }

    /// What happens to samples that do not divide evenly.
    #[must_use]
    pub fn with_remainder(mut self, remainder: Remainder) -> Self {
        self.remainder = remainder;
        self
    }

    /// This rank's indices in `epoch`.
    pub fn indices(&self, epoch: u64) -> Vec<usize> {
        self.indices_from(epoch, 0, 1)
    }

    /// This rank's indices in the next epoch, which is another one at every call.
    pub fn next_epoch(&mut self) -> Vec<usize> {
        self.next_epoch += 1;
        self.indices(self.next_epoch - 1)
    }

    /// Chooses the epoch that [`next_epoch`](Self::next_epoch) gives.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.next_epoch = epoch;
    }

    /// How many samples all ranks together get after `offset`, when a step takes `step` from each.
    pub(super) fn dealt(&self, offset: usize, step: usize) -> usize {
        let left = self.len.saturating_sub(offset);
        match self.remainder {
            Remainder::Pad => left.next_multiple_of(self.world_size),
            Remainder::Drop => left - left % step.saturating_mul(self.world_size),
            Remainder::Exact => left,
        }
    }

    pub(super) fn indices_from(&self, epoch: u64, offset: usize, step: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.len).collect();
        if let Some(seed) = self.seed {
            // Our own Fisher-Yates shuffle, since `rand` may change its own between versions.
            let mut rng = SampleRng::new(seed::derive(seed, Purpose::Order, [epoch, 0]));
            (1..self.len).rev().for_each(|last| order.swap(last, rng.below(last + 1)));
        }
        let places = (self.rank..self.dealt(offset, step)).step_by(self.world_size);
        places.map(|place| order[(offset + place) % self.len]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_together_cover_what_is_left_of_an_epoch() {
        let mut rng = SampleRng::new(3);
        for seed in 0..500 {
            let (len, size, step) = (rng.below(40), 1 + rng.below(9), 1 + rng.below(4));
            let offset = rng.below(len + 1);
            let sampler = |rank, size| DistributedSampler::new(len, rank, size).unwrap().with_shuffle(seed);
            let order = sampler(0, 1).indices(2);
            let mut sorted = order.clone();
            sorted.sort();
            assert_eq!(sorted, Vec::from_iter(0..len));
            for remainder in [Remainder::Pad, Remainder::Drop, Remainder::Exact] {
                let share =
                    |rank| sampler(rank, size).with_remainder(remainder).indices_from(2, offset, step);
                let shares: Vec<_> = (0..size).map(share).collect();
                let total = shares.iter().map(Vec::len).sum();
                let dealt: Vec<_> = (0..total).map(|at| shares[at % size][at / size]).collect();
                let (left, even) = (&order[offset..], total == size * shares[0].len());
                assert!(match remainder {
                    Remainder::Pad => even && dealt.starts_with(left) && total < left.len() + size,
                    Remainder::Drop => even && left.starts_with(&dealt) && left.len() < total + size * step,
                    Remainder::Exact => dealt == left,
                });
            }
        }
    }

    #[test]
    fn the_order_changes_without_set_epoch_and_repeats_with_it() {
        let mut sampler = DistributedSampler::new(50, 0, 2).unwrap().with_shuffle(7);
        let first = sampler.next_epoch();
        assert_ne!(sampler.next_epoch(), first);
        sampler.set_epoch(0);
        assert_eq!(sampler.next_epoch(), first);
    }
}
