//! A replica's weights, or their average, on their way out: as a plain model, a file or a hash.

use std::path::Path;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use burn_ddp_allreduce::GroupError;
use burn_ddp_kernels::AnyTensor;
use sha2::{Digest, Sha256};

use super::Replica;
use crate::comm::Comm;
use crate::error::Result;
use crate::job::agree;
use crate::params::walk::{self, Install};
use crate::params::{Fetch, Role};
use crate::step::{Core, Version, move_parts};
use crate::{DdpError, SafetensorsConfig};

impl<M: Module> Replica<M> {
    /// A plain model in inference mode, with whole weights in full precision and rank 0's buffers.
    /// Collective.
    pub fn whole_model(&mut self) -> Result<M> {
        self.copy_whole(Version::Live)
    }

    /// Has rank 0 write the whole model to a file that Burn's `load_file` reads. Only one tensor is whole at a
    /// time, and the file appears complete or not at all. Collective.
    pub fn export(&mut self, file: impl AsRef<Path>) -> Result<()> {
        self.write_burnpack(Version::Live, file.as_ref())
    }

    /// As [`export`](Self::export), to a safetensors file. Rank 0's `config` counts. Collective.
    pub fn export_safetensors(&mut self, config: &SafetensorsConfig, file: impl AsRef<Path>) -> Result<()> {
        self.write_safetensors(Version::Live, config, file.as_ref())
    }

    /// The average that [`with_ema_decay`](crate::DdpConfig::with_ema_decay) asked for.
    pub fn ema(&mut self) -> Result<Ema<'_, M>> {
        if self.core.average.is_none() {
            return Err(DdpError::Config("the replica keeps no average: set `with_ema_decay`".into()));
        }
        Ok(Ema(self))
    }

    fn copy_whole(&mut self, version: Version) -> Result<M> {
        let core = self.confirmed()?;
        core.last_evaluated.note(core.driver.progress.step, version, true);
        let model = HeldModel::of(core, version)?;
        let tensors = (0..model.parts.len()).map(|index| model.gather(index).map(Some));
        let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
        model.comm.check()?;
        Ok(walk::replace(self.core.model.skeleton.valid(), Install::Plain, &tensors))
    }

    fn write_burnpack(&mut self, version: Version, file: &Path) -> Result<()> {
        let core = self.confirmed()?;
        HeldModel::of(core, version)?.export(core, file)
    }

    fn write_safetensors(&mut self, version: Version, config: &SafetensorsConfig, file: &Path) -> Result<()> {
        let model = HeldModel::of(self.confirmed()?, version)?;
        model.write(file, |fetch| {
            config.write(&self.core.model.skeleton.valid(), model.comm.catalog(), fetch, file)
        })
    }
}

/// A replica seen with the moving average of its weights, and its own buffers. [`Replica::ema`] gives it.
///
/// Each method is the replica's of the same name. Collective.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
/// # let group = burn_ddp::GroupConfig::new().init()?;
/// # let model = LinearConfig::new(4, 1).init(&group.device().autodiff());
/// let mut replica = burn_ddp::DdpConfig::new().with_ema_decay(0.999).init(&group, model, SgdConfig::new().init())?;
/// let y = replica.ema()?.evaluate(|model| model.forward(Tensor::<2>::ones([8, 4], &group.device())))?;
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[derive(Debug)]
#[must_use]
#[doc(alias("AveragedModel"))]
pub struct Ema<'a, M: Module>(&'a mut Replica<M>);

impl<M: Module> Ema<'_, M> {
    /// [`Replica::evaluate`]. A [score](crate::Run::score) that follows is the average's.
    pub fn evaluate<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        let core = self.0.confirmed()?;
        let average = average_parts(core)?;
        let mark = core.mark(None);
        let live = core.weights.stand_aside(average);
        let result = core.install_weights().and_then(|()| self.0.run_in_inference(Version::Average, run));
        let core: &mut Core = &mut self.0.core;
        core.weights.own = live;
        core.mark(mark);
        let restored = core.install_weights();
        result.and_then(|result| restored.map(|()| result))
    }

    /// [`Replica::whole_model`].
    pub fn whole_model(&mut self) -> Result<M> {
        self.0.copy_whole(Version::Average)
    }

    /// [`Replica::export`].
    pub fn export(&mut self, file: impl AsRef<Path>) -> Result<()> {
        self.0.write_burnpack(Version::Average, file.as_ref())
    }

    /// [`Replica::export_safetensors`].
    pub fn export_safetensors(&mut self, config: &SafetensorsConfig, file: impl AsRef<Path>) -> Result<()> {
        self.0.write_safetensors(Version::Average, config, file.as_ref())
    }
}

