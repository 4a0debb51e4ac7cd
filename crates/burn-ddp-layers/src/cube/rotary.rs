//! Rotary positions. A unit takes two vectors of a head, which hold whole pairs between them.

use burn::tensor::Tensor;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{vector_size, widest_vector};
use burn_ddp_kernels::cube::team::unit_each;
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::Gpu;
use super::layout::{allocate_like, pitch, rows, sizes};
use super::operation::{like, single};
use crate::arguments::Pairing;

/// `half` is half a head's width, in vectors. Heads from `turned` on are copied.
#[cube(launch)]
fn turn_pairs<F: Float, N: Size>(
    x: &[Vector<F, N>],
    table: &[f32],
    y: &mut [Vector<F, N>],
    rows: usize,
    positions: usize,
    heads: usize,
    turned: usize,
    half: usize,
    pitch: usize,
    table_pitch: usize,
    direction: f32,
    #[comptime] by_halves: bool,
    #[define(F)] _dtype: ElemType,
) {
    let row = ABSOLUTE_POS / half;
    if row < rows {
        let size = N::value();
        let own = ABSOLUTE_POS % half;
        let turns = row % heads < turned;
        let near = if by_halves { own } else { 2 * own };
        let far = if by_halves { own + half } else { 2 * own + 1 };
        let mut low = Vector::<f32, N>::cast_from(x[row * pitch + near]);
        let mut high = Vector::<f32, N>::cast_from(x[row * pitch + far]);
        let mut values = Array::<f32>::new(comptime![2 * size]);
        #[unroll]
        for index in 0..size {
            values[index] = low.extract(index);
            values[size + index] = high.extract(index);
        }
        #[unroll]
        for pair in 0..size {
            // A row of the table is a cosine and a sine, and each pair has that row twice.
            let angle = 2 * table_pitch * ((row / heads % positions * half + own) * size + pair);
            let cosine = table[angle];
            let sine = table[angle + 1] * direction;
            let left = comptime![if by_halves { pair } else { 2 * pair }];
            let right = comptime![if by_halves { size + pair } else { 2 * pair + 1 }];
            let first = values[left];
            let second = values[right];
            values[left] = select(turns, first * cosine - second * sine, first);
            values[right] = select(turns, second * cosine + first * sine, second);
        }
        #[unroll]
        for index in 0..size {
            low.insert(index, values[index]);
            high.insert(index, values[size + index]);
        }
        y[2 * row * half + near] = Vector::cast_from(low);
        y[2 * row * half + far] = Vector::cast_from(high);
    }
}

/// See the CPU's function of this name.
pub(crate) fn turn(_: Gpu, x: Tensor<4>, table: Tensor<3>, pairing: Pairing, direction: f32) -> Tensor<4> {
    let heads = x.dims()[2];
    turn_first(heads, x, table, pairing, direction)
}

/// The same, for only the first `turned` heads.
pub(crate) fn turn_first(
    turned: usize,
    x: Tensor<4>,
    table: Tensor<3>,
    pairing: Pairing,
    direction: f32,
) -> Tensor<4> {
    let [_, positions, heads, _] = x.dims();
    let x = AnyTensor::from(x);
    let run = move |[x, table]: [CubeTensor; 2], []: [Option<CubeTensor>; 0]| {
        let y = allocate_like(&x);
        let [x, table] = [x, table].map(rows);
        let [rows, width] = sizes(&x);
        let vector = widest_vector(x.dtype, [vector_size([&x]), width / 2]);
        let half = width / 2 / vector;
        let (count, dim) = unit_each(&x.client, rows * half);
        turn_pairs::launch(
            &x.client,
            count,
            dim,
            vector,
            flat_arg(&x),
            flat_arg(&table),
            flat_arg(&y),
            rows,
            positions,
            heads,
            turned,
            half,
            pitch(&x, vector),
            pitch(&table, 1),
            direction,
            pairing == Pairing::Halves,
            element(x.dtype),
        );
        y
    };
    let output = like(&x);
    single("rotary", [x, table.into()], [], output, run).typed()
}
