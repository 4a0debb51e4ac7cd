//! Learns what a `ModuleOptimizer` will not tell, by running clones of it on made-up tensors.
//!
//! Slices and joins are right only for an optimizer that treats each element alone. One counts as such if its state is
//! that of one of Burn's that do, and if it acts so when young and when old, on a tiny tensor and at the real size.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use burn::module::ParamId;
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::{DType, Device, TensorData};
use burn_ddp_kernels::AnyTensor;
use burn_pack::Scalar;

use super::{TIME, parts, record};
use crate::params::{Adam, Catalog, OptimizerState, misnamed, slice_shape};

const ROWS: usize = 4;
const LEN: usize = 24;
const CUT: usize = 7;
/// Momentum and similar state need a few steps to show.
const STEPS: usize = 3;
/// What is added to the counts in the state before the last step.
const AGE: u64 = 1 << 20;
/// A larger weight is tried at this many elements.
const LARGEST: usize = 1 << 20;

/// The names in the state of Burn's SGD, Adam, AdamW, AdaGrad, RMSProp, Adan and Lion. An optimizer with any other
/// state is not sliced, since that state might change its behaviour later than a trial can show.
const ELEMENT_WISE_STATE: [&str; 16] = [
    "momentum.velocity",
    TIME,
    "momentum.moment_1",
    "momentum.moment_2",
    "momentum.max_moment_2",
    "lr_decay.time",
    "lr_decay.sum",
    "square_avg.square_avg",
    "centered.grad_avg",
    "centered.avg",
    "momentum.buf",
    "momentum.exp_avg",
    "momentum.exp_avg_sq",
    "momentum.exp_avg_diff",
    "momentum.neg_pre_grad",
    "momentum",
];

type Values = fn(Range<usize>, usize) -> Vec<f32>;

/// Where a weight ended in a trial.
struct Outcome {
    index: usize,
    weight: Vec<f32>,
    state: OptimizerState,
}

impl Outcome {
    fn has_known_state(&self) -> bool {
        let mut names = self.state.tensors.keys().chain(self.state.scalars.keys());
        names.all(|name| ELEMENT_WISE_STATE.contains(&name.as_str()))
    }

    /// Equal for weights that were treated alike, bit for bit.
    fn bits(&self) -> (Vec<u32>, Vec<Vec<u8>>, String) {
        let tensors = self.state.tensors.values().map(|data| data.as_bytes().to_vec()).collect();
        let names = format!("{:?} {:?}", self.state.tensors.keys(), self.state.scalars);
        (self.weight.iter().map(|value| value.to_bits()).collect(), tensors, names)
    }
}

/// Each weight's outcome as a whole, beside the values of two slices of it.
fn whole_and_sliced(
    optimizer: &ModuleOptimizer,
    catalog: &Catalog,
    indices: &[usize],
    values: Values,
) -> impl Iterator<Item = (Outcome, Vec<f32>)> {
    let [whole, left, right] =
        [0..LEN, 0..CUT, CUT..LEN].map(|range| trial(optimizer, catalog, indices, range, values));
    let sliced = left.into_iter().zip(right).map(|(left, right)| [left.weight, right.weight].concat());
    whole.into_iter().zip(sliced).filter(|(whole, _)| whole.has_known_state())
}

/// A parameter may be sliced if two slices end where the whole tensor does.
pub(super) fn sliceable(optimizer: &ModuleOptimizer, catalog: &Catalog) -> Vec<bool> {
    let mut sliceable = vec![false; catalog.len()];
    let mut tried = HashMap::new();
    for (whole, sliced) in whole_and_sliced(optimizer, catalog, &Vec::from_iter(catalog.optimized()), values)
    {
        let index = whole.index;
        let shape = &catalog[whole.index].shape;
        sliceable[index] = agree(&whole.weight, &sliced)
            && *tried
                .entry((whole.bits(), shape))
                .or_insert_with(|| ignores_size(optimizer, catalog, index, shape));
    }
    sliceable
}

/// For each tiny weight that may be joined, a number that is equal for weights that the optimizer treats alike. A
/// weight may be joined if updating it in slices gives the same bits as updating it whole.
pub(super) fn joinable(optimizer: &ModuleOptimizer, catalog: &Catalog) -> Vec<Option<usize>> {
    let is_tiny = |index: &usize| catalog[*index].is_tiny && catalog[*index].dtype == DType::F32;
    let tiny: Vec<_> = catalog.optimized().filter(is_tiny).collect();
    let joined_len = tiny.iter().map(|index| catalog[*index].len()).sum();
    let mut kinds = vec![None; catalog.len()];
    let mut known = HashMap::new();
    let mut tried = HashMap::new();
    for (whole, sliced) in whole_and_sliced(optimizer, catalog, &tiny, extreme_values) {
        let index = whole.index;
        let shape = &catalog[whole.index].shape;
        let has_same_bits =
            whole.weight.iter().zip(&sliced).all(|(whole, sliced)| whole.to_bits() == sliced.to_bits());
        if !has_same_bits || whole.state.tensors.values().any(|data| data.num_elements() != LEN) {
            continue;
        }
        let next = known.len();
        let kind = *known.entry(whole.bits()).or_insert(next);
        let mut holds_at = |shape: Vec<usize>| {
            *tried
                .entry((kind, shape.clone()))
                .or_insert_with(|| ignores_size(optimizer, catalog, index, &shape))
        };
        kinds[index] =
            (holds_at(shape.clone()) && holds_at(slice_shape(shape.len(), joined_len))).then_some(kind);
    }
    kinds
}

