//! Using the average of the weights in the place of the weights.

use std::path::Path;

use burn::module::Module;

use super::sightings::Version;
use super::{Core, Replica};
use crate::error::Result;
use crate::{DdpError, SafetensorsConfig};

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

impl<M: Module> Replica<M> {
    /// The average that [`with_ema_decay`](crate::DdpConfig::with_ema_decay) asked for.
    pub fn ema(&mut self) -> Result<Ema<'_, M>> {
        if self.driver().config().ema_decay.is_none() {
            return Err(DdpError::Config("the replica keeps no average: set `with_ema_decay`".into()));
        }
        Ok(Ema(self))
    }
}

impl<M: Module> Ema<'_, M> {
    /// [`Replica::evaluate`]. A [score](crate::Run::score) that follows is the average's.
    pub fn evaluate<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        let core = self.0.confirmed()?;
        core.sightings.note_evaluation(core.driver.steps(), Version::Average);
        core.with_average(|core| core.run_in_inference(run))
    }

    /// [`Replica::whole_model`].
    pub fn whole_model(&mut self) -> Result<M> {
        let core = self.0.confirmed()?;
        core.sightings.note_copy(core.driver.steps(), Version::Average);
        core.with_average(Core::copy_whole)
    }

    /// [`Replica::export`].
    pub fn export(&mut self, file: impl AsRef<Path>) -> Result<()> {
        self.0.confirmed()?.with_average(|core| core.export(file.as_ref()))
    }

    /// [`Replica::export_safetensors`].
    pub fn export_safetensors(&mut self, config: &SafetensorsConfig, file: impl AsRef<Path>) -> Result<()> {
        self.0.confirmed()?.with_average(|core| core.export_safetensors(config, file.as_ref()))
    }
}

impl<M: Module> Core<M> {
    /// Runs `work` with the average in the place of the weights. Collective.
    pub(super) fn with_average<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.driver.comm().job().meet("use of the average")?;
        let average = self.average.as_ref().expect("`ema` checked that there is one");
        let mark = self.mark(None);
        let live = self.weights.stand_aside(average.parts());
        let result = self.install_weights().and_then(|()| work(self));
        self.weights.come_back(live);
        self.mark(mark);
        let restored = self.install_weights();
        result.and_then(|result| restored.map(|()| result))
    }
}
