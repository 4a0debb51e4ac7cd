//! Copies what this rank saves to host memory, so that training can go on while it is written.

use burn::module::Module;
use burn::tensor::TensorData;
use burn_ddp_support::AnyTensor;

use super::Resumable;
use super::manifest::{Described, Run};
use super::pieces::{EXTRA, Pieces, STATE, VALUES};
use crate::Replica;
use crate::model::buffers::Snapshot;
use crate::model::discrete;
use crate::reduce::Progress;

impl<M: Module> Replica<M> {
    /// How many ranks write a file. Without sharding, rank 0 has everything.
    pub(super) fn writers(&self) -> usize {
        if self.averager.layout.is_divided() { self.group().world_size() } else { 1 }
    }
}

pub(super) fn capture<M: Module>(
    replica: &Replica<M>,
    buffers: Snapshot,
    extras: &[&dyn Resumable],
) -> Result<(Run, Pieces), String> {
    if replica.averager.is_accumulating() {
        return Err(
            "micro-batches have been accumulated since the last step, and would be lost: save after a step"
                .into(),
        );
    }
    let (layout, rank) = (&replica.averager.layout, replica.group().rank());
    let catalog = &layout.catalog;
    let host = |tensor: AnyTensor| tensor.into_data().map_err(|error| format!("the device failed: {error}"));
    let mut pieces = Pieces::default();
    if rank < replica.writers() {
        for (index, part) in replica.weights.own.parts(&catalog.weights().collect::<Vec<_>>(), None) {
            pieces.add(VALUES, Some(layout.own_range(index).start), &catalog[index].path, host(part)?);
        }
        for (index, state) in replica.updater.export()? {
            let path = &catalog[index].path;
            state
                .scalars
                .iter()
                .for_each(|(name, value)| pieces.add_scalar(&format!("{STATE}{name}"), path, *value));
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
    }
    if rank == 0 {
        for (entry, buffer) in
            catalog.entries.iter().zip(buffers.0).filter_map(|(entry, buffer)| Some((entry, buffer?)))
        {
            pieces.add(VALUES, Some(0), &entry.path, host(buffer.cast(entry.dtype))?);
        }
        for ((path, _), data) in catalog.discrete.iter().zip(discrete::read(&replica.skeleton)) {
            pieces.add(VALUES, None, path, data);
        }
        for (position, extra) in extras.iter().enumerate() {
            let bytes =
                extra.save().map_err(|reason| format!("extra {position} cannot be saved: {reason}"))?;
            pieces.add(EXTRA, None, &position.to_string(), TensorData::new(bytes.clone(), [bytes.len()]));
        }
    }
    Ok((describe(replica, extras.len()), pieces))
}

fn describe<M: Module>(replica: &Replica<M>, extras: usize) -> Run {
    let (catalog, plan) = (&replica.averager.layout.catalog, replica.averager.plan());
    let Progress { step, seed, noise } = replica.averager.progress.clone();
    let tensor = |index: usize| Described {
        path: catalog[index].path.clone(),
        shape: catalog[index].shape.clone(),
        dtype: catalog[index].dtype.name().into(),
        updates: replica.updater.updates[index],
        uses: plan.uses[index],
    };
    let tensors = (0..catalog.len()).map(tensor).collect();
    let arrival_order =
        plan.order.map(|order| order.iter().map(|index| catalog[*index].path.clone()).collect());
    Run { step, seed, noise, tensors, discrete: catalog.discrete.clone(), arrival_order, extras }
}
