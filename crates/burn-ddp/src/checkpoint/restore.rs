//! Loads a checkpoint into a replica of any world size and sharding. Each rank reads what it owns.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::module::Module;
use burn::tensor::TensorData;
use burn_ddp_support::AnyTensor;

use super::Resumable;
use super::manifest::{Manifest, Run};
use super::pieces::{EXTRA, Index, Stored, VALUES};
use crate::column::Column;
use crate::error::Result;
use crate::model::buffers::Snapshot;
use crate::model::{Catalog, Role, discrete};
use crate::reduce::Progress;
use crate::update::State;
use crate::{DdpError, Replica, agree};

/// Everything is read and checked on all ranks before the replica changes.
struct Loaded {
    weights: Column,
    buffers: Snapshot,
    discrete: Vec<TensorData>,
    states: BTreeMap<usize, State>,
}

pub(super) fn restore<M: Module>(
    replica: &mut Replica<M>,
    checkpoint: &Path,
    manifest: &Manifest,
    extras: &mut [&mut dyn Resumable],
) -> Result<()> {
    let (group, catalog, run) =
        (replica.group().clone(), replica.averager.layout.catalog.clone(), &manifest.run);
    let fail = |reason| DdpError::checkpoint(checkpoint, reason);
    let loaded = load(replica, checkpoint, manifest, extras);
    agree::on_outcome(&group, "checkpoint read", loaded.as_ref().map(drop).map_err(String::clone), fail)?;
    let Loaded { weights, buffers, discrete, states } = loaded.map_err(fail)?;

    let described = run.in_order_of(&catalog);
    let updates =
        |index: usize| if catalog[index].role == Role::Trainable { described[index].updates } else { 0 };
    let imported = replica.updater.import(states, (0..catalog.len()).map(updates).collect());
    agree::on_outcome(&group, "optimizer load", imported, fail)?;
    replica
        .averager
        .replan(run.order_in(&catalog), described.iter().map(|tensor| tensor.uses.max(1)).collect());
    let noise = run.noise.clone().with_smoothing(replica.averager.config.noise_smoothing);
    replica.averager.progress = Progress { step: run.step, seed: run.seed, noise };
    replica.weights.own = weights;
    replica.renew(&replica.weights.with_frozen(replica.averager.plan().buckets), |_, _, _| ())?;
    replica.skeleton = discrete::write(replica.skeleton.clone(), discrete.clone());
    replica.change_model(|model, _| discrete::write(model, discrete));
    let model = replica.model().clone();
    buffers.restore(&model, &catalog);
    replica.averager.remember_buffers(&model);
    replica.averager.reseed();
    Ok(())
}

fn load<M: Module>(
    replica: &Replica<M>,
    checkpoint: &Path,
    manifest: &Manifest,
    extras: &mut [&mut dyn Resumable],
) -> Result<Loaded, String> {
    let (layout, run) = (&replica.averager.layout, &manifest.run);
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
    let states = load_states(replica, run, &index)?;
    let (mut weights, mut buffers) = (Column::new(layout), vec![None; catalog.len()]);
    for (position, entry) in catalog.entries.iter().enumerate() {
        let read = |range, shape| {
            Ok::<_, String>(AnyTensor::from_data(
                index.read(VALUES, &entry.path, range, shape)?,
                &catalog.device,
            ))
        };
        let (range, shape) = (layout.own_range(position), layout.own_shape(position));
        if entry.role == Role::Buffer {
            buffers[position] = Some(
                read(0..entry.len(), &entry.shape)?.cast(replica.averager.config.precision.of(entry.dtype)),
            );
        } else if !range.is_empty() {
            weights.put_part(position, Some(read(range, &shape)?));
        }
    }
    let discrete = load_discrete(catalog, &index)?;
    for (position, extra) in extras.iter_mut().enumerate() {
        let saved = index.read(EXTRA, &position.to_string(), 0..0, &[])?;
        extra
            .restore(saved.as_bytes())
            .map_err(|reason| format!("extra {position} does not fit: {reason}"))?;
    }
    Ok(Loaded { weights, buffers: Snapshot(buffers), discrete, states })
}

pub(super) fn load_discrete(catalog: &Catalog, index: &Index) -> Result<Vec<TensorData>, String> {
    catalog.discrete.iter().map(|(path, shape)| index.read(VALUES, path, 0..0, shape)).collect()
}

/// Burn drops state that it cannot rebuild, without a word, so the names are compared here.
fn load_states<M: Module>(
    replica: &Replica<M>,
    run: &Run,
    index: &Index,
) -> Result<BTreeMap<usize, State>, String> {
    let layout = &replica.averager.layout;
    let (expected, described) = (replica.updater.state_names()?, run.in_order_of(&layout.catalog));
    let mut states = BTreeMap::<usize, State>::new();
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
