//! Packing as one launch for many sources, whatever their strides. Each team takes a chunk of one piece.

use burn::tensor::{DType, Shape, Tensor};
use cubecl::prelude::*;

use super::buffer::{exclusive, into_contiguous, longest_vector, runs, start, view, widest_vector};
use super::team::{self, Team};
use super::{CubeTensor, allocate, element, flat_arg, queue_strided, sources_per_launch, tables};
use crate::arguments::{Pack, Piece, SquaredNorm};

const CHUNK_ELEMENTS: usize = 4096;
const UNITS: usize = 256;
/// The most elements in a vector.
const MOST_LANES: usize = 8;
const ZEROS: u32 = u32::MAX;

/// The columns of a piece's row in the table. `END` counts chunks, and the others count vectors.
const END: usize = 0;
const SOURCE: usize = 1;
const FROM: usize = 2;
const TO: usize = 3;
const LEN: usize = 4;
/// The two inner sizes of the source's three dimensions, and then all three strides.
const SIZES: usize = 5;
const STRIDES: usize = 7;
const ROW: usize = 10;

#[cube(launch)]
fn pack_pieces<I: Float, O: Float, N: Size>(
    sources: &Sequence<Box<[Vector<I, N>]>>,
    table: &[u32],
    bucket: &mut [Vector<O, N>],
    squares: &mut [f32],
    first_square: usize,
    keep: f32,
    scale: f32,
    #[comptime] is_strided: bool,
    #[comptime] writes: bool,
    #[comptime] team: Team,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    let chunk = team::position();
    if chunk >= table[table.len() - ROW + END] as usize {
        terminate!();
    }
    let row = tables::find(table, ROW, chunk) * ROW;
    let source = table[row + SOURCE];
    let from = table[row + FROM] as usize;
    let to = table[row + TO] as usize;
    let len = table[row + LEN] as usize;
    let size = CHUNK_ELEMENTS / N::value();
    let first = (chunk + len.div_ceil(size) - table[row + END] as usize) * size;

    let mut sum = Vector::<f32, N>::new(0.0f32);
    for at in range_stepped(first + team::unit(), min(len, first + size), comptime![team.units]) {
        let mut place = from + at;
        if is_strided {
            let middle = table[row + SIZES] as usize;
            let inner = table[row + SIZES + 1] as usize;
            place = place / inner / middle * table[row + STRIDES] as usize
                + place / inner % middle * table[row + STRIDES + 1] as usize
                + place % inner * table[row + STRIDES + 2] as usize;
        }
        let mut value = Vector::<f32, N>::new(0.0f32);
        #[unroll]
        for index in 0..sources.len() {
            if source == index as u32 {
                value = Vector::cast_from(sources[index][place]);
            }
        }
        sum += value * value;
        if writes {
            value *= Vector::new(scale);
            if keep != 0.0f32 {
                value += Vector::new(keep) * Vector::cast_from(bucket[to + at]);
            }
            bucket[to + at] = Vector::cast_from(value);
        }
    }
    let sum = team::sum::<N>(sum, team);
    if team::unit() == 0 {
        squares[first_square + chunk] = sum;
    }
}

/// A source, as three dimensions.
struct Source {
    buffer: CubeTensor,
    /// Sizes with their strides, outermost first.
    runs: [(usize, usize); 3],
}

impl Source {
    fn new(buffer: CubeTensor) -> Self {
        let runs = match runs(buffer.meta.shape(), buffer.meta.strides())[..] {
            [] => [(1, 0), (1, 0), (1, 1)],
            [inner] => [(1, 0), (1, 0), inner],
            [middle, inner] => [(1, 0), middle, inner],
            [outer, middle, inner] => [outer, middle, inner],
            _ => return Self::new(into_contiguous(buffer)),
        };
        Self { buffer, runs }
    }

    fn is_strided(&self) -> bool {
        !matches!(self.runs, [(1, _), (1, _), (_, 1)])
    }

    /// The numbers that the vector size must divide.
    fn counts(&self) -> [usize; 4] {
        let [(_, outer), (_, middle), (width, step)] = self.runs;
        [start(&self.buffer), outer, middle, if step == 1 { width } else { 1 }]
    }

    /// Its part of a row of the table.
    fn describe(&self, vector: usize) -> [usize; ROW - SIZES] {
        let [(_, outer), (len, middle), (width, step)] = self.runs;
        [len, width / vector, outer / vector, middle / vector, step]
    }
}

/// Where a launch writes: `bucket = keep * bucket + scale * sources`.
pub(super) struct Target<'a> {
    pub(super) bucket: &'a CubeTensor,
    pub(super) keep: f32,
    pub(super) scale: f32,
}

fn chunks(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.len.div_ceil(CHUNK_ELEMENTS)).sum()
}

