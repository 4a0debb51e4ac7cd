//! A read of a small f32 tensor that starts now, and is waited for later.

use burn::tensor::Tensor;

use crate::arguments::Finish;
use crate::costs::{self, Cost};

/// A read in progress. The mutex is there only to make its holders `Sync`.
pub struct Reading(std::sync::Mutex<Finish>);

impl Reading {
    /// `tensor` must be contiguous, and outside the graph.
    pub fn start(tensor: Tensor<1>) -> Self {
        #[cfg(feature = "cube")]
        if crate::has_cube_kernels(&tensor.device()) {
            return Self(crate::cube::reading::start(tensor).into());
        }
        let finish: Finish = Box::new(|| match tensor.try_into_data() {
            Ok(data) => Ok(data.iter().collect()),
            Err(error) => Err(error.to_string()),
        });
        Self(finish.into())
    }

    /// It waits only for the work that was queued before the start.
    pub fn wait(self) -> Result<Vec<f32>, String> {
        costs::count(Cost::Read);
        self.0.into_inner().expect("it is never locked")()
    }
}
