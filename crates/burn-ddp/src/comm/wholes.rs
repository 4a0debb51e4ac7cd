//! Makes a replica's tensors whole, one at a time.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn_ddp_allreduce::GroupError;
use burn_ddp_kernels::AnyTensor;

use super::Comm;
use crate::job::agree;
use crate::params::{Fetch, Role};

pub(crate) struct Wholes {
    comm: Comm,
    /// This rank's elements of each weight, and each buffer whole.
    parts: Vec<Option<AnyTensor>>,
}

impl Wholes {
    pub(crate) fn new(comm: &Comm, known: impl IntoIterator<Item = (usize, AnyTensor)>) -> Self {
        let mut parts = vec![None; comm.layout.catalog.len()];
        known.into_iter().for_each(|(index, part)| parts[index] = Some(part));
        Self { comm: comm.clone(), parts }
    }

    /// In the dtype that the model was built with. Collective.
    pub(crate) fn gather(&self, index: usize) -> Result<AnyTensor, GroupError> {
        let layout = &self.comm.layout;
        let entry = &self.comm.layout.catalog[index];
        let mut flat = match &self.parts[index] {
            Some(part) => part.clone().cast(entry.dtype).flat(),
            None => Tensor::empty([0], (&layout.catalog.device, entry.dtype)),
        };
        if layout.is_divided() && entry.role != Role::Buffer && entry.len() > 0 {
            flat = self.comm.calls.shards.gather_parts(flat, layout.cuts(&[index])).wait()?;
        }
        Ok(AnyTensor::from(flat).reshape(&entry.shape))
    }

    /// Runs `work` on rank 0, while the others serve what it asks for. So each tensor has a deadline of its
    /// own, and rank 0 may stop at any. Collective.
    pub(crate) fn on_rank_0<T>(self, work: impl FnOnce(Fetch) -> T) -> Result<Option<T>, GroupError> {
        if self.comm.rank() > 0 {
            while let Some(index) = self.ask(None)? {
                self.gather(index)?;
            }
            return Ok(None);
        }
        let wholes = Arc::new(self);
        let own = wholes.clone();
        let fetch = move |index| {
            own.ask(Some(index)).and_then(|_| own.gather(index)).map_err(|error| error.to_string())
        };
        let result = work(Arc::new(fetch));
        wholes.ask(None)?;
        Ok(Some(result))
    }

    /// What rank 0 wants next.
    fn ask(&self, index: Option<usize>) -> Result<Option<usize>, GroupError> {
        agree::on_first(&self.comm.calls.all, "export", index)
    }
}
