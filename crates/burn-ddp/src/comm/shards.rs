//! This rank's parts of one replica's weights, as it serves them to gathers.

use std::sync::{Arc, Mutex};

use burn::tensor::Tensor;
use burn_ddp_allreduce::{Group, Pending};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_launch::internal::lock;

use crate::config::Precision;
use crate::job::Holder;
use crate::params::Layout;

pub(super) struct Shards {
    pub(super) layout: Arc<Layout>,
    /// The ranks that have the other parts.
    pub(super) holders: Group,
    pub(super) precision: Precision,
    pub(super) parts: Mutex<Vec<Option<AnyTensor>>>,
}

impl Holder for Shards {
    fn start_gather(&self, index: usize) -> Pending<Tensor<1>> {
        let catalog = &self.layout.catalog;
        let dtype = self.precision.of(catalog[index].dtype);
        let own = match &lock(&self.parts)[index] {
            Some(part) => part.clone().cast(dtype).flat(),
            None => Tensor::empty([0], (&catalog.device, dtype)),
        };
        self.holders.gather_parts(own, self.layout.cuts(&[index]))
    }
}
