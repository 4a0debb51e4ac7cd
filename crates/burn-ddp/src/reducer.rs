//! Averaged gradients for a loop that keeps its own model and optimizer.

use std::sync::Arc;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn_ddp_allreduce::Group;

use crate::error::Result;
use crate::layout::Layout;
use crate::model::start;
use crate::reduce::{Averager, Intent};
use crate::update::register;
use crate::{DdpConfig, MicroBatch, StepReport};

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
    averager: Averager,
    report: StepReport,
}

impl std::fmt::Debug for Reducer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Reducer({:?}, step {})", self.averager.group, self.report.step)
    }
}

impl Reducer {
    pub(crate) fn new<M: Module>(config: &DdpConfig, group: &Group, model: M) -> Result<(M, Self)> {
        group.set_in_first_step(true);
        let catalog = Arc::new(start::catalog(config, group, &model)?);
        let model = start::broadcast(group, &catalog, model, |_, tensor| tensor)?;
        let seed = start::seed(config, group, &catalog)?;
        let averager =
            Averager::new(config, group, Arc::new(Layout::unsharded(catalog)), None, &model, seed)?;
        let reducer = Self { averager, report: StepReport::default() };
        Ok((reducer.prepare(model), reducer))
    }

    /// Makes `model`'s gradients arrive in time to overlap.
    pub(crate) fn prepare<M: Module>(&self, model: M) -> M {
        self.averager.ladder.attach(model, &self.averager.layout.catalog)
    }

    /// Adds a micro-batch to the next [`backward`](Self::backward), without communicating.
    pub fn accumulate<M: Module>(&mut self, model: &M, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        self.averager.accumulate(model, micro_batch.into())
    }

    /// Runs backward, and returns the clipped mean gradient of every rank's micro-batches. A
    /// skipped step has no gradients, so the optimizer leaves everything as it is. Collective.
    pub fn backward<M: Module>(
        &mut self,
        model: &M,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<GradientsParams> {
        Ok(self.finish(model, micro_batch.into(), Intent::default())?.unwrap_or_default())
    }

    /// For a rank that is out of data: the gradient of the next step that others take, or `None`
    /// once all ranks are here. Collective.
    pub fn join<M: Module>(&mut self, model: &M) -> Result<Option<GradientsParams>> {
        self.finish(model, MicroBatch::empty(), Intent { joining: true, ..Intent::default() })
    }

    /// The report on the last step.
    pub fn report(&self) -> StepReport {
        self.report
    }

    /// Sets `stop` in every rank's report on the next step.
    pub fn request_stop(&mut self) {
        self.averager.stop_requested = true;
    }

    /// Gives `model` rank 0's batch-norm statistics. Call it before evaluating or saving. Collective.
    pub fn broadcast_buffers<M: Module>(&mut self, model: &M) -> Result<()> {
        self.averager.agree_on_buffers(model).map(drop)
    }

    fn finish<M: Module>(
        &mut self,
        model: &M,
        micro_batch: MicroBatch,
        intent: Intent,
    ) -> Result<Option<GradientsParams>> {
        let Some(mut averaged) = self.averager.finish(model, micro_batch, intent)? else { return Ok(None) };
        self.report = averaged.report;
        // The caller has yet to apply this step.
        self.averager.check_drift(model, self.report.step - 1)?;
        // Loading a record changes a model's ids, so they are read anew.
        let ids = crate::model::ids(model);
        let mut gradients = GradientsParams::new();
        for bucket in averaged.buckets.clone() {
            for (index, gradient) in averaged.take_parts(&bucket) {
                register(&mut gradients, ids[index], gradient);
            }
        }
        Ok(Some(gradients))
    }
}
