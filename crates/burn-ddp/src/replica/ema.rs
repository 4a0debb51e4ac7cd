//! Using the average of the weights in the place of the weights.

use std::path::Path;

use burn::module::Module;

use super::Replica;
use super::sightings::Version;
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
        if self.average.is_none() {
            return Err(DdpError::Config("the replica keeps no average: set `with_ema_decay`".into()));
        }
        Ok(Ema(self))
    }
}

impl<M: Module> Ema<'_, M> {
    /// [`Replica::evaluate`]. A [score](crate::Run::score) that follows is the average's.
    pub fn evaluate<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        self.0.sightings.note_evaluation(self.0.steps(), Version::Average);
        self.swapped_in(|replica| replica.run_in_inference(run))
    }

    /// [`Replica::whole_model`].
    pub fn whole_model(&mut self) -> Result<M> {
        self.0.sightings.note_copy(self.0.steps(), Version::Average);
        self.swapped_in(Replica::copy_whole)
    }

    /// [`Replica::export`].
    pub fn export(&mut self, file: impl AsRef<Path>) -> Result<()> {
        self.swapped_in(|replica| replica.export(file))
    }

    /// [`Replica::export_safetensors`].
    pub fn export_safetensors(&mut self, config: &SafetensorsConfig, file: impl AsRef<Path>) -> Result<()> {
        self.swapped_in(|replica| replica.export_safetensors(config, file))
    }

    fn swapped_in<T>(&mut self, work: impl FnOnce(&mut Replica<M>) -> Result<T>) -> Result<T> {
        let replica = &mut *self.0;
        replica.catch_up()?;
        replica.serve_pending_gathers()?;
        replica.group().merge("use of the average", &())?;
        let average = replica.average.as_ref().expect("`ema` checked that there is one");
        let mark = replica.mark(None);
        let live = replica.weights.stand_aside(average.parts());
        let result = replica.install_weights().and_then(|()| work(replica));
        replica.weights.come_back(live);
        replica.mark(mark);
        let restored = replica.install_weights();
        result.and_then(|result| restored.map(|()| result))
    }
}
