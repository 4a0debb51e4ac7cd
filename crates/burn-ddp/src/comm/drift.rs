//! Catches replicas that are no longer identical.

use std::hash::{DefaultHasher, Hash, Hasher};

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::Alike;
use burn_ddp_kernels::AnyTensor;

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

fn hash(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
