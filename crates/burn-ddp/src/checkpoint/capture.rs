//! Copies what this rank saves to host memory, so that training can go on while it is written.

use burn::tensor::TensorData;
use burn_ddp_kernels::AnyTensor;

use super::manifest::{Described, Run};
use super::pieces::{EXTRA, Pieces, STATE, VALUES};
use crate::params::{Catalog, Layout, Progress, State};
use crate::resumable::Resumable;

/// How many ranks write a file. Without sharding, rank 0 has everything.
pub(crate) fn writers(layout: &Layout, world_size: usize) -> usize {
    if layout.is_divided() { world_size } else { 1 }
}

pub(crate) fn capture(
    state: State,
    layout: &Layout,
    rank: usize,
    extras: &[&dyn Resumable],
) -> Result<(Run, Pieces), String> {
    let catalog = &layout.catalog;
    let host = |tensor: AnyTensor| tensor.into_data().map_err(|error| format!("the device failed: {error}"));
    let (run, mut pieces) = (describe(&state, catalog, extras.len()), Pieces::default());
    for (index, part) in state.weights {
        pieces.add(VALUES, Some(layout.own_range(index).start), &catalog[index].path, host(part)?);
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
    if rank == 0 {
        for (entry, buffer) in catalog.entries.iter().zip(state.buffers.0) {
            if let Some(buffer) = buffer {
                pieces.add(VALUES, Some(0), &entry.path, host(buffer.cast(entry.dtype))?);
            }
        }
        for ((path, _), data) in catalog.discrete.iter().zip(state.discrete) {
            pieces.add(VALUES, None, path, data);
        }
        for (position, extra) in extras.iter().enumerate() {
            let bytes =
                extra.save().map_err(|reason| format!("extra {position} cannot be saved: {reason}"))?;
            pieces.add(EXTRA, None, &position.to_string(), TensorData::new(bytes.clone(), [bytes.len()]));
        }
    }
    Ok((run, pieces))
}

fn describe(state: &State, catalog: &Catalog, extras: usize) -> Run {
    let Progress { step, seed, noise } = state.progress.clone();
    let tensor = |index: usize| Described {
        path: catalog[index].path.clone(),
        shape: catalog[index].shape.clone(),
        dtype: catalog[index].dtype.name().into(),
        updates: state.updates[index],
        uses: state.uses[index],
    };
    let tensors = (0..catalog.len()).map(tensor).collect();
    let arrival_order =
        state.order.as_ref().map(|order| order.iter().map(|index| catalog[*index].path.clone()).collect());
    Run { step, seed, noise, tensors, discrete: catalog.discrete.clone(), arrival_order, extras }
}
