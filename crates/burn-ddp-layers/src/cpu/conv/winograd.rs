//! Winograd's F(4, 3) down the image, which halves the multiplications of a kernel three rows high.
//!
//! A *strip* is four target rows. Its six source rows and the kernel's three are each mixed into six
//! *points*. Every point is then a convolution one row high, and their six results mix into the strip.
//! Mixing whole rows needs no shuffles, which is why the width is left alone.
//!
//! With 16 channels, mixing in this one direction already takes a quarter of the time.
#![allow(unsafe_code, reason = "a bounds check for each vector would cost as much as mixing it")]
#![allow(clippy::needless_range_loop, reason = "constant bounds keep the rows in registers")]

use super::Sizes;
use crate::cpu::float::Float;
use crate::cpu::matrix::Mat;
use crate::cpu::product::Panels;
use crate::cpu::simd::{Isa, Vector};

pub(super) const STRIP: usize = 4;
pub(super) const POINTS: usize = 6;
pub(super) const KERNEL: usize = 3;

/// The point that enters every row of a strip unscaled, and so can carry a bias.
pub(super) const PLAIN_POINT: usize = 1;

/// Whether the saving is worth the mixing.
pub(super) fn pays(isa: Isa, sizes: Sizes) -> bool {
    /// With fewer channels, mixing a value costs more than its multiplications.
    const FEWEST_CHANNELS: usize = 16;
    /// The output pixels that repay mixing a weight that does not stay in the second-level cache.
    const MANY_PIXELS: usize = 512;
    let [down, across] = sizes.extents;
    let has_many_pixels = sizes.batch * down.output * across.output >= MANY_PIXELS;
    let most_weights = if has_many_pixels { 512 * 512 * 9 } else { 128 * 128 * 9 };
    let fills_its_strips = |rows: usize| 4 * rows > 3 * rows.next_multiple_of(STRIP);
    (down.kernel, down.stride, down.dilation, across.stride) == (KERNEL, 1, 1, 1)
        // Pairs of bf16 cannot be mixed.
        && isa.dot().is_none()
        && fills_its_strips(down.output)
        && sizes.inputs.min(sizes.outputs) >= FEWEST_CHANNELS
        && sizes.inputs * sizes.outputs * sizes.taps() <= most_weights
}

/// A constant matrix that mixes `FROM` rows into `TO` rows. It is a type, so that the compiler removes its zeros and
/// ones.
pub(super) trait Mixture<const FROM: usize, const TO: usize> {
    const SHARES: [[f32; FROM]; TO];

    #[inline(always)]
    fn mix<V: Vector>(&self, rows: [V; FROM]) -> [V; TO] {
        let mut mixed = [V::zero(); TO];
        for to in 0..TO {
            for from in 0..FROM {
                if Self::SHARES[to][from] != 0.0 {
                    mixed[to] = rows[from].mul_add(V::splat(Self::SHARES[to][from]), mixed[to]);
                }
            }
        }
        mixed
    }
}

/// From a strip's source rows to the points, which are 0, 1, -1, 2, -2 and infinity.
pub(super) struct Source;

impl Mixture<POINTS, POINTS> for Source {
    const SHARES: [[f32; POINTS]; POINTS] = [
        [4.0, 0.0, -5.0, 0.0, 1.0, 0.0],
        [0.0, -4.0, -4.0, 1.0, 1.0, 0.0],
        [0.0, 4.0, -4.0, -1.0, 1.0, 0.0],
        [0.0, -2.0, -1.0, 2.0, 1.0, 0.0],
        [0.0, 2.0, -1.0, -2.0, 1.0, 0.0],
        [0.0, 4.0, 0.0, -5.0, 0.0, 1.0],
    ];
}

/// From the kernel's rows to the points.
pub(super) struct Kernel;

impl Mixture<KERNEL, POINTS> for Kernel {
    const SHARES: [[f32; KERNEL]; POINTS] = [
        [1.0 / 4.0, 0.0, 0.0],
        [-1.0 / 6.0, -1.0 / 6.0, -1.0 / 6.0],
        [-1.0 / 6.0, 1.0 / 6.0, -1.0 / 6.0],
        [1.0 / 24.0, 1.0 / 12.0, 1.0 / 6.0],
        [1.0 / 24.0, -1.0 / 12.0, 1.0 / 6.0],
        [0.0, 0.0, 1.0],
    ];
}

/// The same for the input's gradient, which meets the kernel upside down.
pub(super) struct UpturnedKernel;

