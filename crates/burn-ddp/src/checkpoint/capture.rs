//! Copies what this rank saves to host memory, so that training can continue while it is written.

use burn_ddp_kernels::AnyTensor;

use super::compression;
use super::extras::StoredExtras;
use super::manifest::{Described, Run};
use super::notes::Notes;
use super::pieces::{AVERAGE, Pieces, STATE, VALUES, WIDE};
use crate::config::Precision;
use crate::params::{Catalog, Entry, Layout, Progress, ReplicaState, Role};

/// One replica's part of a checkpoint.
pub(crate) type Captured = (Run, Pieces);

/// How many ranks write a file. The first `holders` have all of the replicas' state, but the extras may differ by rank.
pub(crate) fn writers(holders: usize, extras: &StoredExtras, world_size: usize) -> usize {
    if extras.differ { world_size } else { holders }
}

/// Makes one checkpoint of the replicas' parts and the extras.
pub(crate) fn join(
    parts: Vec<Captured>,
    extra_names: &[String],
    extras: StoredExtras,
    rank: usize,
) -> Captured {
    let mut parts = parts.into_iter().enumerate();
    let (_, (mut run, mut pieces)) = parts.next().expect("there is a replica");
    for (position, (other, theirs)) in parts {
        run.others.push(other);
        pieces.append(position, theirs);
    }
    run.extras = extra_names.len();
    run.extra_names = extra_names.to_vec();
    extras.add_to(&mut pieces, rank);
    (run, pieces)
}

/// Frozen weights are left out unless it is `with_frozen`.
pub(crate) fn capture(
    state: ReplicaState,
    layout: &Layout,
    precision: Precision,
    rank: usize,
    with_frozen: bool,
) -> Result<Captured, String> {
    let catalog = &layout.catalog;
    let is_wide = |entry: &Entry, buffer: &AnyTensor| buffer.dtype() != precision.of(entry.dtype);
    let notes = Notes::of(&state, catalog);
    let run = describe(&state, catalog);
    let mut pieces = Pieces::default();
    for (index, part) in state.weights {
        let start = layout.own_range(index).start;
        let Entry { path, role, .. } = &catalog[index];
        match role {
            Role::Frozen if with_frozen => pieces.add_frozen(start, path, part)?,
            Role::Frozen => {}
            _ => pieces.add(VALUES, Some(start), path, part.into_data()?),
        }
    }
    for (index, part) in state.average.into_iter().flatten() {
        pieces.add(AVERAGE, Some(layout.own_range(index).start), &catalog[index].path, part.into_data()?);
    }
    for (index, state) in state.optimizer {
        let path = &catalog[index].path;
        for (name, value) in state.scalars {
            pieces.add_scalar(&format!("{STATE}{name}"), path, value);
        }
        for (name, data) in state.tensors {
            let per_element = **data.shape() == *layout.own_shape(index);
            pieces.add(
                &format!("{STATE}{name}"),
                per_element.then(|| layout.own_range(index).start),
                path,
                data,
            );
        }
    }
    if let Some(state) = state.compression {
        compression::add_to(&mut pieces, state, layout);
    }
    if rank == 0 {
        for (index, (entry, buffer)) in catalog.entries.iter().zip(state.buffers.0).enumerate() {
            if let Some(buffer) = buffer {
                if is_wide(entry, &buffer) {
                    pieces.add(WIDE, Some(0), &entry.path, buffer.clone().into_data()?);
                }
                pieces.add(
                    VALUES,
                    Some(0),
                    &entry.path,
                    state.unrounded.restore(catalog, index, buffer).into_data()?,
                );
            }
        }
        for ((path, _), data) in catalog.discrete.iter().zip(state.discrete) {
            pieces.add(VALUES, None, path, data);
        }
        if let Some(notes) = notes {
            notes.add_to(&mut pieces);
        }
    }
    Ok((run, pieces))
}

fn describe(state: &ReplicaState, catalog: &Catalog) -> Run {
    let Progress { step, seed, noise, .. } = state.progress.clone();
    let tensor = |index: usize| Described {
        path: catalog[index].path.clone(),
        shape: catalog[index].shape.clone(),
        dtype: catalog[index].dtype.name().into(),
        updates: state.updates[index],
        uses: state.uses[index],
        frozen: catalog[index].role == Role::Frozen,
    };
    let tensors = (0..catalog.len()).map(tensor).collect();
    let arrival_order =
        state.order.as_ref().map(|order| order.iter().map(|index| catalog[*index].path.clone()).collect());
    let discrete = catalog.discrete.clone();
    Run {
        step,
        seed,
        noise,
        tensors,
        discrete,
        arrival_order,
        extras: 0,
        extra_names: Vec::new(),
        extended: false,
        others: Vec::new(),
        averaged: state.average.is_some(),
        frozen_stamp: state.frozen_stamp,
        frozen_files: Vec::new(),
    }
}
