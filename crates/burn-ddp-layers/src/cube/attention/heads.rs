//! Moves heads between the layout that projections have and the one that a batched product needs.
//!
//! A batch of matrices has one stride, so each key head must lie in one piece. Its query heads lie with it,
//! position by position, and so count as more rows of one matrix.

use burn::tensor::DType;
use burn_ddp_kernels::cube::buffer::{allocate, row_major, start, vector_size, view};
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

/// A tensor's five strides, in vectors: of the batch, the key head, the position, the query head and the column.
#[derive(CubeType, CubeLaunch)]
struct Strides {
    batch: usize,
    head: usize,
    position: usize,
    member: usize,
    column: usize,
}

/// One tensor to move.
#[derive(CubeType, CubeLaunch)]
struct Move<F: Float, N: Size> {
    source: Box<[Vector<F, N>]>,
    from: Strides,
    to: Strides,
    /// Where it starts in the target.
    start: usize,
    len: usize,
    heads: usize,
    positions: usize,
    members: usize,
    vectors: usize,
    #[cube(comptime)]
    centers: bool,
}

#[cube(launch)]
fn move_heads<I: Float, O: Float, N: Size>(
    moves: &Sequence<Move<I, N>>,
    target: &mut [Vector<O, N>],
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    #[unroll]
    for index in 0..moves.len() {
        let own = &moves[index];
        let at = ABSOLUTE_POS;
        if at < own.len {
            let column = at % own.vectors;
            let row = at / own.vectors;
            let member = row % own.members;
            let position = row / own.members % own.positions;
            let matrix = row / own.members / own.positions;
            let head = matrix % own.heads;
            let batch = matrix / own.heads;
            let first = batch * own.from.batch
                + head * own.from.head
                + member * own.from.member
                + column * own.from.column;
            let mut value = own.source[first + position * own.from.position];
            if comptime![own.centers] {
                value -= own.source[first];
            }
            let to = batch * own.to.batch
                + head * own.to.head
                + position * own.to.position
                + member * own.to.member;
            target[own.start + to + column] = Vector::cast_from(value);
        }
    }
}

/// A tensor of `[batch, heads, positions, width]` as `[batch, key heads, positions, heads of each, width]`.
fn by_key_head(tensor: &CubeTensor, key_heads: usize) -> CubeTensor {
    let [batch, heads, positions, width] = tensor.meta.shape().dims();
    let strides = tensor.meta.strides();
    let members = heads / key_heads;
    let strides = [strides[0], members * strides[1], strides[2], strides[1], strides[3]];
    view(tensor, 0, &[batch, key_heads, positions, members, width], &strides)
}

/// Each pair is a source, and its place in `target`. If it `centers`, the source's first position is subtracted from
/// all positions.
fn launch(pairs: &[(CubeTensor, CubeTensor)], centers: &[bool], target: &CubeTensor) {
    let vector = vector_size(pairs.iter().flat_map(|(from, to)| [from, to]));
    let strides = |tensor: &CubeTensor| {
        let strides = tensor.meta.strides();
        let [batch, head, position, member] = [0, 1, 2, 3].map(|axis| strides[axis] / vector);
        StridesLaunch::new(batch, head, position, member, strides[4])
    };
    let len = |tensor: &CubeTensor| tensor.meta.num_elements() / vector;
    let describe = |((from, to), centers): (&(CubeTensor, CubeTensor), &bool)| {
        let [_, heads, positions, members, width] = from.meta.shape().dims();
        let start = (start(to) - start(target)) / vector;
        let source = flat_arg(from);
        let vectors = width / vector;
        MoveLaunch::new(
            source,
            strides(from),
            strides(to),
            start,
            len(from),
            heads,
            positions,
            members,
            vectors,
            *centers,
        )
    };
    let longest = pairs.iter().map(|(from, _)| len(from)).max().unwrap_or(0);
    let (count, dim) = burn_ddp_kernels::cube::team::unit_each(&target.client, longest);
    move_heads::launch(
        &target.client,
        count,
        dim,
        vector,
        SequenceArg { values: pairs.iter().zip(centers).map(describe).collect() },
        flat_arg(target),
        [pairs[0].0.dtype, target.dtype].map(element),
    );
}

/// One buffer, and an aligned, contiguous part of it for each shape.
pub(super) fn allocate_parts<const N: usize>(
    beside: &CubeTensor,
    shapes: [&[usize]; N],
    dtype: DType,
) -> (CubeTensor, [CubeTensor; N]) {
    let alignment = beside.client.properties().memory.alignment as usize / dtype.size();
    let room = |shape: &[usize]| shape.iter().product::<usize>().next_multiple_of(alignment);
    let whole = allocate(beside, shapes.iter().map(|shape| room(shape)).sum(), dtype);
    let mut end = 0;
    let parts = shapes.map(|shape| {
        end += room(shape);
        view(&whole, end - room(shape), shape, &row_major(shape))
    });
    (whole, parts)
}

#[cube(launch)]
fn write_zeros<F: Float>(values: &mut [F], len: usize, #[define(F)] _dtype: ElemType) {
    if ABSOLUTE_POS < len {
        values[ABSOLUTE_POS] = F::new(0.0f32);
    }
}

/// Fills a buffer from [`allocate_parts`] with zeros.
pub(super) fn clear(whole: &CubeTensor) {
    let len = whole.meta.num_elements();
    let (count, dim) = burn_ddp_kernels::cube::team::unit_each(&whole.client, len);
    write_zeros::launch(&whole.client, count, dim, flat_arg(whole), len, element(whole.dtype));
}

/// Copies tensors of `[batch, heads, positions, width]` to batches of a matrix for each key head, in one launch.
///
/// Those that `centers` names have their first position subtracted. That changes no softmax, and avoids a large
/// mean's rounding. In half precision the subtraction would itself round, so it is left out.
pub(super) fn split<const N: usize>(
    tensors: [&CubeTensor; N],
    centers: [bool; N],
    key_heads: usize,
) -> [CubeTensor; N] {
    let sources = tensors.map(|tensor| by_key_head(tensor, key_heads));
    let dtype = sources[0].dtype;
    let (whole, parts) =
        allocate_parts(&sources[0], sources.each_ref().map(|source| &source.meta.shape()[..]), dtype);
    let pairs: Vec<_> = sources.into_iter().zip(parts.clone()).collect();
    launch(&pairs, &centers.map(|centers| centers && dtype == DType::F32), &whole);
    parts.map(|part| {
        let [batch, heads, positions, members, width] = part.meta.shape().dims();
        let shape = [batch * heads, positions * members, width];
        view(&part, 0, &shape, &row_major(&shape))
    })
}

/// The reverse of [`split`]. The `places` are views of `whole`.
pub(super) fn join<const N: usize>(
    batches: [&CubeTensor; N],
    places: [&CubeTensor; N],
    whole: &CubeTensor,
    key_heads: usize,
) {
    let pair = |(batch, place): (&CubeTensor, &CubeTensor)| {
        let place = by_key_head(place, key_heads);
        (view(batch, 0, place.meta.shape(), &row_major(place.meta.shape())), place)
    };
    launch(&Vec::from_iter(batches.into_iter().zip(places).map(pair)), &[false; N], whole);
}
