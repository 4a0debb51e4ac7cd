//! A shuffled order that is computed one place at a time. Checkpoints depend on its exact output.

use crate::seed::{self, Purpose};

const ROUNDS: usize = 12;
/// With narrower halves, a few rounds leave short orders visibly uneven.
const FEWEST_BITS: u32 = 4;

/// A Feistel network over the smallest square power of two that holds `0..len`.
#[derive(Debug, Clone)]
pub(crate) struct Permutation {
    len: u64,
    half_bits: u32,
    keys: [u64; ROUNDS],
}

impl Permutation {
    pub(crate) fn new(len: usize, seed: u64, epoch: u64) -> Self {
        let bits = u64::BITS - (len as u64).saturating_sub(1).leading_zeros();
        let keys = std::array::from_fn(|round| seed::derive(seed, Purpose::LazyOrder, [epoch, round as u64]));
        Self { len: len as u64, half_bits: bits.div_ceil(2).max(FEWEST_BITS), keys }
    }

    /// `place` must be below the length.
    pub(crate) fn at(&self, place: usize) -> usize {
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