pub(super) fn state_names(
    optimizer: &ModuleOptimizer,
    catalog: &Catalog,
) -> Result<Vec<BTreeSet<String>>, String> {
    let mut optimizer = fresh(optimizer);
    let mut names = vec![BTreeSet::new(); catalog.len()];
    let tensors = |step| tensors(catalog, &Vec::from_iter(catalog.optimized()), &values(0..LEN, step));
    parts::step(&mut optimizer, catalog, 0.1.into(), tensors(0), tensors(1));
    for (index, state) in record::read(&optimizer, catalog)? {
        names[index] = state.tensors.into_keys().chain(state.scalars.into_keys()).collect();
    }
    Ok(names)
}

/// Which kind of weight decay the optimizer applies to this weight, if it keeps Adam's state. With a zero gradient,
/// AdamW shrinks each element in proportion to its size, and Adam shrinks all by the same amount.
pub(super) fn adam(optimizer: &ModuleOptimizer, catalog: &Catalog, index: usize) -> Option<Adam> {
    const START: [f32; 2] = [1e4, 4e4];
    let mut optimizer = fresh(optimizer);
    let tensors = |values: &[f32]| tensors(catalog, &[index], &values.repeat(LEN / 2));
    let (_, end) =
        parts::step(&mut optimizer, catalog, 1.0.into(), tensors(&START), tensors(&[0.0; 2])).remove(0);
    record::read(&optimizer, catalog).ok()?.get(&index)?.tensors.get("momentum.moment_1")?;
    let end = floats(end);
    let [small, large] = [0, 1].map(|at| START[at] - end[at]);
    Some(match large {
        0.0 => Adam::NoDecay,
        _ if large > 2.0 * small => Adam::Decoupled,
        _ => Adam::Coupled,
    })
}

/// Refuses a group that names a parameter by an alias, such as `norm.weight` for Burn's `norm.gamma`. Burn does
/// not show an optimizer's groups, so other groups that match nothing cannot be found. This one shows because the
/// optimizer treats the alias differently from every real parameter.
pub(super) fn check_groups(optimizer: &ModuleOptimizer, catalog: &Catalog) -> Result<(), String> {
    let most = catalog.weights().map(|index| catalog[index].aliases.len()).max().unwrap_or(0);
    (0..most).try_for_each(|alias| check_alias(optimizer, catalog, alias))
}

/// Tries each weight's alias with this number.
fn check_alias(optimizer: &ModuleOptimizer, catalog: &Catalog, alias: usize) -> Result<(), String> {
    let renamed: Vec<_> = catalog.weights().filter(|index| alias < catalog[*index].aliases.len()).collect();
    // An optimizer for matrices, such as Muon, panics on a vector. One for vectors takes a matrix.
    let mut matrices = catalog.clone();
    matrices.entries.iter_mut().for_each(|entry| entry.shape = vec![ROWS, LEN / ROWS]);
    let catalog = &matrices;
    let mut names = catalog.clone();
    renamed.iter().for_each(|index| names.entries[*index].path = catalog[*index].aliases[alias].clone());
    let mut strangers = catalog.clone();
    for entry in &mut strangers.entries {
        entry.path.clear();
        entry.id = ParamId::new();
    }
    let outcomes = |catalog, indices: &[usize]| trial(optimizer, catalog, indices, 0..LEN, values);
    let mut usual = outcomes(catalog, &renamed);
    usual.extend(outcomes(&strangers, &renamed[..1]));
    let is_among =
        |outcome: &Outcome, others: &[Outcome]| others.iter().any(|other| other.weight == outcome.weight);
    let mut odd = outcomes(&names, &renamed);
    odd.retain(|outcome| !is_among(outcome, &usual));
    if odd.is_empty() {
        return Ok(());
    }
    // Such a group may be meant for other weights, and match them.
    let others = outcomes(catalog, &Vec::from_iter(catalog.weights()));
    match odd.iter().find(|outcome| !is_among(outcome, &others)) {
        Some(&Outcome { index, .. }) => {
            Err(misnamed("a group of the optimizer", &catalog[index].path, &names[index].path))
        }
        None => Ok(()),
    }
}

