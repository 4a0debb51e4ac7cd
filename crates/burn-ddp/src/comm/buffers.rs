//! Gives every rank one rank's buffers.

use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_kernels::AnyTensor;

use crate::job::agree;
use crate::params::buffers::Snapshot;

/// Gives all ranks rank 0's buffers. A layer may have widened a buffer to f32, so rank 0 first sends their dtypes.
pub(super) fn of_rank_0(group: &Group, own: Snapshot) -> Result<Snapshot, GroupError> {
    let told = if group.rank() == 0 { own.dtypes() } else { Vec::new() };
    let dtypes = agree::on_first(group, "buffer broadcast", told)?;
    let cast = |(value, dtype): (Option<AnyTensor>, Option<DType>)| Some(value?.cast(dtype?));
    broadcast(group, Snapshot(own.0.into_iter().zip(dtypes).map(cast).collect()), 0)
}

/// One collective for each dtype.
pub(super) fn broadcast(group: &Group, own: Snapshot, root: usize) -> Result<Snapshot, GroupError> {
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
