//! Dropout. The same pass serves forward and backward.

use burn_ddp_kernels::AnyTensor;

use super::buffer::{Slot, Target, Unwritten};
use super::host::{self, Host};
use super::simd::{Isa, Vector, vectorized};
use super::threads;
use crate::dropout::{Dropping, Hash, ROW};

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