/// Whether a step on a weight of `shape` moves its first elements as it moves a slice of just those.
fn ignores_size(optimizer: &ModuleOptimizer, catalog: &Catalog, index: usize, shape: &[usize]) -> bool {
    let mut shape = shape.to_vec();
    while shape.iter().product::<usize>() > LARGEST {
        let longest = shape.iter_mut().max().expect("a tensor has a dimension");
        *longest = longest.div_ceil(2);
    }
    let len: usize = shape.iter().product();
    let first_elements = |shape: Vec<usize>| {
        let len = shape.iter().product();
        let tensor = |step| {
            let data =
                TensorData::new(values(0..LEN, step).into_iter().cycle().take(len).collect(), shape.clone());
            vec![(index, AnyTensor::from_data(data, &Device::flex()))]
        };
        let (_, end) =
            parts::step(&mut fresh(optimizer), catalog, 0.1.into(), tensor(0), tensor(1)).remove(0);
        floats(AnyTensor::section(&end.flat(), 0..CUT).into())
    };
    len <= CUT || agree(&first_elements(shape.clone()), &first_elements(slice_shape(shape.len(), CUT)))
}

/// Whether `whole` has moved from its starting [`values`], and `sliced` has moved in the same way.
fn agree(whole: &[f32], sliced: &[f32]) -> bool {
    let moved =
        whole.iter().zip(values(0..LEN, 0)).map(|(end, start)| (end - start).abs()).fold(0.0, f32::max);
    moved > 0.0 && whole.iter().zip(sliced).all(|(whole, sliced)| (whole - sliced).abs() <= 1e-5 * moved)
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

fn fresh(optimizer: &ModuleOptimizer) -> ModuleOptimizer {
    optimizer.clone().load_record(OptimizerRecord::default())
}

fn floats(tensor: AnyTensor) -> Vec<f32> {
    tensor.flat().into_data().iter().collect()
}

/// The same values for each of `indices`, in its number of dimensions.
fn tensors(catalog: &Catalog, indices: &[usize], values: &[f32]) -> Vec<(usize, AnyTensor)> {
    let tensor = |index: &usize| {
        let mut shape = slice_shape(catalog[*index].shape.len(), values.len());
        if let [.., rows, columns @ LEN] = &mut shape[..] {
            *rows = ROWS;
            *columns = LEN / ROWS;
        }
        (*index, AnyTensor::from_data(TensorData::new(values.to_vec(), shape), &Device::flex()))
    };
    indices.iter().map(tensor).collect()
}

/// Steps each of `indices`, since parameter groups may give each its own optimizer. It is empty if the optimizer's
/// state cannot be read.
fn trial(
    optimizer: &ModuleOptimizer,
    catalog: &Catalog,
    indices: &[usize],
    range: Range<usize>,
    values: Values,
) -> Vec<Outcome> {
    let tensors = |step| tensors(catalog, indices, &values(range.clone(), step));
    let mut young = fresh(optimizer);
    let step = |optimizer: &mut _, weights, step| {
        parts::step(optimizer, catalog, 0.1.into(), weights, tensors(step))
    };
    let weights = (1..=STEPS).fold(tensors(0), |weights, number| step(&mut young, weights, number));
    let Ok(mut states) = record::read(&young, catalog) else { return Vec::new() };
    let mut aged = states.clone();
    for scalar in aged.values_mut().flat_map(|state| state.scalars.values_mut()) {
        if let Scalar::UInt(count) = scalar {
            *count += AGE;
        }
    }
    let Ok(mut old) = record::write(&young, catalog, aged) else { return Vec::new() };
    let outcome = |(index, weight)| Outcome {
        index,
        weight: floats(weight),
        state: states.remove(&index).unwrap_or_default(),
    };
    step(&mut old, weights, STEPS + 1).into_iter().map(outcome).collect()
}

#[cfg(test)]
mod tests {
    use burn::optim::momentum::MomentumConfig;
    use burn::optim::*;

    use super::*;

    #[test]
    fn burns_element_wise_optimizers_are_sliced() {
        let optimizers = [
            SgdConfig::new().init(),
            SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init(),
            AdamConfig::new().with_amsgrad(true).init(),
            AdamWConfig::new().init(),
            AdaGradConfig::new().init(),
            RmsPropConfig::new().with_centered(true).init(),
            AdanConfig::new().init(),
            LionConfig::new().init(),
        ];
        let mut catalog = Catalog::of_scalars(1);
        catalog.entries[0].shape = vec![30, 50];
        for optimizer in optimizers {
            assert!(sliceable(&optimizer, &catalog)[0], "{:?}", state_names(&optimizer, &catalog));
        }
    }
}