/// Returns each chunk's sum of squares. The sources must have one dtype, and there must be at least one.
pub(super) fn launch(sources: Vec<CubeTensor>, pieces: &[Piece], target: Option<Target>) -> CubeTensor {
    // Without a target, this buffer is bound in the bucket's place. It is never written there, but wgpu wants a
    // binding to hold at least one vector.
    let room = allocate(&sources[0], chunks(pieces).max(MOST_LANES), DType::F32);
    let squares = view(&room, 0, &[chunks(pieces)], &[1]);
    let sources: Vec<_> = sources.into_iter().map(Source::new).collect();
    let client = &squares.client;
    let dtype = sources[0].buffer.dtype;
    let writes = target.is_some();
    let Target { bucket, keep, scale } = target.unwrap_or(Target { bucket: &room, keep: 0.0, scale: 0.0 });

    let of_pieces = pieces.iter().flat_map(|piece| [piece.len, piece.from.map_or(0, |(_, from)| from)]);
    let counts = of_pieces.chain(sources.iter().flat_map(Source::counts));
    let vector = widest_vector(dtype, counts.chain([longest_vector(client)]));
    let per_launch = sources_per_launch(client);
    let mut tables = vec![(0, Vec::new()); sources.len().div_ceil(per_launch)];
    let mut to = 0;
    for piece in pieces.iter().filter(|piece| piece.len > 0) {
        let (source, from) = piece.from.unwrap_or_default();
        let (end, table) = &mut tables[source / per_launch];
        *end += piece.len.div_ceil(CHUNK_ELEMENTS);
        let number = if piece.from.is_some() { source % per_launch } else { ZEROS as usize };
        let row = [*end, number, from / vector, to / vector, piece.len / vector];
        table.extend(row.into_iter().chain(sources[source].describe(vector)).map(|value| value as u32));
        to += piece.len;
    }

    let team = Team::new(client, UNITS, 1);
    let mut first_square = 0;
    for (sources, (chunks, table)) in sources.chunks(per_launch).zip(tables) {
        if chunks == 0 {
            continue;
        }
        let (count, dim) = team.grid(client, chunks);
        pack_pieces::launch(
            client,
            count,
            dim,
            vector,
            SequenceArg { values: sources.iter().map(|source| flat_arg(&source.buffer)).collect() },
            tables::kept(&squares, table),
            flat_arg(bucket),
            flat_arg(&squares),
            first_square,
            keep,
            scale,
            sources.iter().any(Source::is_strided),
            writes,
            team,
            [dtype, bucket.dtype].map(element),
        );
        first_square += chunks;
    }
    squares
}

pub(crate) fn run(pack: Pack, bucket: Tensor<1>) -> (Tensor<1>, SquaredNorm) {
    let Pack { mut sources, pieces, keep, scale } = pack;
    let dtype = bucket.dtype();
    let [len] = bucket.dims();
    assert!(u32::try_from(len).is_ok(), "a bucket on a CubeCL device holds under 2^32 elements");
    if sources.is_empty() {
        sources.push(Tensor::<1>::empty([1], (&bucket.device(), dtype)).into());
    }
    let source_dtype = sources[0].dtype();
    let sources = sources.into_iter().map(|source| source.cast(source_dtype).into_dispatch());
    let inputs = [bucket.into_dispatch()].into_iter().chain(sources).collect();
    let outputs = vec![(Shape::new([len]), dtype), (Shape::new([chunks(&pieces)]), DType::F32)];
    let run = move |mut sources: Vec<CubeTensor>| {
        let bucket = match into_contiguous(sources.remove(0)) {
            shared if keep == 0.0 && !shared.can_mut() => allocate(&shared, len, dtype),
            bucket => exclusive(bucket),
        };
        let target = Target { bucket: &bucket, keep: keep as f32, scale: scale as f32 };
        let squares = launch(sources, &pieces, Some(target));
        vec![bucket, squares]
    };
    let mut outputs =
        queue_strided("burn_ddp_pack", inputs, outputs, run).into_iter().map(Tensor::from_dispatch);
    let mut next = || outputs.next().expect("two outputs");
    (next(), SquaredNorm::Device(next()))
}

/// The squared norm of what `pack` would read, which must not be empty. Its sources must have one dtype.
pub(crate) fn measure(Pack { sources, pieces, .. }: Pack) -> SquaredNorm {
    let inputs = sources.into_iter().map(|source| source.into_dispatch()).collect();
    let outputs = vec![(Shape::new([chunks(&pieces)]), DType::F32)];
    let run = move |sources| vec![launch(sources, &pieces, None)];
    SquaredNorm::Device(Tensor::from_dispatch(
        queue_strided("burn_ddp_measure", inputs, outputs, run).remove(0),
    ))
}
