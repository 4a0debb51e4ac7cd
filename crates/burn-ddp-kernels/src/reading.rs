//! A read of a flat tensor that starts now, and is waited for later.

use burn::tensor::Tensor;
use burn::tensor::kind::Numeric;

use crate::arguments::Finish;
use crate::costs::{self, Cost};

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
