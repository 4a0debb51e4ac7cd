//! Averaged gradients for a loop that keeps its own model and optimizer.

use std::sync::Arc;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn_ddp_allreduce::Group;
use burn_ddp_config::require;

use crate::comm::{Comm, Mesh, start};
use crate::error::Result;
use crate::params::{self, Catalog, Layout};
use crate::step::{Driver, Intent};
use crate::update::register;
use crate::{DdpConfig, DdpError, MicroBatch, Precision, Sharding, StepReport, data};

/// A drop-in for `GradientsParams::from_grads(loss.backward(), &model)` that averages over ranks.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::SgdConfig, tensor::Tensor};
/// # use burn_ddp::{DdpConfig, GroupConfig};
/// let group = GroupConfig::new().init()?;
/// let device = group.device().autodiff();
/// let (mut model, mut reducer) = DdpConfig::new().init_reducer(&group, LinearConfig::new(4, 1).init(&device))?;
/// let mut optimizer = SgdConfig::new().init();
///
/// let loss = model.forward(Tensor::<2>::ones([8, 4], &device)).square().mean();
/// let gradients = reducer.backward(&model, loss)?;
/// model = optimizer.step(0.1, model, gradients);
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
pub struct Reducer {
    driver: Driver,
    report: StepReport,
}

impl std::fmt::Debug for Reducer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Reducer({:?}, step {})", self.driver.comm().group(), self.report.step)
    }
}

impl DdpConfig {
    /// Like [`init`](Self::init), for a loop that keeps its own model and optimizer. Collective.
    pub fn init_reducer<M: Module>(&self, group: &Group, model: M) -> Result<(M, Reducer)> {
        let need = "left unset for a reducer, which does not hold the weights: use `init`";
        require(self.sharding == Sharding::None, "sharding", self.sharding, need)
            .and(require(self.precision == Precision::Full, "precision", self.precision, need))
            .and(require(self.ema_decay.is_none(), "ema_decay", self.ema_decay, need))
            .map_err(DdpError::Config)?;
        self.agree(group)?;
        Reducer::new(self, group, model)
    }
}

impl Reducer {
    fn new<M: Module>(config: &DdpConfig, group: &Group, model: M) -> Result<(M, Self)> {
        let _patience = group.be_patient();
        let catalog = Arc::new(start::catalog(config, group, &model, Catalog::check_trainable)?);
        let model = start::broadcast(group, &catalog, model, |_, tensor| tensor)?;
        data::train_on(group, model.devices());
        let seed = start::seed(config, group, &catalog)?;
        let comm = Comm::new(config, Mesh::new(config, group)?, Arc::new(Layout::unsharded(catalog)));
        let reducer =
            Self { driver: Driver::new(config, comm, &model, seed)?, report: StepReport::default() };
        Ok((reducer.prepare(model), reducer))
    }

    /// Makes `model`'s gradients arrive in time to overlap.
    pub(crate) fn prepare<M: Module>(&self, model: M) -> M {
        self.driver.hints().attach(model, &self.driver.layout().catalog)
    }

    /// Adds a micro-batch to the next [`backward`](Self::backward), without communicating.
    pub fn accumulate<M: Module>(&mut self, model: &M, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        let micro_batch = self.driver.admit(model, micro_batch.into())?;
        self.driver.accumulate(micro_batch).map(drop)
    }

    /// Runs backward, and returns the clipped mean gradient of every rank's micro-batches. A
    /// skipped step has no gradients, so the optimizer leaves everything as it is. Collective.
    pub fn backward<M: Module>(
        &mut self,
        model: &M,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<GradientsParams> {
        Ok(self.finish(model, micro_batch.into(), Intent::to_step(None))?.unwrap_or_default())
    }

    /// For a rank that is out of data: the gradient of the next step that others take, or `None`
    /// once all ranks are here. Collective.
    pub fn join<M: Module>(&mut self, model: &M) -> Result<Option<GradientsParams>> {
        self.finish(model, MicroBatch::empty(), Intent::to_join())
    }

    /// The report on the last step.
    pub fn report(&self) -> StepReport {
        self.report
    }

    /// Sets `stop` in every rank's report on the next step.
    pub fn request_stop(&mut self) {
        self.driver.request_stop();
    }

    /// Gives `model` rank 0's batch-norm statistics. Call it before evaluating or saving. Collective.
    pub fn broadcast_buffers<M: Module>(&mut self, model: &M) -> Result<()> {
        self.driver.agree_on_buffers(model).map(drop)
    }

    fn finish<M: Module>(
        &mut self,
        model: &M,
        micro_batch: MicroBatch,
        intent: Intent,
    ) -> Result<Option<GradientsParams>> {
        let micro_batch = self.driver.admit(model, micro_batch)?;
        let Some(averaged) = self.driver.average(micro_batch, intent, None)? else { return Ok(None) };
        let (report, gradients) = self.driver.commit(model, averaged)?;
        self.report = report;
        // The caller has yet to apply this step.
        self.driver.check_drift(model, report.step - 1)?;
        let mut params = GradientsParams::new();
        let Some(mut gradients) = gradients else { return Ok(Some(params)) };
        // Loading a record changes a model's ids, so they are read anew.
        let ids = params::ids(model);
        for bucket in &gradients.plan.clone().buckets {
            for (index, gradient) in gradients.take_parts(bucket) {
                register(&mut params, ids[index], gradient);
            }
        }
        Ok(Some(params))
    }
}
