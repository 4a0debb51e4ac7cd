//! The only way to a replica's state. Whatever changes that state, or saves it, first confirms the last step.

use burn::module::Module;

use super::core::Core;
use crate::checkpoint::Call;
use crate::error::Result;
use crate::step::Driver;

/// A model that trains in step with the other ranks' replicas. [`DdpConfig::init`](crate::DdpConfig::init) builds it.
///
/// All ranks must call the methods marked *collective* together. While a replica lives, the first
/// SIGTERM or Ctrl-C sets [`StepReport::stop`](crate::StepReport::stop), and the second kills the process.
#[doc(alias("DistributedDataParallel", "DDP"))]
pub struct Replica<M: Module> {
    core: Core<M>,
}

impl<M: Module> Replica<M> {
    pub(super) fn new(core: Core<M>) -> Self {
        Self { core }
    }

    /// Waits for the last step if that was deferred, and keeps its report for the program.
    pub(super) fn confirmed(&mut self) -> Result<&mut Core<M>> {
        let core = &mut self.core;
        core.unread_report = core.wait_for_deferred()?.or(core.unread_report);
        core.pass_boundary(Call::Other);
        Ok(core)
    }
}

/// What may be used while a step is unconfirmed.
impl<M: Module> Replica<M> {
    /// The model, for computing a loss. For a copy to keep, take [`whole_model`](Self::whole_model).
    ///
    /// Under [`Sharding::Parameters`](crate::Sharding::Parameters) its forward passes communicate, so follow each with
    /// [`accumulate`](Self::accumulate) or [`step`](Self::step), and use
    /// [`evaluate`](Self::evaluate) for the rest.
    pub fn model(&self) -> &M {
        self.core.model.get()
    }

    /// Sets `stop` in every rank's report on the next step, or on the one after if that is deferred.
    pub fn request_stop(&mut self) {
        self.core.driver.request_stop();
    }

    /// Tells a run that the loop is done with its last step, even if confirming that step then finds a fault.
    pub(super) fn note_next_step(&self) {
        self.core.note_next_step();
    }

    pub(super) fn driver(&self) -> &Driver {
        &self.core.driver
    }

    /// Whether its last step said to stop.
    pub(super) fn is_stopping(&self) -> bool {
        self.core.stopping.is_some()
    }
}
