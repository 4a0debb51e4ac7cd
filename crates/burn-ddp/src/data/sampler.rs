//! Shards one permutation an epoch: rank `r` gets every `world_size`-th index, from the `r`-th on.
//!
//! Whatever ranks have consumed together is a prefix of the permutation. One number therefore
//! records the position, and another world size can resume from it.

use serde::{Deserialize, Serialize};

use super::order::{self, Order, Permutation, Shuffle, Weights};
use crate::DdpError;
use crate::error::Result;

/// What happens to the samples at the end of an epoch that do not divide evenly.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Remainder {
    /// The epoch's first samples are repeated until all ranks have equally many. Under a global batch they are repeated
    /// only until no micro-batch is empty. For training.
    #[default]
    Pad,
    /// The samples are left out. A loader leaves out a whole step that would not be full. For training.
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
    pub(super) shuffle: Option<Shuffle>,
    pub(super) weights: Option<Weights>,
    pub(super) remainder: Remainder,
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
        Ok(Self {
            len,
            rank,
            world_size,
            shuffle: None,
            weights: None,
            remainder: Remainder::Pad,
            next_epoch: 0,
        })
    }

    /// Shuffles each epoch anew, in a list of 8 bytes a sample. All ranks must pass the same seed.
    #[must_use]
    pub fn with_shuffle(mut self, seed: impl Into<Option<u64>>) -> Self {
        self.shuffle = seed.into().map(Shuffle::Listed);
        self
    }

    /// Shuffles each epoch anew without a list. For the same seed it gives a different order than
    /// [`with_shuffle`](Self::with_shuffle). Read the indices with [`iter`](Self::iter). All ranks must pass the
    /// same seed.
    #[must_use]
    pub fn with_lazy_shuffle(mut self, seed: u64) -> Self {
        self.shuffle = Some(Shuffle::Lazy(seed));
        self
    }

    /// Draws each epoch's `len` samples with replacement, in proportion to `weights`, from the shuffle's
    /// seed or from 0. All ranks must pass the same weights.
    #[doc(alias("WeightedRandomSampler"))]
    pub fn with_weights(mut self, weights: &[f64]) -> Result<Self> {
        self.weights = Some(Weights::new(weights, self.len).map_err(DdpError::Config)?);
        Ok(self)
    }

    /// What happens to samples that do not divide evenly.
    #[must_use]
    pub fn with_remainder(mut self, remainder: Remainder) -> Self {
        self.remainder = remainder;
        self
    }

    /// This rank's indices in `epoch`, one by one. It fails if the shuffle's list would not fit in memory.
    pub fn iter(&self, epoch: u64) -> Result<impl ExactSizeIterator<Item = usize> + Send + use<>> {
        let share = self.share(epoch, 0, 1).map_err(DdpError::Data)?;
        Ok((0..share.len).map(move |turn| share.index(turn)))
    }

    /// This rank's indices in `epoch`.
    ///
    /// # Panics
    /// If they, or the shuffle's list, would not fit in memory.
    pub fn indices(&self, epoch: u64) -> Vec<usize> {
        let indices = self.iter(epoch).unwrap_or_else(|error| panic!("{error}"));
        let mut list = order::reserve(indices.len()).unwrap_or_else(|shortage| {
            panic!("`indices` lists {} samples, and {shortage}: use `iter`", indices.len())
        });
        list.extend(indices);
        list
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
    pub(super) fn total(&self, offset: usize, step: usize) -> usize {
        let left = self.len.saturating_sub(offset);
        match self.remainder {
            Remainder::Pad => left.next_multiple_of(self.world_size),
            Remainder::Drop => left - left % step.saturating_mul(self.world_size),
            Remainder::Exact => left,
        }
    }

    /// How many of the [`total`](Self::total) samples this rank gets.
    pub(super) fn own(&self, offset: usize, step: usize) -> usize {
        (self.rank..self.total(offset, step)).step_by(self.world_size).len()
    }

    fn seed(&self) -> u64 {
        self.shuffle.map_or(0, Shuffle::seed)
    }

    /// Whether this machine has the memory for `ranks` such samplers.
    pub(super) fn check_room(&self, ranks: usize) -> Result<(), String> {
        let (Some(Shuffle::Listed(_)), None) = (self.shuffle, &self.weights) else { return Ok(()) };
        let indices = self.len.saturating_add(self.len / self.world_size).saturating_mul(ranks);
        order::check_room(indices).map_err(|shortage| order::too_long_to_shuffle(self.len, &shortage))
    }

    fn order(&self, epoch: u64) -> Result<Order, String> {
        self.check_room(1)?;
        Ok(match (&self.weights, self.shuffle) {
            (Some(weights), _) => Order::Drawn { weights: weights.clone(), seed: self.seed(), epoch },
            (None, None) => Order::Plain,
            (None, Some(Shuffle::Listed(seed))) => Order::listed(self.len, seed, epoch)?,
            (None, Some(Shuffle::Lazy(seed))) => Order::Lazy(Permutation::new(self.len, seed, epoch)),
        })
    }

    /// The `len` indices that all ranks together get from `offset` on.
    pub(super) fn all_shares(&self, epoch: u64, offset: usize, len: usize) -> Result<RankIndices, String> {
        Ok(RankIndices { order: self.order(epoch)?, first: offset, stride: 1, places: self.len, len })
    }

    pub(super) fn share(&self, epoch: u64, offset: usize, step: usize) -> Result<RankIndices, String> {
        let order = self.order(epoch)?;
        let first = offset + self.rank;
        let len = self.own(offset, step);
        let share = RankIndices { order, first, stride: self.world_size, places: self.len, len };
        if !matches!(share.order, Order::Listed(_)) {
            return Ok(share);
        }
        // The other ranks' part of a list need not be kept for the whole epoch.
        let mut own =
            order::reserve(len).map_err(|shortage| order::too_long_to_shuffle(self.len, &shortage))?;
        own.extend((0..len).map(|turn| share.index(turn)));
        Ok(RankIndices { order: Order::Listed(own), first: 0, stride: 1, places: len, len })
    }
}

