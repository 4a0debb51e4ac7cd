//! The gradient of an embedding. The positions are sorted by their tokens, and each token's are summed in order.

use burn::tensor::{DType, Int, IntDType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate, allocate_shaped, into_contiguous, vector_size};
use burn_ddp_kernels::cube::team::unit_each;
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::Gpu;
use super::layout::{pitch, rows, sizes};
use super::operation::single;

/// How many sorted runs one pass merges. Two passes sort 4,096 positions, and three 262,144.
const WAYS: usize = 64;

/// One pass of a stable merge sort. Each unit finds one position's place, by a binary search in each of the runs
/// that are merged. Before the first pass `order` is not read, and position `i` is at `i`.
#[cube(launch)]
fn merge_runs(tokens: &[i32], order: &[u32], merged: &mut [u32], run: usize) {
    let at = ABSOLUTE_POS;
    let len = tokens.len();
    if at >= len {
        terminate!();
    }
    let position = select(run == 1, at, order[at] as usize);
    let token = tokens[position];
    let first = at / run / WAYS * WAYS * run;
    let mut place = first;
    for way in 0..min(WAYS, (len - first).div_ceil(run)) {
        let start = first + way * run;
        let mut low = start;
        let mut high = start + min(run, len - start);
        while low < high {
            let middle = low + (high - low) / 2;
            let other = select(run == 1, middle, order[middle] as usize);
            if tokens[other] < token || (tokens[other] == token && other < position) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        place += low - start;
    }
    merged[place] = position as u32;
}

/// The positions, by their tokens. Those of one token stay in order.
fn sort(tokens: &CubeTensor) -> CubeTensor {
    let len = tokens.meta.num_elements();
    let mut order = tokens.clone();
    let mut run = 1;
    while run == 1 || run < len {
        let merged = allocate(tokens, len, DType::U32);
        let (count, dim) = unit_each(&tokens.client, len);
        merge_runs::launch(
            &tokens.client,
            count,
            dim,
            flat_arg(tokens),
            flat_arg(&order),
            flat_arg(&merged),
            run,
        );
        order = merged;
        run *= WAYS;
    }
    order
}

#[cube(launch)]
fn clear<F: Float, N: Size>(table: &mut [Vector<F, N>], len: usize, #[define(F)] _dtype: ElemType) {
    if ABSOLUTE_POS < len {
        table[ABSOLUTE_POS] = Vector::cast_from(0.0f32);
    }
}

/// The units of each token's first place in `order` sum all of its rows.
#[cube(launch)]
fn sum_runs<F: Float, N: Size>(
    tokens: &[i32],
    order: &[u32],
    dy: &[Vector<F, N>],
    table: &mut [Vector<F, N>],
    words: usize,
    vectors: usize,
    pitch: usize,
    #[define(F)] _dtype: ElemType,
) {
    let own = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if own >= tokens.len() {
        terminate!();
    }
    let token = tokens[order[own] as usize];
    let word = token as usize;
    let is_first = own == 0 || tokens[order[max(own, 1) - 1] as usize] != token;
    if is_first && word < words {
        let mut sum = Vector::<f32, N>::new(0.0f32);
        let mut at = own;
        while at < tokens.len() {
            let position = order[at] as usize;
            if tokens[position] != token {
                break;
            }
            sum += Vector::cast_from(dy[position * pitch + column]);
            at += 1;
        }
        table[word * vectors + column] = Vector::cast_from(sum);
    }
}

/// Adds each row of `dy` to its token's row of a table of zeros.
pub(crate) fn backward(_: Gpu, shape: [usize; 2], tokens: Tensor<2, Int>, dy: AnyTensor) -> AnyTensor {
    let tokens = AnyTensor::new(tokens.cast(IntDType::I32).into_dispatch());
    let dtype = dy.dtype();
    single("embedding_backward", [dy, tokens], [], (Shape::new(shape), dtype), move |[dy, tokens], []| {
        let dy = rows(dy);
        let tokens = into_contiguous(tokens);
        let client = &dy.client;
        let [positions, width] = sizes(&dy);
        let order = sort(&tokens);

        let table = allocate_shaped(&dy, &shape, dtype);
        let vector = vector_size([&dy, &table]);
        let vectors = width / vector;
        let (count, dim) = unit_each(client, shape[0] * vectors);
        clear::launch(client, count, dim, vector, flat_arg(&table), shape[0] * vectors, element(dtype));

        let (count, dim) = unit_each(client, positions * vectors);
        let [tokens, order, from, to] = [&tokens, &order, &dy, &table].map(flat_arg);
        let pitch = pitch(&dy, vector);
        sum_runs::launch(
            client,
            count,
            dim,
            vector,
            tokens,
            order,
            from,
            to,
            shape[0],
            vectors,
            pitch,
            element(dtype),
        );
        table
    })
}
