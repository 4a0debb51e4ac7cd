//! Lets the survivors of a fault save the last step that completed.

use std::sync::{Arc, Mutex};

use burn_ddp_launch::internal::lock;

use super::Run;
use crate::checkpoint::OwnExtras;
use crate::error::Result;
use crate::replica::Guarded;
use crate::{DdpError, Resumable, Together};

impl Run {
    /// Comes just before a step, once the loader and the schedule have moved on to it. If a rank is then lost, the
    /// others save the last step that completed as they drop their replicas. Collective.
    ///
    /// That needs a second copy of every shard: no sharding, or a [shard size](crate::DdpConfig::with_shard_size)
    /// below the world size. Without one, or without a folder, this does nothing. `extras` must stay as they are
    /// until [`end_step`](Self::end_step). A guarded step is never deferred.
    ///
    /// ```
    /// # use burn::{lr_scheduler::{LrScheduler, constant::ConstantLr}, nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
    /// # let group = burn_ddp::GroupConfig::new().init()?;
    /// # let device = group.device().autodiff();
    /// # let mut replica = burn_ddp::DdpConfig::new().init(&group, LinearConfig::new(4, 1).init(&device), SgdConfig::new().init())?;
    /// # let (folder, mut schedule) = (tempfile::tempdir().unwrap(), ConstantLr::new(0.1));
    /// # let mut run = burn_ddp::RunConfig::new(folder.path()).init(&mut replica, &mut [&mut schedule])?;
    /// # let loss = replica.model().forward(Tensor::<2>::ones([8, 4], &device)).mean();
    /// let lr = schedule.step();
    /// run.guard_step(&mut replica, &[&schedule])?;
    /// replica.step(lr, loss)?;
    /// run.end_step(&mut replica, &[&schedule])?;
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn guard_step<'a>(
        &mut self,
        replicas: impl Into<Together<'a>>,
        extras: &[&dyn Resumable],
    ) -> Result<()> {
        let replicas = &mut self.accept(replicas)?;
        if let (None, Some(checkpoints), true) = (&self.guard, &self.checkpoints, self.config.rescue) {
            let guard = self.guard.insert(Arc::new(Mutex::new(checkpoints.guard(replicas)?)));
            for (position, replica) in replicas.0.iter_mut().enumerate() {
                replica.set_guard(Some(Guarded { guard: guard.clone(), position }));
            }
        }
        self.guard.as_ref().map_or(Ok(()), |guard| lock(guard).arm(|| self.own_extras(extras)))
    }

    pub(super) fn check_guarded_extras(&self, step: u64, extras: &[&dyn Resumable]) -> Result<()> {
        self.guard.as_ref().map_or(Ok(()), |guard| lock(guard).check_extras(step, || self.own_extras(extras)))
    }

    fn own_extras(&self, extras: &[&dyn Resumable]) -> Result<OwnExtras> {
        let fail = |reason| DdpError::checkpoint(self.config.folder.clone().unwrap_or_default(), reason);
        OwnExtras::save(self.group.rank(), extras).map_err(fail)
    }
}