/// One rank's `len` indices of an epoch.
pub(super) struct RankIndices {
    order: Order,
    first: usize,
    stride: usize,
    places: usize,
    pub(super) len: usize,
}

impl RankIndices {
    pub(super) fn index(&self, turn: usize) -> usize {
        self.order.at(self.place(turn))
    }

    /// The seed of the augmentation for this rank's sample number `turn`. A sample that is drawn twice gets two
    /// seeds.
    pub(super) fn identity(&self, turn: usize) -> usize {
        if matches!(self.order, Order::Drawn { .. }) { self.place(turn) } else { self.index(turn) }
    }

    fn place(&self, turn: usize) -> usize {
        (self.first + turn * self.stride) % self.places
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SampleRng;

    #[test]
    fn ranks_together_cover_what_is_left_of_an_epoch() {
        let mut rng = SampleRng::new(3);
        for seed in 0..500 {
            let len = rng.below(40);
            let size = 1 + rng.below(9);
            let step = 1 + rng.below(4);
            let offset = rng.below(len + 1);
            let sampler = |rank, size| {
                let plain = DistributedSampler::new(len, rank, size).unwrap();
                if seed % 2 == 0 { plain.with_shuffle(seed) } else { plain.with_lazy_shuffle(seed) }
            };
            let order = sampler(0, 1).indices(2);
            let mut sorted = order.clone();
            sorted.sort();
            assert_eq!(sorted, Vec::from_iter(0..len));
            for remainder in [Remainder::Pad, Remainder::Drop, Remainder::Exact] {
                let share = |rank| {
                    let share = sampler(rank, size).with_remainder(remainder).share(2, offset, step).unwrap();
                    Vec::from_iter((0..share.len).map(|turn| share.index(turn)))
                };
                let shares: Vec<_> = (0..size).map(share).collect();
                let total = shares.iter().map(Vec::len).sum();
                let joined: Vec<_> = (0..total).map(|at| shares[at % size][at / size]).collect();
                let left = &order[offset..];
                let even = total == size * shares[0].len();
                assert!(match remainder {
                    Remainder::Pad => even && joined.starts_with(left) && total < left.len() + size,
                    Remainder::Drop => even && left.starts_with(&joined) && left.len() < total + size * step,
                    Remainder::Exact => joined == left,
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

    #[test]
    fn draws_follow_the_weights_at_any_world_size() {
        let weights: Vec<_> = (0..4000).map(|index| [0.0, 1.0, 3.0, 0.0][index % 4]).collect();
        let drawn = |rank, size, epoch| {
            DistributedSampler::new(4000, rank, size).unwrap().with_weights(&weights).unwrap().indices(epoch)
        };
        let all = drawn(0, 1, 0);
        let counts = [0, 1, 2, 3].map(|class| all.iter().filter(|index| *index % 4 == class).count());
        assert!(counts[0] + counts[3] == 0 && counts[1].abs_diff(1000) < 100, "{counts:?}");
        assert!(drawn(1, 4, 0).iter().eq(all.iter().skip(1).step_by(4)));
        assert_ne!(drawn(0, 1, 1), all);
    }

    #[test]
    fn unusable_weights_are_named() {
        for (weights, cause) in [
            (&[1.0][..], "as many weights"),
            (&[1.0, -1.0], "sample 1"),
            (&[f64::NAN, 1.0], "sample 0"),
            (&[0.0, 0.0], "add up to 0"),
            (&[f64::MAX, f64::MAX], "add up to inf"),
        ] {
            let error = DistributedSampler::new(2, 0, 1).unwrap().with_weights(weights).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
