//! Learns what a `ModuleOptimizer` will not tell, by running clones of it on tiny tensors.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::{DType, Device, TensorData};
use burn_ddp_kernels::AnyTensor;

use super::{parts, record};
use crate::params::{Catalog, slice_shape};

const ROWS: usize = 4;
const LEN: usize = 24;
const CUT: usize = 7;
/// Momentum and similar state need a few steps to show.
const STEPS: usize = 3;

/// A parameter may be sliced if two slices end where the whole tensor does.
pub(super) fn sliceable(optimizer: &ModuleOptimizer, catalog: &Catalog) -> Vec<bool> {
    let [whole, left, right] = [0..LEN, 0..CUT, CUT..LEN]
        .map(|range| trial(optimizer, catalog, catalog.optimized(), range, STEPS, values).1);
    let mut sliceable = vec![false; catalog.len()];
    for (((index, whole), (_, left)), (_, right)) in whole.into_iter().zip(left).zip(right) {
        let [whole, left, right] =
            [whole, left, right].map(|tensor| tensor.flat().into_data().iter().collect::<Vec<f32>>());
        let start = values(0..LEN, 0);
        let moved = whole.iter().zip(&start).map(|(end, start)| (end - start).abs()).fold(0.0, f32::max);
        let agrees = |(whole, sliced): (&f32, &f32)| (whole - sliced).abs() <= 1e-5 * moved;
        sliceable[index] = moved > 0.0 && whole.iter().zip(left.iter().chain(&right)).all(agrees);
    }
    sliceable
}

/// For each tiny weight whose slices end with the bits of the whole, a number that is equal where those bits are.
pub(super) fn joinable(optimizer: &ModuleOptimizer, catalog: &Catalog) -> Vec<Option<usize>> {
    let is_tiny = |index: &usize| catalog[*index].is_tiny && catalog[*index].dtype == DType::F32;
    let run =
        |range| trial(optimizer, catalog, catalog.optimized().filter(is_tiny), range, STEPS, extreme_values);
    let [(stepped, whole), (_, left), (_, right)] = [0..LEN, 0..CUT, CUT..LEN].map(run);
    let (mut kinds, mut known) = (vec![None; catalog.len()], HashMap::new());
    let Ok(mut states) = record::read(&stepped, catalog) else { return kinds };
    let bytes = |tensor: AnyTensor| tensor.flat().into_data().as_bytes().to_vec();
    for (((index, whole), (_, left)), (_, right)) in whole.into_iter().zip(left).zip(right) {
        let (shape, whole, state) = (whole.shape(), bytes(whole), states.remove(&index).unwrap_or_default());
        if whole == [bytes(left), bytes(right)].concat()
            && state.tensors.values().all(|data| *data.shape() == shape)
        {
            let tensors = Vec::from_iter(
                state.tensors.into_iter().map(|(name, data)| (name, data.as_bytes().to_vec())),
            );
            let next = known.len();
            kinds[index] =
                Some(*known.entry((whole, tensors, format!("{:?}", state.scalars))).or_insert(next));
        }
    }
    kinds
}

pub(super) fn state_names(
    optimizer: &ModuleOptimizer,
    catalog: &Catalog,
) -> Result<Vec<BTreeSet<String>>, String> {
    let mut names = vec![BTreeSet::new(); catalog.len()];
    for (index, state) in
        record::read(&trial(optimizer, catalog, catalog.optimized(), 0..LEN, 1, values).0, catalog)?
    {
        names[index] = state.tensors.into_keys().chain(state.scalars.into_keys()).collect();
    }
    Ok(names)
}

/// Irregular values whose size grows along the tensor, so that any norm or mean differs by slice.
fn values(range: Range<usize>, step: usize) -> Vec<f32> {
    range
        .map(|at| ((at * at + 7 * step + 1) as f32).sin() * (0.1 + 0.2 * at as f32) * (1 + step) as f32)
        .collect()
}

/// Of every size from 1e-16 to 100, and by turns rising and falling, so that an epsilon or a running maximum shows.
fn extreme_values(range: Range<usize>, step: usize) -> Vec<f32> {
    let size = |at: usize| {
        10f32.powf(0.75 * at as f32 - 16.0) * if (at + step).is_multiple_of(2) { 1.0 } else { 1e-3 }
    };
    range.clone().zip(values(range, step)).map(|(at, value)| value * size(at)).collect()
}

/// Steps each of `indices`, since parameter groups may give each its own optimizer.
fn trial(
    optimizer: &ModuleOptimizer,
    catalog: &Catalog,
    indices: impl Iterator<Item = usize>,
    range: Range<usize>,
    steps: usize,
    values: fn(Range<usize>, usize) -> Vec<f32>,
) -> (ModuleOptimizer, Vec<(usize, AnyTensor)>) {
    let mut optimizer = optimizer.clone().load_record(OptimizerRecord::default());
    let indices = Vec::from_iter(indices);
    let tensors = |step| {
        let tensor = |index: usize| {
            let mut shape = slice_shape(catalog[index].shape.len(), range.len());
            if let [.., rows, columns @ LEN] = &mut shape[..] {
                (*rows, *columns) = (ROWS, LEN / ROWS);
            }
            (
                index,
                AnyTensor::from_data(TensorData::new(values(range.clone(), step), shape), &Device::flex()),
            )
        };
        indices.iter().copied().map(tensor).collect()
    };
    let weights = (1..=steps).fold(tensors(0), |weights, step| {
        parts::step(&mut optimizer, catalog, 0.1.into(), weights, tensors(step))
    });
    (optimizer, weights)
}
