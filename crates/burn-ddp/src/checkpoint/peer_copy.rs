//! What would die with a rank: its extras, and on rank 0 the buffers.
//!
//! Each guarded step leaves the extras with a peer, and the buffers with every rank.

use burn::tensor::{DType, Device, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::{Pack, Piece};
use serde::{Deserialize, Serialize};

use super::extras::OwnExtras;
use crate::comm::Comm;
use crate::error::{DdpError, Result};
use crate::params::buffers::Snapshot;
use crate::params::{Catalog, Entry};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PeerCopy {
    pub(crate) rank: usize,
    pub(crate) step: u64,
    pub(crate) extras: OwnExtras,
    /// On rank 0, each replica's [`Snapshot::dtypes`].
    pub(crate) dtypes: Vec<Vec<Option<DType>>>,
}

/// How far on a rank's peer is. Half way round, it is on another machine if the job has several.
pub(crate) fn peer_distance(world_size: usize) -> usize {
    world_size / 2
}

/// One replica's buffers, joined so that they travel in one collective. `None` if they have no elements.
pub(crate) struct FlatBuffers(Option<Tensor<1>>);

impl FlatBuffers {
    /// If the step `is_deferred` they stay on the device, and only its seal shows that they are sound. Collective.
    pub(super) fn of_rank_0(comm: &Comm, own: &Snapshot, is_deferred: bool) -> Result<Self> {
        let sources: Vec<_> =
            own.0.iter().flatten().filter(|buffer| buffer.elements() > 0).cloned().collect();
        if sources.is_empty() {
            return Ok(Self(None));
        }
        let wide = if own.dtypes().contains(&Some(DType::F64)) { DType::F64 } else { DType::F32 };
        let device = &comm.layout().catalog.device;
        let flat = if comm.rank() == 0 {
            let piece = |(position, buffer): (usize, &AnyTensor)| Piece {
                from: Some((position, 0)),
                len: buffer.elements(),
            };
            let pieces = sources.iter().enumerate().map(piece).collect();
            let sources = sources.into_iter().map(|buffer| buffer.cast(wide)).collect();
            Pack { sources, pieces, keep: 0.0, scale: 1.0 }.run(None, wide, device).0
        } else {
            Tensor::zeros([sources.iter().map(AnyTensor::elements).sum::<usize>()], (device, wide))
        };
        let flat = Self(Some(comm.calls.all.broadcast(flat, 0).wait()?));
        if is_deferred {
            return Ok(flat);
        }
        Ok(flat.on_the_host().map_err(|error| comm.abort(DdpError::Device(error)))?)
    }

    fn on_the_host(&self) -> Result<Self, String> {
        let Some(flat) = &self.0 else { return Ok(Self(None)) };
        let values = AnyTensor::from(flat.clone()).into_data()?;
        Ok(Self(Some(AnyTensor::from_data(values, &Device::flex()).flat())))
    }

    /// Cuts them apart again, on the host.
    pub(super) fn to_snapshot(
        &self,
        dtypes: &[Option<DType>],
        catalog: &Catalog,
    ) -> Result<Snapshot, String> {
        let flat = self.on_the_host()?.0.unwrap_or_else(|| Tensor::empty([0], &Device::flex()));
        let mut end = 0;
        let cut = |(dtype, entry): (&Option<DType>, &Entry)| {
            let dtype = (*dtype)?;
            end += entry.len();
            let values = AnyTensor::section(&flat, end - entry.len()..end);
            Some(AnyTensor::from(values).cast(dtype).reshape(&entry.shape))
        };
        Ok(Snapshot(dtypes.iter().zip(&catalog.entries).map(cut).collect()))
    }
}