/// Collective, so that no rank uses the live weights meanwhile.
fn average_parts(core: &Core) -> Result<Vec<(usize, AnyTensor)>> {
    core.driver.comm.job().meet("use of the average")?;
    Ok(core.average.as_ref().expect("`ema` checked that there is one").parts())
}

/// This rank's part of a model as it once was. It can be exported later.
#[derive(Clone)]
pub(crate) struct HeldModel {
    comm: Comm,
    /// By position: this rank's elements of each weight, and each buffer whole.
    parts: Vec<Option<AnyTensor>>,
}

impl HeldModel {
    /// Collective.
    pub(crate) fn of(core: &mut Core, version: Version) -> Result<Self> {
        let average = if version == Version::Average { average_parts(core)? } else { Vec::new() };
        let buffers = core.driver.agree_on_buffers(core.model.get())?;
        let comm = core.driver.comm.clone();
        let mut parts = vec![None; comm.catalog().len()];
        for (index, part) in core.weights.own_parts().into_iter().chain(average) {
            parts[index] = Some(part);
        }
        for (index, buffer) in buffers.0.into_iter().enumerate() {
            if let Some(buffer) = buffer {
                parts[index] = Some(core.weights.unrounded.restore(comm.catalog(), index, buffer));
            }
        }
        Ok(Self { comm, parts })
    }

    /// Leaves the device's memory to training.
    pub(crate) fn move_to_host(&mut self) -> Result<()> {
        let parts =
            self.parts.iter_mut().enumerate().filter_map(|(index, part)| Some((index, part.as_mut()?)));
        move_parts(parts, self.comm.catalog(), &Device::flex()).map_err(DdpError::Device)
    }

    /// Writes a burnpack. `core` is the replica that this is of. Collective.
    pub(crate) fn export(&self, core: &Core, file: &Path) -> Result<()> {
        self.write(file, |fetch| core.model.write_burnpack(self.comm.catalog(), fetch, file))
    }

    /// Feeds `hash` the whole model's floats. Collective.
    pub(crate) fn hash(&self, hash: &mut Sha256) -> Result<()> {
        for index in 0..self.parts.len() {
            hash.update(self.gather(index)?.into_data().map_err(DdpError::Device)?.as_bytes());
        }
        Ok(self.comm.check()?)
    }

    /// One tensor, whole and in the dtype that the model was built with. Collective.
    fn gather(&self, index: usize) -> Result<AnyTensor, GroupError> {
        let (layout, device) = (self.comm.layout(), &self.comm.catalog().device);
        let entry = &layout.catalog[index];
        let mut flat = match &self.parts[index] {
            Some(part) => part.clone().cast(entry.dtype).flat().to_device(device),
            None => Tensor::empty([0], (device, entry.dtype)),
        };
        if layout.is_divided() && entry.role != Role::Buffer && entry.len() > 0 {
            flat = self.comm.gather(&[index], flat).wait()?;
        }
        Ok(AnyTensor::from(flat).reshape(&entry.shape))
    }

    /// Runs `write` on rank 0, while the others serve the tensors that it asks for. So each tensor has a deadline of
    /// its own, and rank 0 may stop at any. Collective.
    fn write(&self, file: &Path, write: impl FnOnce(Fetch) -> Result<(), String>) -> Result<()> {
        let mut written = Ok(());
        if self.comm.rank() == 0 {
            let model = self.clone();
            written = write(Arc::new(move |index| {
                model.ask(Some(index)).and_then(|_| model.gather(index)).map_err(|error| error.to_string())
            }));
        }
        while let Some(index) = self.ask(None)? {
            self.gather(index)?;
        }
        agree::on_outcome(self.comm.group(), "end of an export", written, |reason| {
            DdpError::checkpoint(file, reason)
        })
    }

    /// What rank 0 wants next.
    fn ask(&self, index: Option<usize>) -> Result<Option<usize>, GroupError> {
        agree::on_first(&self.comm.calls.all, "export", index)
    }
}
