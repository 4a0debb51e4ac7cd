//! What would die with a rank: its extras, and on rank 0 the buffers. Each guarded step leaves it with a peer.

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_ddp_kernels::AnyTensor;
use serde::{Deserialize, Serialize};

use super::extras::OwnExtras;
use crate::params::buffers::Snapshot;
use crate::params::{Catalog, Entry};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PeerCopy {
    pub(crate) rank: usize,
    pub(crate) step: u64,
    pub(crate) extras: OwnExtras,
    /// Of each replica.
    pub(crate) buffers: Vec<HostBuffers>,
}

/// How far on a rank's peer is. Half way round, it is on another machine if the job has several.
pub(crate) fn peer_distance(world_size: usize) -> usize {
    world_size / 2
}

/// One replica's buffers, joined so that they take one read from the device.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HostBuffers {
    dtypes: Vec<Option<DType>>,
    values: Option<TensorData>,
}

impl HostBuffers {
    pub(crate) fn read(buffers: &Snapshot) -> Result<Self, String> {
        let dtypes: Vec<_> = buffers.0.iter().map(|buffer| buffer.as_ref().map(AnyTensor::dtype)).collect();
        let wide = if dtypes.contains(&Some(DType::F64)) { DType::F64 } else { DType::F32 };
        let filled = buffers.0.iter().flatten().filter(|buffer| buffer.elements() > 0);
        let flats: Vec<_> = filled.map(|buffer| buffer.clone().cast(wide).flat()).collect();
        let values = (!flats.is_empty()).then(|| Tensor::cat(flats, 0).try_into_data()).transpose();
        Ok(Self { dtypes, values: values.map_err(|error| error.to_string())? })
    }

    pub(super) fn into_snapshot(self, catalog: &Catalog) -> Snapshot {
        let values = self.values.unwrap_or_else(|| TensorData::new(Vec::<f32>::new(), [0]));
        let flat = AnyTensor::from_data(values, &Device::flex()).flat();
        let mut end = 0;
        let cut = |(dtype, entry): (Option<DType>, &Entry)| {
            let dtype = dtype?;
            end += entry.len();
            Some(
                AnyTensor::from(AnyTensor::section(&flat, end - entry.len()..end))
                    .cast(dtype)
                    .reshape(&entry.shape),
            )
        };
        Snapshot(self.dtypes.into_iter().zip(&catalog.entries).map(cut).collect())
    }
}
