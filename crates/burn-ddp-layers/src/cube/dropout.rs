//! Dropout, with the mask that `crate::dropout::Hash` gives. The same kernel serves forward and backward.

use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{into_contiguous, longest_vector, start, widest_vector};
use burn_ddp_kernels::cube::team::unit_each;
use burn_ddp_kernels::cube::{element, flat_arg};
use cubecl::prelude::*;

use super::Gpu;
use super::layout::allocate_like;
use super::operation::{like, single};
use crate::arguments::{Dropping, FACTORS, ROW};

const FIRST: u32 = FACTORS[0];
const SECOND: u32 = FACTORS[1];
const STEP: u32 = FACTORS[2];

#[cube]
fn mix(x: u32) -> u32 {
    let once = (x ^ (x >> 16u32)) * FIRST;
    let twice = (once ^ (once >> 15u32)) * SECOND;
    twice ^ (twice >> 15u32)
}

/// What all the values of a row start from.
#[cube]
pub(super) fn key(seed: &[f32], row: usize) -> u32 {
    mix(mix(row as u32 ^ u32::cast_from(seed[0])) + u32::cast_from(seed[1]))
}

/// The factors of a row's values from `column` on: `scale`, or 0 for a value that is dropped.
#[cube]
pub(super) fn factors<N: Size>(key: u32, column: usize, threshold: u32, scale: f32) -> Vector<f32, N> {
    let mut factors = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..N::value() {
        let hash = mix(key + (column + index) as u32 * STEP);
        factors.insert(index, select(hash >= threshold, scale, 0.0f32));
    }
    factors
}

#[cube(launch)]
fn drop_values<F: Float, N: Size>(
    x: &[Vector<F, N>],
    seed: &[f32],
    y: &mut [Vector<F, N>],
    vectors: usize,
    threshold: u32,
    scale: f32,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < vectors {
        let at = ABSOLUTE_POS * N::value();
        let factors = factors::<N>(key(seed, at / ROW), at % ROW, threshold, scale);
        y[ABSOLUTE_POS] = Vector::cast_from(Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]) * factors);
    }
}

pub(crate) fn apply(_: Gpu, dropping: &Dropping, x: AnyTensor) -> AnyTensor {
    let Dropping { seed, threshold, scale } = dropping.clone();
    let output = like(&x);
    single("dropout", [x, seed.into()], [], output, move |[x, seed], []| {
        let x = into_contiguous(x);
        let y = allocate_like(&x);
        let len = x.meta.num_elements();
        let vector = widest_vector(x.dtype, [longest_vector(&x.client), start(&x), len]);
        let (count, dim) = unit_each(&x.client, len / vector);
        let [values, seed, results] = [&x, &seed, &y].map(flat_arg);
        let dtype = element(x.dtype);
        drop_values::launch(
            &x.client,
            count,
            dim,
            vector,
            values,
            seed,
            results,
            len / vector,
            threshold,
            scale,
            dtype,
        );
        y
    })
}
