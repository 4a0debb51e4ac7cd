//! Exact sums on the CPU.

use burn::tensor::{DType, Element, TensorData};

use super::{Host, TASK, spread, widest};
use crate::AnyTensor;

/// Adds `scale * values` to `sums`, and returns the largest absolute value. It is NaN if any is.
pub(crate) fn add(sums: &mut [i64], values: AnyTensor, scale: f64) -> f32 {
    match values.dtype() {
        DType::F64 => add_as::<f64>(sums, &Host::new(values), scale),
        _ => add_as::<f32>(sums, &Host::new(values.cast(DType::F32)), scale),
    }
}

fn add_as<E: Element + bytemuck::Pod + Into<f64>>(sums: &mut [i64], values: &Host, scale: f64) -> f32 {
    let tasks = sums.chunks_mut(TASK).zip(values.read::<E>().chunks(TASK)).collect();
    let largest = spread(tasks, |(sums, values): (&mut [i64], &[E])| {
        widest(
            #[inline(always)]
            || add_task(sums, values, scale),
        )
    });
    f32::from_bits(largest.into_iter().max().unwrap_or(0))
}

/// Returns the bits of the largest absolute value. Bits are ordered as their floats are, with NaN last.
#[inline(always)]
fn add_task<E: Copy + Into<f64>>(sums: &mut [i64], values: &[E], scale: f64) -> u32 {
    let mut largest = 0;
    for (sum, value) in sums.iter_mut().zip(values) {
        let value: f64 = (*value).into();
        *sum = sum.wrapping_add(nearest_integer(value * scale));
        largest = largest.max((value as f32).abs().to_bits());
    }
    largest
}

/// `value.round_ties_even() as i64` for a value that fits. That cast saturates, and the compiler does not vectorise it.
#[inline(always)]
fn nearest_integer(value: f64) -> i64 {
    // Adding this rounds a small value to an integer, and leaves that in the low bits of the mantissa.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    const LOW_HALF: f64 = (1u64 << 32) as f64;
    let integer = |rounded: f64| rounded.to_bits().wrapping_sub(ROUNDER.to_bits());
    let high = value / LOW_HALF + ROUNDER;
    let low = value - (high - ROUNDER) * LOW_HALF + ROUNDER;
    (integer(high) << 32).wrapping_add(integer(low)) as i64
}

/// `factor * sums`, in f64 if `dtype` is that, and otherwise in f32.
pub(crate) fn scaled(sums: &[i64], factor: f64, dtype: DType) -> TensorData {
    let values = sums.iter().map(|sum| *sum as f64 * factor);
    match dtype {
        DType::F64 => TensorData::new(values.collect(), [sums.len()]),
        _ => TensorData::new(values.map(|value| value as f32).collect(), [sums.len()]),
    }
}

const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const EXPONENTS: usize = 256;
const EXPONENT_BIAS: i32 = 127;

/// A sum of squares of f32 values that has lost no bit. For each exponent, it has the sum of the squared mantissas.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Squares(pub Vec<u128>);

impl Default for Squares {
    fn default() -> Self {
        Self(vec![0; EXPONENTS])
    }
}

impl Squares {
    /// Adds the squares of `values`. It reads a GPU's values to the host.
    pub fn add(&mut self, values: AnyTensor) {
        if values.elements() == 0 {
            return;
        }
        let values = Host::new(values.cast(DType::F32));
        for bins in spread(values.read::<f32>().chunks(TASK).collect(), squares_of_task) {
            self.0.iter_mut().zip(bins).for_each(|(sum, bin)| *sum += u128::from(bin));
        }
    }

    /// The sum, which is infinite if any value was not finite.
    pub fn total(&self) -> f64 {
        if self.0[EXPONENTS - 1] > 0 {
            return f64::INFINITY;
        }
        let term = |(exponent, sum): (usize, &u128)| {
            // Subnormal numbers have the exponent 0, and the scale of the exponent 1.
            let power = exponent.max(1) as i32 - EXPONENT_BIAS - MANTISSA_BITS as i32;
            *sum as f64 * 2f64.powi(2 * power)
        };
        self.0.iter().enumerate().map(term).sum()
    }
}

/// A squared mantissa has 48 bits, so a task's 2^16 of them fit in a u64.
fn squares_of_task(values: &[f32]) -> [u64; EXPONENTS] {
    let mut bins = [0; EXPONENTS];
    for bits in values.iter().map(|value| value.abs().to_bits()) {
        let exponent = (bits >> MANTISSA_BITS) as usize;
        let leading_one = u32::from(exponent > 0) << MANTISSA_BITS;
        let mantissa = u64::from(bits & ((1 << MANTISSA_BITS) - 1) | leading_one);
        bins[exponent] += mantissa * mantissa;
    }
    bins
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    #[test]
    fn rounding_equals_the_cast_over_the_whole_range() {
        let mut rng = ChaCha8Rng::seed_from_u64(29);
        let drawn = (0..20_000).map(|at| rng.random_range(-1.0..1.0) * 2f64.powi(at % 70 - 6));
        for value in drawn.chain([0.5, 1.5, -2.5, 2147483648.5, -6442450944.5]) {
            assert_eq!(nearest_integer(value), value.round_ties_even() as i64, "{value}");
        }
    }
}
