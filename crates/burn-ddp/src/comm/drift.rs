//! Keeps the ranks' copies of a model identical: it shares their buffers, and catches weights that have drifted.

use std::hash::{DefaultHasher, Hash, Hasher};

use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::internal::Alike;
use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::SquaredNorm;

use super::Comm;
use crate::error::{DdpError, Result};
use crate::job::{Job, agree};
use crate::params::Catalog;
use crate::params::buffers::Snapshot;
use crate::params::walk::AnyModel;

/// Gives all ranks rank 0's buffers. A layer may have widened a buffer to f32, so rank 0 first sends their dtypes.
pub(crate) fn buffers_of_rank_0(group: &Group, own: Snapshot) -> Result<Snapshot, GroupError> {
    let told = if group.rank() == 0 { own.dtypes() } else { Vec::new() };
    let dtypes = agree::on_first(group, "buffer broadcast", told)?;
    let cast = |(value, dtype): (Option<AnyTensor>, Option<DType>)| Some(value?.cast(dtype?));
    broadcast_buffers(group, Snapshot(own.0.into_iter().zip(dtypes).map(cast).collect()), 0)
}

/// Gives all ranks the buffers of `root`, in one collective for each dtype. Ranks must have the same dtypes.
pub(crate) fn broadcast_buffers(group: &Group, own: Snapshot, root: usize) -> Result<Snapshot, GroupError> {
    let mut values = own.0;
    let mut left: Vec<_> =
        values.iter().cloned().enumerate().filter_map(|(at, value)| Some((at, value?))).collect();
    left.retain(|(_, value)| value.elements() > 0);
    while let Some(dtype) = left.first().map(|(_, value)| value.dtype()) {
        let batch: Vec<_> = left.extract_if(.., |(_, value)| value.dtype() == dtype).collect();
        let flat = Tensor::cat(batch.iter().map(|(_, value)| value.clone().flat()).collect(), 0);
        let flat = group.broadcast(flat, root).wait()?;
        let mut start = 0;
        for (index, value) in batch {
            let part = AnyTensor::section(&flat, start..start + value.elements());
            values[index] = Some(AnyTensor::from(part).reshape(&value.shape()));
            start += value.elements();
        }
    }
    Ok(Snapshot(values))
}

/// A checksum that is small enough for those of a weight's shards to be added up.
fn checksum(tensor: AnyTensor) -> Result<usize> {
    let data = tensor.flat().try_into_data().map_err(DdpError::device)?;
    Ok((hash(data.as_bytes()) >> 24) as usize)
}

/// Compares the weights that every rank holds, and the copies of those that are sharded.
pub(crate) fn check(comm: &Comm, model: &dyn AnyModel, step: u64) -> Result<()> {
    let group = &comm.calls.all;
    if group.world_size() == 1 {
        return Ok(());
    }
    let catalog = comm.catalog();
    let values = model.values();
    let mut sums = vec![0; catalog.len()];
    if let (Some(gatherer), Some(_)) = (&comm.gatherer, &comm.calls.copies) {
        let own = gatherer.parts().into_iter().map(|part| part.map_or(Ok(0), checksum));
        sums = Job::of(&comm.calls.shards).merge("drift check", &own.collect::<Result<Vec<_>>>()?)?;
    }
    for index in catalog.weights().filter(|index| comm.is_resident(*index)) {
        sums[index] = checksum(values[index].clone())?;
    }
    // The checksums themselves travel only if ranks differ, to name the tensor.
    if Job::of(group).merge("drift check", &Alike::new(group.rank(), hash(&sums)))?.other.is_none() {
        return Ok(());
    }
    let Alike { first: (_, ours), other } =
        Job::of(group).merge("drift search", &Alike::new(group.rank(), sums))?;
    let (rank, theirs) = other.expect("their hashes differ");
    let index = theirs.iter().zip(&ours).position(|(theirs, ours)| theirs != ours).unwrap_or(0);
    Err(DdpError::Drift { rank, path: catalog[index].path.clone(), step })
}

/// Overwrites each rank's trainable `values` with rank 0's, in place, since a reducer does not own its model.
pub(crate) fn follow_first_rank(group: &Group, catalog: &Catalog, values: &[AnyTensor]) -> Result<()> {
    let targets = Vec::from_iter(catalog.optimized().map(|index| values[index].clone()));
    let sources = first_ranks(group, &targets)?;
    if group.rank() > 0 {
        burn_ddp_kernels::overwrite(sources, targets);
    }
    Ok(())
}

/// Whether rounding can explain how far each rank's trainable `values` are from rank 0's, one update after all ranks
/// had those `before`.
pub(crate) fn is_rounding(
    group: &Group,
    catalog: &Catalog,
    before: &[AnyTensor],
    values: &[AnyTensor],
) -> Result<bool> {
    /// Of the update's norm. Muon's is a chain of products in TF32 or bf16.
    const MOST_DISTANCE: f64 = 0.05;
    let [before, own] =
        [before, values].map(|all| Vec::from_iter(catalog.optimized().map(|index| all[index].clone())));
    let first = first_ranks(group, &own)?;
    let [squared_distance, squared_update] = [own, before].map(|others| {
        let differences =
            others.into_iter().zip(&first).map(|(other, first)| other.flat() - first.clone().flat());
        SquaredNorm::total(differences.map(|difference| SquaredNorm::of(difference.into())))
            .map_err(DdpError::device)
    });
    let is_near = squared_distance? <= MOST_DISTANCE.powi(2) * squared_update?;
    Ok(!Job::of(group).merge("size of the drift", &!is_near)?)
}

fn first_ranks(group: &Group, tensors: &[AnyTensor]) -> Result<Vec<AnyTensor>> {
    let pending = Vec::from_iter(tensors.iter().map(|tensor| group.broadcast(tensor.clone().flat(), 0)));
    let received = pending.into_iter().zip(tensors);
    received.map(|(flat, tensor)| Ok(AnyTensor::from(flat.wait()?).reshape(&tensor.shape()))).collect()
}

fn hash(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
