//! Functions of whole vectors. Each passes NaN on.

use super::Vector;
use crate::cpu::float::Float;

/// Below this, `exp` gives 0. Its subnormal results would slow down every product that they entered.
const SMALLEST_EXPONENT: f32 = -80.0;

/// Φ(-a) = exp(-a²/2) · t · P(t) with t = 1 / (1 + `TAIL_SCALE` · a). This P is a minimax fit, within
/// 1.1e-7 of the true value, relatively, for a from 0 to 13.
pub(crate) const TAIL_SCALE: f32 = 0.30625;
pub(crate) const TAIL: [f32; 8] =
    [0.12214512, 0.12284968, 0.104597695, 0.11804976, -0.031831414, 0.17782433, -0.15013298, 0.03649787];

/// 1 / √2π.
pub(crate) const NORMAL_PEAK: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::FRAC_1_SQRT_2 / 2.0;

/// The coefficients start with the constant one.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[N - 1]);
    for index in (0..N - 1).rev() {
        sum = sum.mul_add(x, V::splat(coefficients[index]));
    }
    sum
}

/// For `x` of at most 0.
#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    /// Adding this rounds to a whole number, and leaves it in the lowest bits with the exponent's bias.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    /// ln 2 in two parts, of which the first has few enough bits to multiply exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 8] = [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];

    let smallest = V::splat(SMALLEST_EXPONENT);
    let bounded = x.if_below(smallest, smallest, x);
    let rounded = bounded.mul_add(V::splat(std::f32::consts::LOG2_E), V::splat(ROUNDER));
    let power = rounded - V::splat(ROUNDER);
    let rest = power.mul_add(V::splat(-LN_2[1]), power.mul_add(V::splat(-LN_2[0]), bounded));
    x.if_below(smallest, V::zero(), polynomial(rest, TAYLOR) * rounded.shift_into_exponent())
}

#[inline(always)]
fn abs<V: Vector>(x: V) -> V {
    x.if_below(V::zero(), V::zero() - x, x)
}

/// The logistic function, and its derivative.
#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> (V, V) {
    let one = V::splat(1.0);
    let small = exp(V::zero() - abs(x));
    let upper = one / (one + small);
    let lower = small * upper;
    (x.if_below(V::zero(), lower, upper), lower * upper)
}

/// The hyperbolic tangent, and its derivative.
#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> (V, V) {
    const TAYLOR: [f32; 5] = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0];
    let (gate, slope) = sigmoid(x + x);
    // Near zero the logistic function has lost the digits that matter.
    let value = abs(x).if_below(V::splat(0.25), x * polynomial(x * x, TAYLOR), gate + gate - V::splat(1.0));
    (value, slope * V::splat(4.0))
}

/// The standard normal distribution function, and its density.
#[inline(always)]
pub(crate) fn normal<V: Vector>(x: V) -> (V, V) {
    let one = V::splat(1.0);
    let bell = exp(x * x * V::splat(-0.5));
    let t = one / abs(x).mul_add(V::splat(TAIL_SCALE), one);
    let tail = bell * t * polynomial(t, TAIL);
    (x.if_below(V::zero(), tail, one - tail), bell * V::splat(NORMAL_PEAK))
}

#[inline(always)]
pub(crate) fn largest<V: Vector>(values: &[f32]) -> f32 {
    let mut largest = V::splat(f32::NEG_INFINITY);
    for at in V::starts(values.len()) {
        let value = V::read_or(&values[at..], f32::NEG_INFINITY);
        largest = largest.if_below(value, value, largest);
    }
    largest.largest()
}

/// The terms that a lane adds up in f32 before they move to f64.
pub(crate) const F32_TERMS: usize = 64;

#[inline(always)]
pub(crate) fn sum<V: Vector>(values: &[impl Float]) -> f64 {
    sum_around::<V>(values, 0.0)
}

/// The sum of each value less `origin`.
#[inline(always)]
pub(crate) fn sum_around<V: Vector>(values: &[impl Float], origin: f32) -> f64 {
    let mut total = 0.0;
    for part in values.chunks(F32_TERMS * V::LANES) {
        let mut sum = V::zero();
        for at in V::starts(part.len()) {
            sum = sum + (V::read_or(&part[at..], origin) - V::splat(origin));
        }
        total += f64::from(sum.sum());
    }
    total
}

/// Replaces each value by `exp(scale * (value - largest))`, and returns the largest.
#[inline(always)]
pub(crate) fn exponentiate<V: Vector>(values: &mut [f32], scale: f32) -> f32 {
    let largest = largest::<V>(values);
    for at in V::starts(values.len()) {
        exp((V::read_or(&values[at..], largest) - V::splat(largest)) * V::splat(scale))
            .write(&mut values[at..]);
    }
    largest
}

#[inline(always)]
pub(crate) fn scale<V: Vector>(values: &mut [f32], factor: f32) {
    for at in V::starts(values.len()) {
        (V::read(&values[at..]) * V::splat(factor)).write(&mut values[at..]);
    }
}
