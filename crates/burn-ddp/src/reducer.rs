//! Averaged gradients for a loop that keeps its own model and optimizer.

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::GradientsParams;
use burn_ddp_allreduce::Group;
use burn_ddp_common::require;
use burn_ddp_kernels::{AnyTensor, has_cube_kernels};
use burn_ddp_launch::internal::say;

use crate::comm::{Comm, Mesh, drift, start};
use crate::error::Result;
use crate::job::Job;
use crate::params::walk::AnyModel;
use crate::params::{self, Catalog, Layout};
use crate::replica::step::{self, Committed, Guarded, Request, Stepper};
use crate::step::Driver;
use crate::step::together::Member;
use crate::update::{Gradients, register};
use crate::{DdpConfig, DdpError, MicroBatch, Precision, Sharding, StepReport};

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
    /// Whether the ranks' optimizers have been seen to round differently. All ranks then take rank 0's weights.
    follows_first_rank: bool,
    /// Those weights and their step, while the next update is to be measured against them.
    measured_from: Option<(u64, Vec<AnyTensor>)>,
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
        let _first_step_timeout = group.extend_timeout();
        let catalog = Arc::new(start::catalog(config, group, &model, Catalog::check_trainable)?);
        if catalog.is_mixed {
            return Err(DdpError::Config(
                "the ranks' devices differ, so their own optimizers would round differently and their weights would \
                 drift apart: train with `DdpConfig::init`, which keeps them equal"
                    .into(),
            ));
        }
        let model = start::broadcast(group, &catalog, model, |_, tensor| tensor)?;
        Job::of(group).train_on(model.devices());
        let seed = start::seed(config, group, &catalog)?;
        let comm = Comm::new(config, Mesh::new(config, group)?, Arc::new(Layout::unsharded(catalog)));
        let reducer = Self {
            driver: Driver::new(config, comm, &model, seed)?,
            report: StepReport::default(),
            follows_first_rank: false,
            measured_from: None,
        };
        Ok((reducer.prepare(model), reducer))
    }

    /// Makes `model`'s gradients arrive in time to overlap.
    pub(crate) fn prepare<M: Module>(&self, model: M) -> M {
        self.driver.hints().attach(model, &self.driver.layout().catalog)
    }

    /// Adds a micro-batch to the next [`backward`](Self::backward), without communicating.
    pub fn accumulate<M: Module>(&mut self, model: &M, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        step::accumulate(&mut [&mut Reducing { reducer: self, model, gradients: None }], micro_batch.into())
    }

    /// Runs backward, and returns the clipped mean gradient of every rank's micro-batches. A
    /// skipped step has no gradients, so the optimizer leaves everything as it is. Collective.
    pub fn backward<M: Module>(
        &mut self,
        model: &M,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<GradientsParams> {
        Ok(self.finish(model, micro_batch.into(), Request::Step(Vec::new(), None))?.unwrap_or_default())
    }

    /// For a rank that is out of data: the gradient of the next step that others take, or `None`
    /// once all ranks are here. Collective.
    pub fn join<M: Module>(&mut self, model: &M) -> Result<Option<GradientsParams>> {
        self.finish(model, MicroBatch::empty(), Request::Join(Box::new(Vec::new)))
    }

    /// The report on the last step.
    pub fn report(&self) -> StepReport {
        self.report
    }

    /// Sets `stop` in every rank's report on the next step.
    pub fn request_stop(&mut self) {
        self.driver.request_stop();
    }

    /// Gives `model` rank 0's batch-norm statistics, and on GPUs its weights. Call it before evaluating or saving. Collective.
    pub fn broadcast_buffers<M: Module>(&mut self, model: &M) -> Result<()> {
        self.driver.agree_on_buffers(model)?;
        if self.may_round_by_rank() { self.keep_weights_equal(model, self.report.step, true) } else { Ok(()) }
    }

    /// Each GPU tunes Burn's kernels for itself. So an optimizer that sums over a tensor, as Muon and Adafactor do, can
    /// round differently on each.
    fn may_round_by_rank(&self) -> bool {
        self.driver.comm().group().world_size() > 1 && has_cube_kernels(&self.driver.layout().catalog.device)
    }

    /// `applied` is the number of updates that `model` has had.
    fn keep_weights_equal(&mut self, model: &dyn AnyModel, applied: u64, must_look: bool) -> Result<()> {
        let comm = self.driver.comm();
        let group = comm.group();
        let catalog = &self.driver.layout().catalog;
        let values = model.values();
        if self.follows_first_rank {
            // A wrong rate, or a rank that takes no step, must not pass for rounding.
            if let Some((_, before)) = self.measured_from.take_if(|(step, _)| *step < applied)
                && !drift::is_rounding(group, catalog, &before, &values)?
            {
                return comm.check_drift(model, applied);
            }
            drift::follow_first_rank(group, catalog, &values)?;
            if self.driver.is_drift_check_due(applied + 1) {
                self.measured_from = Some((applied, values));
            }
            return self.driver.check_drift(model, applied);
        }
        let checked = if must_look {
            comm.check_drift(model, applied)
        } else {
            self.driver.check_drift(model, applied)
        };
        let Err(DdpError::Drift { rank, path, .. }) = checked else { return checked };
        drift::follow_first_rank(group, catalog, &values)?;
        // A frozen weight may differ too, which no rounding explains.
        comm.check_drift(model, applied)?;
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
        request: Request,
    ) -> Result<Option<GradientsParams>> {
        let mut reducing = Reducing { reducer: self, model, gradients: None };
        if step::step(&mut [&mut reducing], micro_batch, request)?.is_empty() {
            return Ok(None);
        }
        let gradients = reducing.gradients;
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

/// A reducer during one call. Its update only keeps the gradients, for the caller's optimizer.
struct Reducing<'a> {
    reducer: &'a mut Reducer,
    model: &'a dyn AnyModel,
    gradients: Option<Gradients>,
}

impl Stepper for Reducing<'_> {
    fn driver(&self) -> &Driver {
        &self.reducer.driver
    }

    fn member(&mut self) -> Member<'_> {
        (self.model, &mut self.reducer.driver)
    }

    /// The caller's loop reads the report, and decides when to leave.
    fn is_stopping(&self) -> bool {
        false
    }

    fn has_fused_optimizer(&self) -> bool {
        false
    }

    fn guarded(&self) -> Option<&Guarded> {
        None
    }

    fn update(
        &mut self,
        _: Option<&ModuleLearningRate>,
        (report, gradients): Committed,
        _: bool,
    ) -> Result<StepReport> {
        self.reducer.report = report;
        self.gradients = gradients;
        // The caller has yet to apply this step.
        let applied = report.step - 1;
        if self.reducer.may_round_by_rank() {
            // The first update usually shows it. An element-wise optimizer never does, and so costs no broadcast.
            self.reducer.keep_weights_equal(self.model, applied, applied == 1)?;
        } else {
            self.reducer.driver.check_drift(self.model, applied)?;
        }
        Ok(report)
    }
}
