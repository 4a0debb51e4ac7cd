//! Dropout. The same pass serves forward and backward.

use burn_ddp_kernels::AnyTensor;

use super::buffer::{Slot, Target, Unwritten};
use super::host::{self, Host};
use super::simd::{Isa, Vector, vectorized};
use super::threads;
use crate::arguments::{Dropping, FACTORS, ROW};

pub(crate) fn apply(isa: Isa, dropping: &Dropping, x: AnyTensor) -> AnyTensor {
    let shape = x.shape();
    let hash = dropping.on_host();
    let x = Host::new(x);
    let mut y = Unwritten::new(x.len());
    let rows = threads::items_per_task(ROW);
    threads::for_each(x.chunks(rows * ROW).zip(y.chunks_mut(rows * ROW)).enumerate(), |(task, (x, y))| {
        for (row, (x, y)) in x.chunks(ROW).zip(y.chunks_mut(ROW)).enumerate() {
            vectorized!(isa, drop_row(hash, task * rows + row, x, y));
        }
    });
    // SAFETY: the tasks cover every row, and each row is written whole.
    host::tensor(unsafe { y.assume_written() }, &shape)
}

/// The compiler vectorises this loop by itself, once it may use the instruction set.
#[inline(always)]
#[allow(clippy::extra_unused_type_parameters)]
fn drop_row<V: Vector>(hash: Hash, row: usize, x: &[f32], y: &mut [Slot]) {
    let key = hash.key(row);
    for column in 0..x.len().min(y.len()) {
        y[column].set(x[column] * hash.factor(key, column));
    }
}

impl Dropping {
    pub(crate) fn on_host(&self) -> Hash {
        let seed = Host::new(self.seed.clone());
        Hash { seed: [seed[0] as u32, seed[1] as u32], threshold: self.threshold, scale: self.scale }
    }
}

/// The mask as a function. `cube::dropout` has the same one.
#[derive(Clone, Copy)]
pub(crate) struct Hash {
    seed: [u32; 2],
    threshold: u32,
    scale: f32,
}

impl Hash {
    /// What all the values of a row start from.
    #[inline(always)]
    pub(crate) fn key(self, row: usize) -> u32 {
        mix(mix(row as u32 ^ self.seed[0]).wrapping_add(self.seed[1]))
    }

    /// 0 for a value that is dropped.
    #[inline(always)]
    pub(crate) fn factor(self, key: u32, column: usize) -> f32 {
        let hash = mix(key.wrapping_add((column as u32).wrapping_mul(FACTORS[2])));
        if hash >= self.threshold { self.scale } else { 0.0 }
    }
}

#[inline(always)]
fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(FACTORS[0]);
    let x = (x ^ (x >> 15)).wrapping_mul(FACTORS[1]);
    x ^ (x >> 15)
}