impl Mixture<KERNEL, POINTS> for UpturnedKernel {
    const SHARES: [[f32; KERNEL]; POINTS] = {
        let mut shares = Kernel::SHARES;
        let mut point = 0;
        while point < POINTS {
            shares[point].reverse();
            point += 1;
        }
        shares
    };
}

/// From the points' sums to a strip's rows.
pub(super) struct Target;

impl Mixture<POINTS, STRIP> for Target {
    const SHARES: [[f32; POINTS]; STRIP] = [
        [1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
        [0.0, 1.0, -1.0, 2.0, -2.0, 0.0],
        [0.0, 1.0, 1.0, 4.0, 4.0, 0.0],
        [0.0, 1.0, -1.0, 8.0, -8.0, 1.0],
    ];
}

/// The transpose of a mixture, which carries a gradient back through it.
pub(super) struct Transposed<M>(pub(super) M);

impl<const FROM: usize, const TO: usize, M: Mixture<TO, FROM>> Mixture<FROM, TO> for Transposed<M> {
    const SHARES: [[f32; FROM]; TO] = {
        let mut shares = [[0.0; FROM]; TO];
        let mut at = 0;
        while at < FROM * TO {
            shares[at / FROM][at % FROM] = M::SHARES[at % FROM][at / FROM];
            at += 1;
        }
        shares
    };
}

/// `rows` has groups of `N` rows of `len` values. `points` gets six parts, each with a row for every group.
#[inline(always)]
fn to_points<V: Vector, const N: usize>(
    mixture: &impl Mixture<N, POINTS>,
    rows: &[f32],
    len: usize,
    points: &mut [f32],
) {
    let shape = [rows.len() / (N * len), len];
    let from = std::array::from_fn(|row| Mat::new(&rows[row * len..], shape, N * len));
    mix_rows::<V, _, _>(mixture, from, len, points, [len, rows.len() / N]);
}

/// The reverse of [`to_points`]. It fills `rows`.
#[inline(always)]
pub(super) fn from_points<V: Vector, const N: usize>(
    mixture: &impl Mixture<POINTS, N>,
    points: &[f32],
    len: usize,
    rows: &mut [f32],
) {
    let part = rows.len() / N;
    let shape = [rows.len() / (N * len), len];
    let from = std::array::from_fn(|point| Mat::new(&points[point * part..], shape, len));
    mix_rows::<V, _, _>(mixture, from, len, rows, [N * len, len]);
}

/// Mixes the first `len` values of each row of the matrices. Result `k` of row `i` goes to
/// `i * row_stride + k * result_stride` in `to`.
#[inline(always)]
pub(super) fn mix_rows<V: Vector, const FROM: usize, const TO: usize>(
    mixture: &impl Mixture<FROM, TO>,
    from: [Mat<impl Float>; FROM],
    len: usize,
    to: &mut [f32],
    [row_stride, result_stride]: [usize; 2],
) {
    let Some(last) = from[0].rows.checked_sub(1) else { return };
    assert!(from.iter().all(|from| last * from.row_stride + len <= from.values.len()));
    assert!(last * row_stride + (TO - 1) * result_stride + len <= to.len());
    for row in 0..last + 1 {
        for at in V::starts(len) {
            let lanes = V::LANES.min(len - at);
            let mut values = [V::zero(); FROM];
            for index in 0..FROM {
                let start = row * from[index].row_stride + at;
                // SAFETY: the end of the last row was checked above.
                values[index] = V::read(unsafe { from[index].values.get_unchecked(start..start + lanes) });
            }
            let mixed = mixture.mix(values);
            for index in 0..TO {
                let start = row * row_stride + index * result_stride + at;
                // SAFETY: so was the end of its last result.
                mixed[index].write(unsafe { to.get_unchecked_mut(start..start + lanes) });
            }
        }
    }
}

/// [`to_points`] on a product's right factor, where `run` of its rows make one row to be mixed.
#[inline(always)]
pub(super) fn panels_to_points<V: Vector, const N: usize>(
    mixture: &impl Mixture<N, POINTS>,
    rows: &mut Panels,
    run: usize,
    points: &mut Panels,
) {
    let [depth, cols] = rows.shape();
    points.reshape([depth / N * POINTS, cols]);
    for ((rows, width), (points, _)) in rows.each::<V>().zip(points.each::<V>()) {
        to_points::<V, N>(mixture, rows, run * width, points);
    }
}
