//! Catches replicas that are no longer identical, and makes a reducer's identical again.

use std::hash::{DefaultHasher, Hash, Hasher};

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::Alike;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::SquaredNorm;

use crate::error::{DdpError, Result};
use crate::job::Job;
use crate::params::Catalog;

/// A checksum that is small enough for those of a weight's shards to be added up.
pub(super) fn checksum(tensor: AnyTensor) -> Result<usize> {
    let data = tensor.flat().try_into_data().map_err(DdpError::device)?;
    Ok((hash(data.as_bytes()) >> 24) as usize)
}

/// Compares one hash of all the checksums. Only if ranks differ are the checksums sent, to name the tensor.
pub(super) fn check(group: &Group, catalog: &Catalog, sums: Vec<usize>, step: u64) -> Result<()> {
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
