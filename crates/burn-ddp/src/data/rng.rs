//! The generator behind shuffling and augmentation. Checkpoints depend on its exact output.

use rand::rngs::ChaCha8Rng;
use rand::{Rng, SeedableRng};

/// Random numbers that depend only on the seed, the epoch and the sample, so that neither the
/// world size nor a restart changes them.
#[derive(Debug)]
pub struct SampleRng(ChaCha8Rng);

impl SampleRng {
    pub(crate) fn new(seed: u64) -> Self {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        Self(ChaCha8Rng::from_seed(key))
    }

    /// 64 random bits, which can also seed a generator of your own.
    pub fn bits(&mut self) -> u64 {
        self.0.next_u64()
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

pub(crate) fn below(bits: u64, bound: usize) -> usize {
    ((u128::from(bits) * bound as u128) >> 64) as usize
}

pub(super) fn uniform(bits: u64) -> f64 {
    (bits >> 11) as f64 / (1u64 << 53) as f64
}
