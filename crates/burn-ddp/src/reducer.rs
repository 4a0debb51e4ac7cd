//! Averaged gradients for a loop that keeps its own model and optimizer.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn_ddp_allreduce::Group;
use burn_ddp_kernels::{AnyTensor, has_cube_kernels};
use burn_ddp_launch::internal::say;

use crate::comm::{drift, start};
use crate::error::Result;
use crate::params;
use crate::params::walk::AnyModel;
use crate::step::{Committed, Driver, Request};
use crate::strategy::UpdatedBy;
use crate::update::register;
use crate::{DdpConfig, DdpError, MicroBatch, StepReport};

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
#[derive(derive_more::Debug)]
#[debug("Reducer({:?}, step {})", self.driver.comm.group(), self.report.step)]
pub struct Reducer {
    driver: Driver,
    report: StepReport,
    /// Whether the ranks' optimizers have been seen to round differently. All ranks then take rank 0's weights.
    follows_first_rank: bool,
    /// Those weights and their step, while the next update is to be measured against them.
    measured_from: Option<(u64, Vec<AnyTensor>)>,
}

impl DdpConfig {
    /// Like [`init`](Self::init), for a loop that keeps its own model and optimizer. Collective.
    pub fn init_reducer<M: Module>(&self, group: &Group, model: M) -> Result<(M, Reducer)> {
        let (comm, timeout) = start::connect(self, group, &model, UpdatedBy::Program, |_, _| Ok(Vec::new()))?;
        let model = start::broadcast(group, comm.catalog(), model, |_, tensor| tensor)?;
        let driver = Driver::new(comm, timeout, &model)?;
        let reducer =
            Reducer { driver, report: StepReport::default(), follows_first_rank: false, measured_from: None };
        Ok((reducer.prepare(model), reducer))
    }
}

impl Reducer {
    /// Makes `model`'s gradients arrive in time to overlap.
    pub(crate) fn prepare<M: Module>(&self, model: M) -> M {
        self.driver.hints.attach(model, self.driver.comm.catalog())
    }

    /// Adds a micro-batch to the next [`backward`](Self::backward), without communicating.
    pub fn accumulate<M: Module>(&mut self, model: &M, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        self.driver.accumulate(self.driver.admit(model, micro_batch.into())?).map(drop)
    }

    /// Runs backward, and returns the clipped mean gradient of every rank's micro-batches. A
    /// skipped step has no gradients, so the optimizer leaves everything as it is. Collective.
    pub fn backward<M: Module>(
        &mut self,
        model: &M,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<GradientsParams> {
        Ok(self.finish(model, micro_batch.into(), false)?.unwrap_or_default())
    }

    /// For a rank that is out of data: the gradient of the next step that others take, or `None`
    /// once all ranks are here. Collective.
    pub fn join<M: Module>(&mut self, model: &M) -> Result<Option<GradientsParams>> {
        self.finish(model, MicroBatch::empty(), true)
    }

    /// The report on the last step.
    pub fn report(&self) -> StepReport {
        self.report
    }

    /// Sets `stop` in every rank's report on the next step.
    pub fn request_stop(&mut self) {
        self.driver.stop.is_requested = true;
    }

    /// Gives `model` rank 0's batch-norm statistics, and on GPUs its weights. Call it before evaluating or saving. Collective.
    pub fn broadcast_buffers<M: Module>(&mut self, model: &M) -> Result<()> {
        self.driver.agree_on_buffers(model)?;
        if self.may_round_by_rank() { self.keep_weights_equal(model, self.report.step, true) } else { Ok(()) }
    }

    /// Each GPU tunes Burn's kernels for itself. So an optimizer that sums over a tensor, as Muon and Adafactor do, can
    /// round differently on each.
    fn may_round_by_rank(&self) -> bool {
        self.driver.comm.group().world_size() > 1 && has_cube_kernels(&self.driver.comm.catalog().device)
    }

    /// `applied` is the number of updates that `model` has had.
    fn keep_weights_equal(&mut self, model: &dyn AnyModel, applied: u64, must_look: bool) -> Result<()> {
        let comm = &self.driver.comm;
        let group = comm.group();
        let catalog = self.driver.comm.catalog();
        let values = model.values();
        let is_due = self.driver.is_drift_check_due(applied);
        let check = |is_wanted| if is_wanted { drift::check(comm, model, applied) } else { Ok(()) };
        if self.follows_first_rank {
            // A wrong rate, or a rank that takes no step, must not pass for rounding.
            if let Some((_, before)) = self.measured_from.take_if(|(step, _)| *step < applied)
                && !drift::is_rounding(group, catalog, &before, &values)?
            {
                return check(true);
            }
            drift::follow_first_rank(group, catalog, &values)?;
            if self.driver.is_drift_check_due(applied + 1) {
                self.measured_from = Some((applied, values));
            }
            return check(is_due);
        }
        let checked = check(must_look || is_due);
        let Err(DdpError::Drift { rank, path, .. }) = checked else { return checked };
        drift::follow_first_rank(group, catalog, &values)?;
        // A frozen weight may differ too, which no rounding explains.
        check(true)?;
        say::warn_for_job(format!(
            "the optimizer has left `{path}` on rank {rank} different from rank 0's, as a sum on a GPU can. All ranks \
             now take rank 0's weights in each step"
        ));
        self.follows_first_rank = true;
        self.measured_from = Some((applied, values));
        Ok(())
    }

    fn finish<M: Module>(
        &mut self,
        model: &M,
        micro_batch: MicroBatch,
        is_joining: bool,
    ) -> Result<Option<GradientsParams>> {
        let micro_batch = self.driver.admit(model, micro_batch)?;
        let request = Request { is_joining, ..Request::default() };
        let Some(averaged) = self.driver.average(micro_batch, request)? else { return Ok(None) };
        let Committed { report, gradients, .. } = self.driver.commit(model, averaged)?;
        self.report = report;
        // The caller has yet to apply this step.
        let applied = report.step - 1;
        if self.may_round_by_rank() {
            // The first update usually shows it. An element-wise optimizer never does, and so costs no broadcast.
            self.keep_weights_equal(model, applied, applied == 1)?;
        } else if self.driver.is_drift_check_due(applied) {
            drift::check(&self.driver.comm, model, applied)?;
        }

        let mut params = GradientsParams::new();
        let Some(mut gradients) = gradients else { return Ok(Some(params)) };
        // Loading a record changes a model's ids, so they are read anew.
        let ids = params::ids(model);
        for bucket in &gradients.plan.clone().buckets {
            gradients.clip(bucket);
            for (index, gradient) in gradients.take_clipped(bucket) {
                register(&mut params, ids[index], gradient);
            }
        }
        Ok(Some(params))
    }
}
