//! Packing as one launch for many sources. Each cube takes one row of a table of copies.
#![allow(missing_docs, reason = "the `cube` macro makes undocumented public items")]

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape, Tensor};
use cubecl::prelude::*;

use super::{CubeTensor, allocate, exclusive, flat_arg, queue, tables};
use crate::pack::{Pack, SquaredNorm};

/// Kernel arguments are limited to 4 KiB, which this leaves room in.
const SOURCES_PER_LAUNCH: usize = 128;
const ROW_ELEMENTS: usize = 8192;
const UNITS: usize = 256;
const ZEROS: u32 = u32::MAX;

/// A row of `rows` is a source, the offset in it, the offset in the bucket, and a length.
#[cube(launch)]
fn pack_rows<I: Float, O: Float>(
    sources: &Sequence<Box<[I]>>,
    rows: &[u32],
    bucket: &mut [O],
    squares: &mut [f32],
    first_square: u32,
    keep: f32,
    scale: f32,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    let row = CUBE_POS * 4;
    if row < rows.len() {
        let source = rows[row];
        let from = rows[row + 1] as usize;
        let to = rows[row + 2] as usize;
        let len = rows[row + 3] as usize;
        let mut sum = 0.0f32;
        let mut at = UNIT_POS as usize;
        while at < len {
            let mut value = 0.0f32;
            #[unroll]
            for index in 0..sources.len() {
                if source == index as u32 {
                    value = f32::cast_from(sources[index][from + at]);
                }
            }
            sum += value * value;
            value *= scale;
            if keep != 0.0f32 {
                value += keep * f32::cast_from(bucket[to + at]);
            }
            bucket[to + at] = O::cast_from(value);
            at += CUBE_DIM as usize;
        }
        squares[first_square as usize + CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize] = sum;
    }
}

pub(crate) fn run(pack: Pack, bucket: Tensor<1>) -> (Tensor<1>, SquaredNorm) {
    let Pack { mut sources, pieces, keep, scale } = pack;
    let (device, dtype, [len]) = (bucket.device(), bucket.dtype(), bucket.dims());
    assert!(u32::try_from(len).is_ok(), "a bucket on a CubeCL device holds under 2^32 elements");
    if sources.is_empty() {
        sources.push(Tensor::<1>::zeros([1], (&device, dtype)).into());
    }

    let mut launches = vec![Vec::new(); sources.len().div_ceil(SOURCES_PER_LAUNCH)];
    let (mut to, mut row_count) = (0, 0);
    for piece in pieces {
        for start in (0..piece.len).step_by(ROW_ELEMENTS) {
            let (launch, source, from) = piece.from.map_or((0, ZEROS, 0), |(source, from)| {
                (source / SOURCES_PER_LAUNCH, (source % SOURCES_PER_LAUNCH) as u32, from + start)
            });
            let len = ROW_ELEMENTS.min(piece.len - start);
            launches[launch].extend([source, from as u32, (to + start) as u32, len as u32]);
            row_count += 1;
        }
        to += piece.len;
    }

    let units = units(&device);
    let source_dtype = sources[0].dtype();
    let sources = sources.into_iter().map(|source| source.cast(source_dtype).into_dispatch());
    let inputs = [bucket.into_dispatch()].into_iter().chain(sources).collect();
    let outputs = vec![(Shape::new([len]), dtype), (Shape::new([row_count * units]), DType::F32)];
    let launch = move |mut inputs: Vec<CubeTensor>| {
        let bucket = match inputs.remove(0) {
            shared if keep == 0.0 && !shared.can_mut() => allocate(&shared, len, dtype),
            bucket => exclusive(bucket),
        };
        let squares = allocate(&bucket, row_count * units, DType::F32);
        let mut first_square = 0;
        for (sources, rows) in inputs.chunks(SOURCES_PER_LAUNCH).zip(launches) {
            let (mut arguments, dim) = (SequenceArg::new(), CubeDim::new_1d(units as u32));
            sources.iter().for_each(|source| arguments.push(flat_arg(source)));
            let threads = rows.len() / 4 * units;
            if threads > 0 {
                pack_rows::launch(
                    &bucket.client,
                    cubecl::calculate_cube_count_elemwise(&bucket.client, threads, dim),
                    dim,
                    arguments,
                    tables::kept(&bucket, rows),
                    flat_arg(&bucket),
                    flat_arg(&squares),
                    first_square as u32,
                    keep as f32,
                    scale as f32,
                    [source_dtype, dtype].map(dtype_to_storage_type),
                );
            }
            first_square += threads;
        }
        vec![bucket, squares]
    };
    let mut outputs = queue("burn_ddp_pack", inputs, outputs, launch).into_iter().map(Tensor::from_dispatch);
    let mut next = || outputs.next().expect("two outputs");
    (next(), SquaredNorm::Device(next()))
}

/// CubeCL's CPU runtime gives each unit a thread, so it gets few.
fn units(device: &burn::tensor::Device) -> usize {
    match device.as_dispatch() {
        burn::backend::DispatchDevice::Cube(cube) => {
            CubeDim::new(&cube.client(), ROW_ELEMENTS).num_elems().min(UNITS as u32) as usize
        }
        _ => UNITS,
    }
}
