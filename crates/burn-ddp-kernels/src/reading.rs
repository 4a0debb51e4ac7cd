//! Reads of a flat tensor: at once, or started now and waited for later.

use burn::tensor::kind::Numeric;
use burn::tensor::{Bytes, Tensor, TensorData};
use burn_std::{AllocationProperty, Reader};

use crate::arguments::Finish;
use crate::costs::{self, Cost};

/// Waits for the tensor's values as they are now.
///
/// On a GPU, Burn's `into_data` reads only when the bytes are first used. A later step may by then have updated the
/// tensor in place.
pub fn now<K: Numeric>(tensor: Tensor<1, K>) -> Result<TensorData, String> {
    let (mut bytes, shape, dtype) = tensor.try_into_data().map_err(|error| error.to_string())?.into_parts();
    if matches!(bytes.property(), AllocationProperty::Device) {
        let values = bytes.read(Reader::new()).map_err(|error| format!("{error:?}"))?;
        // A copy of its own lets go of the device's buffer.
        let mut copy = Bytes::from_elems(Vec::<u64>::with_capacity(values.len().div_ceil(size_of::<u64>())));
        copy.extend_from_byte_slice_aligned(values, align_of::<u64>());
        bytes = copy;
    }
    Ok(TensorData::from_bytes(bytes, shape, dtype))
}

/// A read in progress. It waits only for the work that was queued before its start.
pub struct Reading {
    /// The mutex is there only to make its holders `Sync`.
    finish: std::sync::Mutex<Finish>,
    len: usize,
}

impl Reading {
    /// `tensor` must be outside the graph, and not empty.
    pub fn start<K: Numeric + 'static>(tensor: Tensor<1, K>) -> Self {
        let [len] = tensor.dims();
        #[cfg(feature = "cube")]
        if crate::has_cube_kernels(&tensor.device())
            && let Some(finish) = crate::cube::reading::start(tensor.clone().into_dispatch())
        {
            return Self { finish: finish.into(), len };
        }
        // For a tensor whose operation has failed, this gives the cause.
        let data = tensor.try_into_data().map_err(|error| error.to_string());
        let finish: Finish = Box::new(|place| data.map(|data| place.copy_from_slice(data.as_bytes())));
        Self { finish: finish.into(), len }
    }

    /// The values of an f32 tensor.
    pub fn wait(self) -> Result<Vec<f32>, String> {
        costs::count(Cost::Read);
        let mut values = vec![0.0; self.len];
        self.write_to(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Waits, and writes the tensor's bytes to `place`, which must be of their size. Any thread may call it.
    pub fn write_to(self, place: &mut [u8]) -> Result<(), String> {
        self.finish.into_inner().expect("it is never locked")(place)
    }
}
