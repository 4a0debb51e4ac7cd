//! A replica's weights on their way out: as a plain model, a file or a hash.

use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;
use sha2::{Digest, Sha256};

use super::boundary::move_parts;
use super::sightings::Version;
use super::{Core, Replica};
use crate::comm::{Comm, Wholes};
use crate::error::Result;
use crate::files::burnpack;
use crate::job::agree;
use crate::params::buffers::Snapshot;
use crate::params::walk::{self, Install};
use crate::params::{Catalog, Fetch};
use crate::update::nothing;
use crate::{DdpError, SafetensorsConfig};
use burn_ddp_kernels::AnyTensor;

impl<M: Module> Replica<M> {
    /// A plain model in inference mode, with whole weights in full precision and rank 0's buffers.
    /// Collective.
    pub fn whole_model(&mut self) -> Result<M> {
        let core = self.confirmed()?;
        core.sightings.note_copy(core.driver.steps(), Version::Live);
        core.copy_whole()
    }

    /// Has rank 0 write the whole model to a file that Burn's `load_file` reads. Only one tensor is whole at a
    /// time, and the file appears complete or not at all. Collective.
    pub fn export(&mut self, file: impl AsRef<Path>) -> Result<()> {
        self.confirmed()?.export(file.as_ref())
    }

    /// As [`export`](Self::export), to a safetensors file. Rank 0's `config` counts. Collective.
    pub fn export_safetensors(&mut self, config: &SafetensorsConfig, file: impl AsRef<Path>) -> Result<()> {
        self.confirmed()?.export_safetensors(config, file.as_ref())
    }
}

/// This rank's part of a model as it once was. It can be exported later.
pub(crate) struct HeldModel {
    comm: Comm,
    parts: Vec<(usize, AnyTensor)>,
}

impl HeldModel {
    /// Leaves the device's memory to training.
    pub(crate) fn move_to_host(&mut self) -> Result<()> {
        move_parts(&mut self.parts, &self.comm.layout().catalog, &Device::flex()).map_err(DdpError::Device)
    }

    fn wholes(&self) -> Result<Wholes> {
        let catalog = &self.comm.layout().catalog;
        let mut parts = self.parts.clone();
        move_parts(&mut parts, catalog, &catalog.device).map_err(DdpError::Device)?;
        Ok(Wholes::new(&self.comm, parts))
    }
}

impl<M: Module> Core<M> {
    pub(super) fn export(&mut self, file: &Path) -> Result<()> {
        self.hold_model().and_then(|model| self.export_held(&model, file))
    }

    pub(super) fn export_held(&self, model: &HeldModel, file: &Path) -> Result<()> {
        self.write(model, file, burnpack::write)
    }

    pub(super) fn export_safetensors(&mut self, config: &SafetensorsConfig, file: &Path) -> Result<()> {
        let held = self.hold_model()?;
        self.write(&held, file, |model, catalog, fetch, file| config.write(model, catalog, fetch, file))
    }

    pub(super) fn copy_whole(&mut self) -> Result<M> {
        let buffers = self.agree_on_buffers()?;
        let mut tensors = self.weights.whole(&self.weights.with_frozen(self.driver.plan()))?;
        let catalog = &self.layout().catalog;
        for (index, buffer) in self.as_built(buffers) {
            tensors[index] = Some(buffer);
        }
        for (tensor, entry) in tensors.iter_mut().zip(&catalog.entries).filter(|(_, entry)| entry.len() == 0)
        {
            *tensor = Some(nothing(&catalog.device, entry.dtype, &entry.shape));
        }
        self.group().check()?;
        Ok(walk::replace(self.skeleton.valid(), Install::Plain, &tensors))
    }

    /// Feeds `hash` the whole model's floats. Collective.
    pub(super) fn hash_weights(&mut self, hash: &mut Sha256) -> Result<()> {
        let wholes = self.hold_model()?.wholes()?;
        for index in 0..self.layout().catalog.len() {
            hash.update(wholes.gather(index)?.into_data().map_err(DdpError::device)?.as_bytes());
        }
        Ok(self.group().check()?)
    }

    fn write(
        &self,
        model: &HeldModel,
        file: &Path,
        write: impl FnOnce(&M, &Catalog, Fetch, &Path) -> Result<(), String>,
    ) -> Result<()> {
        let wholes = model.wholes()?;
        let written =
            wholes.on_rank_0(|fetch| write(&self.skeleton.valid(), &self.layout().catalog, fetch, file))?;
        let fail = |reason| DdpError::checkpoint(file, reason);
        agree::on_outcome(self.group(), "end of an export", written.unwrap_or(Ok(())), fail)
    }

    /// The buffers by position, in the dtypes that they were built with.
    fn as_built(&self, buffers: Snapshot) -> Vec<(usize, AnyTensor)> {
        let restore =
            |index, buffer| (index, self.weights.unrounded.restore(&self.layout().catalog, index, buffer));
        buffers
            .0
            .into_iter()
            .enumerate()
            .filter_map(|(index, buffer)| Some(restore(index, buffer?)))
            .collect()
    }

    /// Collective.
    pub(super) fn hold_model(&mut self) -> Result<HeldModel> {
        let buffers = self.agree_on_buffers()?;
        let buffers = self.as_built(buffers);
        let parts = self.weights.own_parts().into_iter().chain(buffers).collect();
        Ok(HeldModel { comm: self.driver.comm().clone(), parts })
    }
}
