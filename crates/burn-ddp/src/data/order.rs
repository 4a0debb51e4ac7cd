//! Which index stands at each place of an epoch, and the generator behind shuffling and augmentation.
//!
//! Checkpoints depend on the exact output of everything here.

use std::sync::Arc;

use rand::rngs::ChaCha8Rng;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};

use crate::room;
use crate::seed::{self, Purpose};

/// The kind of shuffle, with its seed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Shuffle {
    /// Shuffles a list of all indices.
    Listed(u64),
    Lazy(u64),
}

impl Shuffle {
    pub(super) fn seed(self) -> u64 {
        match self {
            Self::Listed(seed) | Self::Lazy(seed) => seed,
        }
    }
}

pub(super) enum Order {
    Plain,
    Listed(Vec<usize>),
    Lazy(Permutation),
    /// Draws each sample independently, by weight.
    Drawn {
        weights: Weights,
        seed: u64,
        epoch: u64,
    },
}

impl Order {
    pub(super) fn listed(len: usize, seed: u64, epoch: u64) -> Result<Self, String> {
        let mut order = reserve(len).map_err(|shortage| too_long_to_shuffle(len, &shortage))?;
        order.extend(0..len);
        // Our own Fisher-Yates shuffle, since `rand` may change its own between versions.
        let mut rng = SampleRng::new(seed::derive(seed, Purpose::Order, [epoch, 0]));
        (1..len).rev().for_each(|last| order.swap(last, rng.below(last + 1)));
        Ok(Self::Listed(order))
    }

    pub(super) fn at(&self, place: usize) -> usize {
        match self {
            Self::Plain => place,
            Self::Listed(order) => order[place],
            Self::Lazy(permutation) => permutation.at(place),
            Self::Drawn { weights, seed, epoch } => {
                weights.pick(uniform(seed::derive(*seed, Purpose::Draw, [*epoch, place as u64])))
            }
        }
    }
}

/// The running sums of the samples' weights, which end at 1.
#[derive(Clone, derive_more::Debug)]
#[debug("Weights")]
pub(super) struct Weights(Arc<[f64]>);

impl Weights {
    pub(super) fn new(weights: &[f64], samples: usize) -> Result<Self, String> {
        if weights.len() != samples {
            return Err(format!("{samples} samples need as many weights, not {}", weights.len()));
        }
        if let Some(index) = weights.iter().position(|weight| !weight.is_finite() || *weight < 0.0) {
            let weight = weights[index];
            return Err(format!("sample {index}'s weight is {weight}, but must be finite and at least 0"));
        }
        let total: f64 = weights.iter().sum();
        if total == 0.0 || !total.is_finite() {
            return Err(format!("the weights add up to {}, so no sample can be drawn", total + 0.0));
        }
        let sums = weights.iter().scan(0.0, |sum, weight| {
            *sum += weight;
            Some(*sum / total)
        });
        Ok(Self(sums.collect()))
    }

    /// `uniform` is in `0.0..1.0`.
    fn pick(&self, uniform: f64) -> usize {
        self.0.partition_point(|sum| *sum <= uniform)
    }
}

pub(super) fn too_long_to_shuffle(len: usize, shortage: &str) -> String {
    format!("the default shuffle lists all {len} samples, and {shortage}: use `with_lazy_shuffle`")
}

/// Refuses a list that does not fit in memory. Linux would allocate it, and then kill the process that fills it.
pub(super) fn check_room(indices: usize) -> Result<(), String> {
    room::check_free(indices.saturating_mul(size_of::<usize>()))
}

/// An empty list with room for `indices`.
pub(super) fn reserve(indices: usize) -> Result<Vec<usize>, String> {
    check_room(indices)?;
    let mut list = Vec::new();
    let refused = |_| format!("the system refuses the {} MiB", (indices * size_of::<usize>()) >> 20);
    list.try_reserve_exact(indices).map_err(refused)?;
    Ok(list)
}

/// Random numbers that depend only on the seed, the epoch and the sample, so that neither the
/// world size nor a restart changes them.
#[derive(Debug)]
pub struct SampleRng {
    generator: ChaCha8Rng,
    pub(super) epoch: u64,
}

impl SampleRng {
    pub(crate) fn new(seed: u64) -> Self {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        Self { generator: ChaCha8Rng::from_seed(key), epoch: 0 }
    }

    /// The sample's epoch, from 0, for an augmentation that alternates or changes as training goes on.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// 64 random bits, which can also seed a generator of your own.
    pub fn bits(&mut self) -> u64 {
        self.generator.next_u64()
    }

    /// An integer in `0..bound`, or 0 if that is empty.
    pub fn below(&mut self, bound: usize) -> usize {
        below(self.bits(), bound)
    }

    /// A number in `0.0..1.0`.
    pub fn uniform(&mut self) -> f64 {
        uniform(self.bits())
    }
}

pub(super) fn below(bits: u64, bound: usize) -> usize {
    ((u128::from(bits) * bound as u128) >> 64) as usize
}

fn uniform(bits: u64) -> f64 {
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

const FEISTEL_ROUNDS: usize = 12;
/// With narrower halves, a few rounds leave short orders visibly uneven.
const FEWEST_BITS: u32 = 4;

/// A shuffled order that is computed one place at a time: a Feistel network over the smallest square power of two that
/// holds `0..len`.
#[derive(Debug, Clone)]
pub(super) struct Permutation {
    len: u64,
    half_bits: u32,
    keys: [u64; FEISTEL_ROUNDS],
}

impl Permutation {
    pub(super) fn new(len: usize, seed: u64, epoch: u64) -> Self {
        let bits = u64::BITS - (len as u64).saturating_sub(1).leading_zeros();
        let keys = std::array::from_fn(|round| seed::derive(seed, Purpose::LazyOrder, [epoch, round as u64]));
        Self { len: len as u64, half_bits: bits.div_ceil(2).max(FEWEST_BITS), keys }
    }

    /// `place` must be below the length.
    pub(super) fn at(&self, place: usize) -> usize {
        // The network's cycle through `place` must come back into range, at the latest at `place` itself.
        let mut value = self.encipher(place as u64);
        while value >= self.len {
            value = self.encipher(value);
        }
        value as usize
    }

    fn encipher(&self, value: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        let round =
            |(left, right): (u64, u64), key: &u64| (right, left ^ (seed::scramble(right ^ key) & mask));
        let (left, right) = self.keys.iter().fold((value >> self.half_bits, value & mask), round);
        left << self.half_bits | right
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_comes_once() {
        for len in (0..300).chain([1023, 1024, 1025, 65_537]) {
            let permutation = Permutation::new(len, len as u64, 3);
            let mut order: Vec<_> = (0..len).map(|place| permutation.at(place)).collect();
            order.sort();
            assert_eq!(order, Vec::from_iter(0..len));
        }
    }

    #[test]
    fn every_pair_of_neighbours_is_equally_likely() {
        for len in [3, 20] {
            let mut counts = vec![0.0; len * len];
            let pairs = len * (len - 1);
            for epoch in 0..50 * pairs {
                let permutation = Permutation::new(len, 1, epoch as u64);
                counts[permutation.at(0) * len + permutation.at(1)] += 1.0;
            }
            let distinct = counts.iter().enumerate().filter(|(pair, _)| pair / len != pair % len);
            let chi_squared: f64 = distinct.map(|(_, count)| (count - 50.0) * (count - 50.0) / 50.0).sum();
            assert!(chi_squared < pairs as f64 + 4.0 * (2.0 * pairs as f64).sqrt(), "{len}: {chi_squared}");
        }
    }
}
