//! What one core can multiply and add, which the benchmark holds the kernels against.

use std::hint::black_box;
use std::time::Instant;

use super::simd::{Isa, Vector, vectorized};

/// Floating-point operations a second, over about a hundredth of one.
pub(crate) fn flops(isa: Isa) -> f64 {
    vectorized!(isa, measure())
}

#[inline(always)]
fn measure<V: Vector>() -> f64 {
    /// Enough independent sums to hide the latency of every multiplier.
    const SUMS: usize = 12;
    const ROUNDS: usize = 1 << 22;
    let factor = black_box(V::splat(0.5));
    let mut sums = black_box([V::splat(1.0); SUMS]);
    let start = Instant::now();
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = factor.mul_add(factor, *sum);
        }
    }
    black_box(sums);
    (2 * V::LANES * SUMS * ROUNDS) as f64 / start.elapsed().as_secs_f64()
}
