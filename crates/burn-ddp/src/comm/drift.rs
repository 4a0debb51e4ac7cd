//! Catches replicas that are no longer identical.

use std::hash::{DefaultHasher, Hash, Hasher};

use burn_ddp_allreduce::Group;
use burn_ddp_kernels::AnyTensor;

use crate::error::{DdpError, Result};
use crate::params::Catalog;

/// Compares the weights at `indices`. Only when their joint checksum differs is each one sent.
pub(super) fn check(
    group: &Group,
    catalog: &Catalog,
    values: &[AnyTensor],
    indices: &[usize],
    step: u64,
) -> Result<()> {
    let sum = |index: &usize| {
        let data = values[*index].clone().flat().try_into_data().map_err(DdpError::device)?;
        Ok(checksum(data.as_bytes()))
    };
    let sums = indices.iter().map(sum).collect::<Result<Vec<u64>>>()?;
    let joint = group.exchange_as("drift check", &checksum(&sums))?;
    let Some(rank) = joint.iter().position(|sum| *sum != joint[0]) else { return Ok(()) };
    let all = group.exchange_as("drift search", &sums)?;
    let first = all[rank].iter().zip(&all[0]).position(|(theirs, ours)| theirs != ours).unwrap_or(0);
    Err(DdpError::Drift { rank, path: catalog[indices[first]].path.clone(), step })
}

fn checksum(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
