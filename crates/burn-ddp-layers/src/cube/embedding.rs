//! The gradient of an embedding. The positions of each token are chained, and summed in order.

use burn::tensor::{DType, Int, IntDType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::buffer::{allocate, allocate_shaped, into_contiguous, vector_size};
use burn_ddp_kernels::cube::team::{self, Team, unit_each};
use burn_ddp_kernels::cube::{element, flat_arg};
use cubecl::prelude::*;

use super::Gpu;
use super::layout::{pitch, rows, sizes};
use super::operation::single;

/// Positions are compared as f32.
pub(crate) const MOST_TOKENS: usize = 1 << 24;

/// A team takes a position. `links` has its token's next position, or the number of all if there is none, and then
/// whether an earlier position has that token.
#[cube(launch)]
fn link_tokens(tokens: &[i32], links: &mut [u32], #[comptime] team: Team) {
    let own = team::position();
    let len = tokens.len();
    if own >= len {
        terminate!();
    }
    let mut next = len;
    let mut repeats = 0.0f32;
    for at in range_stepped(team::unit(), len, comptime![team.units]) {
        let is_same = tokens[at] == tokens[own];
        next = select(is_same && at > own, min(next, at), next);
        repeats = select(is_same && at < own, 1.0f32, repeats);
    }
    let next = -team::largest::<Const<1>>(Vector::new(-f32::cast_from(next)), team);
    let repeats = team::largest::<Const<1>>(Vector::new(repeats), team);
    if team::unit() == 0 {
        links[2 * own] = u32::cast_from(next);
        links[2 * own + 1] = u32::cast_from(repeats);
    }
}

#[cube(launch)]
fn clear<F: Float, N: Size>(table: &mut [Vector<F, N>], len: usize, #[define(F)] _dtype: ElemType) {
    if ABSOLUTE_POS < len {
        table[ABSOLUTE_POS] = Vector::cast_from(0.0f32);
    }
}

#[cube(launch)]
fn sum_chains<F: Float, N: Size>(
    tokens: &[i32],
    links: &[u32],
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
    let word = tokens[own] as usize;
    if links[2 * own + 1] == 0 && word < words {
        let mut sum = Vector::<f32, N>::new(0.0f32);
        let mut at = own;
        while at < tokens.len() {
            sum += Vector::cast_from(dy[at * pitch + column]);
            at = links[2 * at] as usize;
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
        let links = allocate(&dy, 2 * positions, DType::U32);
        let team = Team::new(client, 1, 1);
        let (count, dim) = team.grid(client, positions);
        link_tokens::launch(client, count, dim, flat_arg(&tokens), flat_arg(&links), team);

        let table = allocate_shaped(&dy, &shape, dtype);
        let vector = vector_size([&dy, &table]);
        let vectors = width / vector;
        let (count, dim) = unit_each(client, shape[0] * vectors);
        clear::launch(client, count, dim, vector, flat_arg(&table), shape[0] * vectors, element(dtype));

        let (count, dim) = unit_each(client, positions * vectors);
        let [tokens, links, from, to] = [&tokens, &links, &dy, &table].map(flat_arg);
        let pitch = pitch(&dy, vector);
        sum_chains::launch(
            client,
            count,
            dim,
            vector,
            tokens,
            links,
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
