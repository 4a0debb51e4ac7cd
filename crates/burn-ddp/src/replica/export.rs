//! A replica's weights on their way out: as a plain model, a file or a hash.

use std::path::Path;

use burn::module::Module;
use sha2::{Digest, Sha256};

use super::Replica;
use crate::comm::Wholes;
use crate::error::Result;
use crate::files::burnpack;
use crate::params::walk::{self, Install};
use crate::params::{Catalog, Fetch};
use crate::{DdpError, SafetensorsConfig, agree};

impl<M: Module> Replica<M> {
    /// A plain model in inference mode, with whole weights in full precision and rank 0's buffers.
    /// Collective.
    pub fn whole_model(&mut self) -> Result<M> {
        let buffers = self.agree_on_buffers()?;
        let mut tensors = self.weights.whole(&self.weights.with_frozen(self.driver.plan()))?;
        let catalog = &self.layout().catalog;
        for (index, buffer) in buffers.0.into_iter().enumerate().filter(|(_, buffer)| buffer.is_some()) {
            tensors[index] = buffer.map(|buffer| buffer.cast(catalog[index].dtype));
        }
        self.group().check()?;
        Ok(walk::replace(self.skeleton.valid(), Install::Plain, &tensors))
    }

    /// Has rank 0 write the whole model to a file that Burn's `load_file` reads. Only one tensor is whole at a
    /// time, and the file appears complete or not at all. Collective.
    pub fn export(&mut self, file: impl AsRef<Path>) -> Result<()> {
        self.write(file.as_ref(), burnpack::write)
    }

    /// As [`export`](Self::export), to a safetensors file. Rank 0's `config` counts. Collective.
    pub fn export_safetensors(&mut self, config: &SafetensorsConfig, file: impl AsRef<Path>) -> Result<()> {
        self.write(file.as_ref(), |model, catalog, fetch, file| config.write(model, catalog, fetch, file))
    }

    /// Feeds `hash` the whole model's floats. Collective.
    pub(crate) fn hash_weights(&mut self, hash: &mut Sha256) -> Result<()> {
        let wholes = self.wholes()?;
        for index in 0..self.layout().catalog.len() {
            hash.update(wholes.gather(index)?.into_data().map_err(DdpError::device)?.as_bytes());
        }
        Ok(self.group().check()?)
    }

    fn write(
        &mut self,
        file: &Path,
        write: impl FnOnce(&M, &Catalog, Fetch, &Path) -> Result<(), String>,
    ) -> Result<()> {
        let wholes = self.wholes()?;
        let written =
            wholes.on_rank_0(|fetch| write(&self.skeleton.valid(), &self.layout().catalog, fetch, file))?;
        let fail = |reason| DdpError::checkpoint(file, reason);
        agree::on_outcome(self.group(), "end of an export", written.unwrap_or(Ok(())), fail)
    }

    fn wholes(&mut self) -> Result<Wholes> {
        let buffers = self.agree_on_buffers()?.0.into_iter().enumerate();
        let buffers = buffers.filter_map(|(index, buffer)| Some((index, buffer?)));
        Ok(Wholes::new(self.driver.comm(), self.weights.own_parts().into_iter().chain(buffers)))
    }
}
