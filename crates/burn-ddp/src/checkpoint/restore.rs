//! Reads a checkpoint of any world size and sharding. Each rank reads what it owns.

use std::collections::{BTreeMap, BTreeSet};

use burn::tensor::TensorData;
use burn_ddp_allreduce::Group;
use burn_ddp_kernels::AnyTensor;

use super::access::Open;
use super::compression;
use super::directory::Directory;
use super::extras::Extras;
use super::manifest::{Manifest, Run};
use super::notes::Notes;
use super::pieces::{AVERAGE, Index, Stored, VALUES, WIDE};
use crate::config::Precision;
use crate::params::buffers::{Snapshot, Unrounded};
use crate::params::{Catalog, Layout, OptimizerState, Progress, ReplicaState, Role, Switches};

/// One replica of a checkpoint, which is known to be of this model.
pub(crate) struct Saved<'a> {
    manifest: &'a Manifest,
    position: usize,
    notes: Notes,
}

impl<'a> Saved<'a> {
    pub(crate) fn open(
        open: Open,
        manifest: &'a Manifest,
        position: usize,
        catalog: &Catalog,
    ) -> Result<Self, String> {
        manifest.replicas()[position].check_model(catalog)?;
        let notes = Notes::read(&Index::open(open, manifest, position, |file| file == 0)?)?;
        catalog.check_scales(&notes.lora_scales)?;
        Ok(Self { manifest, position, notes })
    }

    /// What the run had frozen and unfrozen. A layout must have it before [`Self::state`].
    pub(crate) fn switches(&self) -> &Switches {
        &self.notes.trains
    }

    /// They are stored with the first replica.
    pub(crate) fn restore_extras(&self, open: Open, group: &Group, extras: &Extras) -> Result<(), String> {
        let index = |rank| Index::open(open, self.manifest, 0, |file| file == rank);
        extras.restore(index, self.manifest, group)
    }

    /// `copy` is this rank's copy of the model, and their number. `optimizer` has the names that each parameter's state must have.
    pub(crate) fn state(
        &self,
        open: Open,
        directory: &Directory,
        layout: &Layout,
        precision: Precision,
        copy: (usize, usize),
        optimizer: &[BTreeSet<String>],
    ) -> Result<ReplicaState, String> {
        let run = self.manifest.replicas()[self.position];
        let catalog = &layout.catalog;
        let index = &self.open_own(open, directory, layout)?;
        let optimizer = load_states(layout, optimizer, run, index)?;
        let mut weights = Vec::new();
        let mut average = Vec::new();
        let mut buffers = vec![None; catalog.len()];
        let mut unrounded = Unrounded::default();
        for (position, entry) in catalog.entries.iter().enumerate() {
            let read = |kind, range, shape| {
                Ok::<_, String>(AnyTensor::from_data(
                    index.read(kind, &entry.path, range, shape)?,
                    &catalog.device,
                ))
            };
            let range = layout.own_range(position);
            let shape = layout.own_shape(position);
            if entry.role == Role::Buffer {
                let exact = read(VALUES, 0..entry.len(), &entry.shape)?;
                unrounded.keep(position, exact.clone(), precision);
                buffers[position] = Some(if index.has(WIDE, &entry.path) {
                    read(WIDE, 0..entry.len(), &entry.shape)?
                } else {
                    exact.cast(precision.of(entry.dtype))
                });
            } else if !range.is_empty() {
                weights.push((position, read(VALUES, range.clone(), &shape)?));
                if entry.has_trained() && index.has(AVERAGE, &entry.path) {
                    average.push((position, read(AVERAGE, range, &shape)?));
                }
            }
        }
        let discrete = load_discrete(catalog, index)?;
        let read = |saved| compression::read(open, self.manifest, self.position, saved, copy, layout);
        let compression = self.notes.power_sgd_copies.map(read).transpose()?;
        let described = run.in_order_of(catalog);
        let mut updates = vec![0; catalog.len()];
        catalog.optimized().for_each(|index| updates[index] = described[index].updates);
        let fewer = |index: usize| Some((index, *self.notes.fewer_uses.get(&catalog[index].path)?));
        let fewer_uses = catalog.weights().filter_map(fewer).collect();
        let is_frozen_alike =
            catalog.weights().all(|index| described[index].frozen == (catalog[index].role == Role::Frozen));
        Ok(ReplicaState {
            progress: Progress {
                step: run.step,
                seed: run.seed,
                noise: run.noise.clone().resumed_at(run.step),
                fewer_uses,
            },
            draws: self.notes.draws,
            order: run.order_in(catalog),
            uses: described.iter().map(|tensor| tensor.uses.max(1)).collect(),
            weights,
            average: run.averaged.then_some(average),
            frozen_stamp: if is_frozen_alike { run.frozen_stamp } else { None },
            optimizer,
            updates,
            buffers: Snapshot(buffers),
            unrounded,
            adam: self.notes.adam,
            compression,
            discrete,
        })
    }

    /// The files with this rank's elements, and the first, which has what is not divided.
    fn open_own(&self, open: Open, directory: &Directory, layout: &Layout) -> Result<Index, String> {
        let catalog = &layout.catalog;
        let mut files = BTreeSet::from([0]);
        for index in catalog.weights().filter(|index| !layout.own_range(*index).is_empty()) {
            files.extend(directory.files(
                self.position,
                &catalog[index].path,
                catalog[index].len(),
                layout.own_range(index),
            ));
        }
        Index::open(open, self.manifest, self.position, |file| files.contains(&file))
    }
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
    let has_state =
        |position: &usize| described[*position].updates > 0 && !layout.own_range(*position).is_empty();
    for position in layout.catalog.optimized().filter(has_state) {
        let entry = &layout.catalog[position];
        let range = layout.own_range(position);
        let (saved, expected): (BTreeSet<_>, _) =
            (index.state(&entry.path).map(|(name, _)| name.to_owned()).collect(), &expected[position]);
        if saved != *expected {
            return Err(format!(
                "it is of another optimizer: `{}` has the state {saved:?} there, {expected:?} here",
                entry.path
            ));
        }
        for (name, stored) in index.state(&entry.path) {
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
