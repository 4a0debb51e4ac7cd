//! Reads a checkpoint of any world size and sharding. Each rank reads what it owns.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::tensor::TensorData;
use burn_ddp_kernels::AnyTensor;

use super::manifest::{Manifest, Run};
use super::pieces::{EXTRA, Index, Stored, VALUES};
use crate::config::Precision;
use crate::params::buffers::Snapshot;
use crate::params::{Catalog, Layout, OptimizerState, Progress, Role, State};
use crate::resumable::Resumable;

/// `optimizer` has the names that each parameter's state must have. It also restores `extras`.
pub(crate) fn load(
    checkpoint: &Path,
    manifest: &Manifest,
    layout: &Layout,
    precision: Precision,
    optimizer: &[BTreeSet<String>],
    extras: &mut [&mut dyn Resumable],
) -> Result<State, String> {
    let run = &manifest.run;
    let catalog = &layout.catalog;
    run.check_model(catalog)?;
    if run.extras != extras.len() {
        return Err(format!(
            "it was saved with {} extras, such as a loader and a schedule, but {} were given",
            run.extras,
            extras.len()
        ));
    }
    let index = Index::open(checkpoint, manifest)?;
    let optimizer = load_states(layout, optimizer, run, &index)?;
    let (mut weights, mut buffers) = (Vec::new(), vec![None; catalog.len()]);
    for (position, entry) in catalog.entries.iter().enumerate() {
        let read = |range, shape| {
            Ok::<_, String>(AnyTensor::from_data(
                index.read(VALUES, &entry.path, range, shape)?,
                &catalog.device,
            ))
        };
        let (range, shape) = (layout.own_range(position), layout.own_shape(position));
        if entry.role == Role::Buffer {
            buffers[position] = Some(read(0..entry.len(), &entry.shape)?.cast(precision.of(entry.dtype)));
        } else if !range.is_empty() {
            weights.push((position, read(range, &shape)?));
        }
    }
    let discrete = load_discrete(catalog, &index)?;
    for (position, extra) in extras.iter_mut().enumerate() {
        let saved = index.read(EXTRA, &position.to_string(), 0..0, &[])?;
        extra
            .restore(saved.as_bytes())
            .map_err(|reason| format!("extra {position} does not fit: {reason}"))?;
    }
    let described = run.in_order_of(catalog);
    let updates =
        |index: usize| if catalog[index].role == Role::Trainable { described[index].updates } else { 0 };
    Ok(State {
        progress: Progress { step: run.step, seed: run.seed, noise: run.noise.clone() },
        order: run.order_in(catalog),
        uses: described.iter().map(|tensor| tensor.uses.max(1)).collect(),
        weights,
        optimizer,
        updates: (0..catalog.len()).map(updates).collect(),
        buffers: Snapshot(buffers),
        discrete,
    })
}

pub(super) fn load_discrete(catalog: &Catalog, index: &Index) -> Result<Vec<TensorData>, String> {
    catalog.discrete.iter().map(|(path, shape)| index.read(VALUES, path, 0..0, shape)).collect()
}

/// Burn drops state that it cannot rebuild, without a word, so the names are compared here.
fn load_states(
    layout: &Layout,
    expected: &[BTreeSet<String>],
    run: &Run,
    index: &Index,
) -> Result<BTreeMap<usize, OptimizerState>, String> {
    let described = run.in_order_of(&layout.catalog);
    let mut states = BTreeMap::<usize, OptimizerState>::new();
    for position in
        layout.catalog.with_role(Role::Trainable).filter(|position| described[*position].updates > 0)
    {
        let (entry, range) = (&layout.catalog[position], layout.own_range(position));
        let (saved, expected): (BTreeSet<_>, _) =
            (index.state(&entry.path).map(|(name, _)| name.to_owned()).collect(), &expected[position]);
        if saved != *expected {
            return Err(format!(
                "it is of another optimizer: `{}` has the state {saved:?} there, {expected:?} here",
                entry.path
            ));
        }
        for (name, stored) in index.state(&entry.path).filter(|_| !range.is_empty()) {
            let state = states.entry(position).or_default();
            match stored {
                Stored::Scalar(value) => drop(state.scalars.insert(name.into(), *value)),
                Stored::Whole(_) if range.len() < entry.len() => {
                    return Err(format!(
                        "the state `{name}` of `{}` cannot be sliced: set `Slicing::Never`",
                        entry.path
                    ));
                }
                _ => drop(
                    state
                        .tensors
                        .insert(name.into(), stored.read(range.clone(), &layout.own_shape(position))?),
                ),
            }
        }
    }
    Ok(states)
}
