//! Copies matrices side by side, in one launch, so that one product can serve several layers.

use burn_ddp_kernels::cube::buffer::{allocate_shaped, start, vector_size, view};
use burn_ddp_kernels::cube::team::unit_each;
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::layout::{columns, pitch, place, rows, sizes};

/// One matrix to copy. Distances are in vectors.
#[derive(CubeType, CubeLaunch)]
struct Part<F: Float, N: Size> {
    source: Box<[Vector<F, N>]>,
    len: usize,
    vectors: usize,
    pitch: usize,
    /// Where it starts in the target.
    start: usize,
}

#[cube(launch)]
fn copy_matrices<F: Float, N: Size>(
    parts: &Sequence<Part<F, N>>,
    target: &mut [Vector<F, N>],
    pitch: usize,
    #[define(F)] _dtype: ElemType,
) {
    #[unroll]
    for index in 0..parts.len() {
        let part = &parts[index];
        if ABSOLUTE_POS < part.len {
            target[part.start + place(ABSOLUTE_POS, part.vectors, pitch)] =
                part.source[place(ABSOLUTE_POS, part.vectors, part.pitch)];
        }
    }
}

/// Each pair is a matrix that is stored by rows, and its place in the matrix `target`.
pub(super) fn copy(pairs: &[(CubeTensor, CubeTensor)], target: &CubeTensor) {
    let vector = vector_size(pairs.iter().flat_map(|(from, to)| [from, to]).chain([target]));
    let len = |matrix: &CubeTensor| matrix.meta.num_elements() / vector;
    let describe = |(from, to): &(CubeTensor, CubeTensor)| {
        let offset = (start(to) - start(target)) / vector;
        PartLaunch::new(flat_arg(from), len(from), sizes(from)[1] / vector, pitch(from, vector), offset)
    };
    let (count, dim) = unit_each(&target.client, pairs.iter().map(|(from, _)| len(from)).max().unwrap_or(0));
    let parts = SequenceArg { values: pairs.iter().map(describe).collect() };
    let dtype = element(target.dtype);
    copy_matrices::launch(
        &target.client,
        count,
        dim,
        vector,
        parts,
        flat_arg(target),
        pitch(target, vector),
        dtype,
    );
}

/// The weights side by side, and likewise the biases, of which there is one for each weight or none.
pub(super) fn side_by_side(
    weights: &[&CubeTensor],
    biases: &[&CubeTensor],
) -> (CubeTensor, Option<CubeTensor>) {
    let [inputs, _] = sizes(weights[0]);
    let width = weights.iter().map(|weight| sizes(weight)[1]).sum();
    // The biases are one more row.
    let whole =
        allocate_shaped(weights[0], &[inputs + usize::from(!biases.is_empty()), width], weights[0].dtype);
    let mut pairs = Vec::new();
    for (sources, first_row, height) in [(weights, 0, inputs), (biases, inputs, 1)] {
        let mut first_column = 0;
        for source in sources.iter().map(|source| rows((*source).clone())) {
            let band = view(&whole, first_row * width, &[height, width], &[width, 1]);
            let place = columns(&band, first_column, sizes(&source)[1]);
            first_column += sizes(&source)[1];
            pairs.push((source, place));
        }
    }
    copy(&pairs, &whole);
    let bias = (!biases.is_empty()).then(|| view(&whole, inputs * width, &[width], &[1]));
    (view(&whole, 0, &[inputs, width], &[width, 1]), bias)
}
