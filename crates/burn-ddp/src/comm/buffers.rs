//! Gives every rank one rank's buffers.

use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_kernels::AnyTensor;

use crate::params::buffers::Snapshot;

pub(super) fn of_rank_0(group: &Group, own: Snapshot) -> Result<Snapshot, GroupError> {
    group.exchange_as("buffer broadcast", &())?;
    let start = |value: AnyTensor| (value.shape(), group.broadcast(value.flat(), 0));
    let pending: Vec<_> = own.0.into_iter().map(|value| value.map(start)).collect();
    let mut agreed = Vec::new();
    for pending in pending {
        agreed.push(match pending {
            Some((shape, pending)) => Some(AnyTensor::from(pending.wait()?).reshape(&shape)),
            None => None,
        });
    }
    Ok(Snapshot(agreed))
}
