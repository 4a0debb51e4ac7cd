//! One rank's copy of the model, with its optimizer.

mod alter;
mod any;
mod apply;
mod deferred;
mod ema;
mod export;
mod sightings;
mod state;
pub(crate) mod step;
mod together;

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ModuleMapper};
use burn::tensor::DType;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;

pub(crate) use self::any::AnyReplica;
pub use self::ema::Ema;
use self::sightings::Sightings;
pub(crate) use self::sightings::Version;
pub(crate) use self::step::Guarded;
use self::step::Request;
pub use self::together::Together;
use crate::autodiff::stand_in::{self, Source};
use crate::clock::{self, Activity};
use crate::comm::{Comm, Mesh, start};
use crate::error::Result;
use crate::params::buffers::Snapshot;
use crate::params::walk::Held;
use crate::params::{Catalog, Entry, Layout, Role};
use crate::step::Driver;
use crate::update::{Average, Updater, Weights};
use crate::{DdpConfig, MicroBatch, Optimizer, Sharding, StepReport, data};

/// A model that trains in step with the other ranks' replicas. [`DdpConfig::init`] builds it.
///
/// All ranks must call the methods marked *collective* together. While a replica lives, the first
/// SIGTERM or Ctrl-C sets [`StepReport::stop`], and the second kills the process.
#[doc(alias("DistributedDataParallel", "DDP"))]
pub struct Replica<M: Module> {
    model: Held<M>,
    /// The model with nothing attached to it, and stand-ins for weights. The two share their buffers.
    skeleton: M,
    driver: Driver,
    weights: Weights,
    updater: Updater,
    average: Option<Average>,
    sightings: Sightings,
    /// The last step's report, if it said to stop.
    stopping: Option<StepReport>,
    /// A deferred step's report, from when it is known until it is asked for.
    unread_report: Option<StepReport>,
    guarded: Option<Guarded>,
}

impl<M: Module> std::fmt::Debug for Replica<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Replica({:?}, step {})", self.group(), self.steps())
    }
}

impl DdpConfig {
    /// Checks that all ranks built the same model, and gives them rank 0's weights. Collective.
    ///
    /// `optimizer` is any of Burn's, or a [`FusedOptimizer`](crate::FusedOptimizer).
    pub fn init<M: Module>(
        &self,
        group: &Group,
        model: M,
        optimizer: impl Into<Optimizer>,
    ) -> Result<Replica<M>> {
        self.agree(group)?;
        Replica::new(self, group, model, optimizer.into())
    }
}

impl<M: Module> Replica<M> {
    fn new(config: &DdpConfig, group: &Group, model: M, optimizer: Optimizer) -> Result<Self> {
        let _first_step_timeout = group.extend_timeout();
        let catalog = Arc::new(start::catalog(config, group, &model, Catalog::check_trainable)?);
        let fits =
            if config.sharding == Sharding::Parameters { stand_in::check_model(&catalog) } else { Ok(()) };
        let fits = fits.and_then(|()| optimizer.check_groups(&catalog));
        let sliceable = start::sliceable(group, fits.and_then(|()| optimizer.sliceable(config, &catalog)))?;
        let mesh = Mesh::new(config, group)?;
        let (segment, segments) = mesh.segment();
        let layout = Arc::new(match config.sharding {
            Sharding::None => Layout::unsharded(catalog.clone()),
            _ => Layout::sharded(catalog.clone(), segment, segments, &sliceable),
        });
        let comm = Comm::new(config, mesh, layout.clone());
        let (model, weights) = Weights::adopt(config, &comm, model)?;
        data::train_on(group, model.devices());
        let driver = Driver::new(config, comm, &model, start::seed(config, group, &catalog)?)?;
        if group.rank() == 0
            && config.frees_weights()
            && !catalog.checkpoints()
            && catalog.entries.iter().any(Entry::is_gathered)
        {
            say::warn(
                "on this device Burn keeps a transformer's gathered weights until backward; build the model on `config.device(&group)`",
            );
        }
        let skeleton = weights.skeleton(&model);
        let updater = Updater::new(optimizer, config, &layout);
        let average = config.ema_decay.map(|decay| Average::new(decay, &layout, weights.own_parts()));
        let mut replica = Self {
            model: Held::new(model),
            skeleton,
            driver,
            weights,
            updater,
            average,
            sightings: Sightings::default(),
            stopping: None,
            unread_report: None,
            guarded: None,
        };
        replica.attach();
        Ok(replica)
    }

    /// Gives the weights what their `val()` needs: a way to gather, or a depth hint.
    fn attach(&mut self) {
        let driver = &self.driver;
        let catalog = &self.driver.layout().catalog;
        self.model.change(|model| match driver.comm().gatherer() {
            Some(gatherer) => {
                let source: Arc<dyn Source> = Arc::new(gatherer.clone());
                stand_in::attach(model, catalog, &source, driver.hints(), driver.config().keep_gathered)
            }
            None => driver.hints().attach(model, catalog),
        });
    }

    /// The model, for computing a loss. For a copy to keep, take [`whole_model`](Self::whole_model).
    ///
    /// Under [`Sharding::Parameters`] its forward passes communicate, so follow each with
    /// [`accumulate`](Self::accumulate) or [`step`](Self::step), and use
    /// [`evaluate`](Self::evaluate) for the rest.
    pub fn model(&self) -> &M {
        self.model.get()
    }

    /// The group that it trains in.
    pub fn group(&self) -> &Group {
        self.driver.comm().group()
    }

    /// The number of steps so far, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.driver.steps()
    }

    /// The dtype that the model computes in, which its inputs must have.
    pub fn dtype(&self) -> DType {
        let catalog = &self.layout().catalog;
        let first = catalog.with_role(Role::Trainable).next().expect("start-up checked that one trains");
        self.driver.config().precision.of(catalog[first].dtype)
    }

    /// Runs backward, and keeps the gradient for the next [`step`](Self::step).
    ///
    /// It does not communicate, unless gradients are sharded. Ranks need not make equally many calls.
    #[doc(alias("no_sync"))]
    pub fn accumulate(&mut self, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        step::accumulate(&mut [self as &mut dyn AnyReplica], micro_batch.into())
    }

    /// Runs backward, averages all ranks' micro-batches, and updates the weights. Collective.
    pub fn step(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<StepReport> {
        self.take_step(micro_batch.into(), Request::Step(vec![lr.into()], None))
    }

    /// A [`step`](Self::step) in which `gradients` may change each averaged gradient before it is clipped.
    /// Collective.
    ///
    /// The mapper sees them as it would weights in [`change_weights`](Self::change_weights), without those
    /// that no rank had. It is not called in a step that is skipped.
    pub fn step_with(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        micro_batch: impl Into<MicroBatch>,
        gradients: &mut impl ModuleMapper,
    ) -> Result<StepReport> {
        self.take_step(micro_batch.into(), Request::Step(vec![lr.into()], Some(gradients)))
    }

    /// For ranks with unequal numbers of batches: takes part with no samples in the steps that
    /// others still have, and returns once all are here, or once a step has said to stop. `lr` is
    /// called once for each such step, and the last one's report is returned. Collective.
    pub fn join<L: Into<ModuleLearningRate>>(
        &mut self,
        mut lr: impl FnMut() -> L,
    ) -> Result<Option<StepReport>> {
        self.catch_up()?;
        let mut last = self.stopping;
        while let Some(report) = self.join_step(&mut lr)? {
            last = Some(report);
        }
        Ok(last)
    }

    /// One step of [`join`](Self::join), for a loop that has more to do after each, such as saving or
    /// averaging a metric. `None` means that `join` would return, and `lr` is then not called. Collective.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::SgdConfig};
    /// # let group = burn_ddp::GroupConfig::new().init()?;
    /// # let model = LinearConfig::new(4, 1).init(&group.device().autodiff());
    /// # let mut replica = burn_ddp::DdpConfig::new().init(&group, model, SgdConfig::new().init())?;
    /// while let Some(report) = replica.join_step(|| 0.1)? {
    ///     // The calls that the other ranks make after their step, with no samples.
    ///     println!("step {}: loss {}", report.step, group.mean(0.0, 0)?);
    /// }
    /// # Ok::<(), burn_ddp::DdpError>(())
    /// ```
    pub fn join_step<L: Into<ModuleLearningRate>>(
        &mut self,
        lr: impl FnOnce() -> L,
    ) -> Result<Option<StepReport>> {
        let request = Request::Join(Box::new(|| vec![lr().into()]));
        let reports = step::step(&mut [&mut *self as &mut dyn AnyReplica], MicroBatch::empty(), request)?;
        let Some(report) = reports.first() else { return Ok(None) };
        Ok(Some(self.wait_for_deferred()?.unwrap_or(*report)))
    }

    /// Sets `stop` in every rank's report on the next step, or on the one after if that is deferred.
    pub fn request_stop(&mut self) {
        self.driver.request_stop();
    }

    /// Calls `run` with the model in inference mode and with rank 0's buffers. Collective.
    ///
    /// Ranks may run different numbers of batches. Combine their metrics after this returns. Its
    /// random numbers are its own, so evaluating does not change training.
    pub fn evaluate<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        self.sightings.note_evaluation(self.steps(), Version::Live);
        self.run_in_inference(run)
    }

    fn run_in_inference<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        clock::during(&self.group().clone(), Activity::Aside, || {
            self.agree_on_buffers()?;
            self.driver.evaluate(|| run(&self.model.get().valid()))
        })
    }

    /// The tensor bytes that this rank has received from those that hold copies of its shard.
    #[doc(hidden)]
    pub fn bytes_across_copies(&self) -> u64 {
        self.driver.comm().bytes_across_copies()
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        self.driver.layout()
    }

    /// Whether a forward pass has to gather weights.
    #[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
    pub(crate) fn gathers_weights(&self) -> bool {
        self.driver.comm().gatherer().is_some()
    }

    pub(crate) fn serve_pending_gathers(&self) -> Result<()> {
        Ok(self.driver.comm().serve_pending_gathers()?)
    }

    pub(crate) fn agree_on_buffers(&mut self) -> Result<Snapshot> {
        self.catch_up()?;
        self.driver.agree_on_buffers(self.model.get())
    }

    /// For a request other than to join, which always gets a step.
    fn take_step(&mut self, micro_batch: MicroBatch, request: Request) -> Result<StepReport> {
        Ok(step::step(&mut [self as &mut dyn AnyReplica], micro_batch, request)?[0])
    }

    /// Gives the model all the weights anew.
    fn install_weights(&mut self) -> Result<()> {
        let buckets = self.weights.with_frozen(self.driver.plan());
        self.weights.update(&mut self.model, &self.skeleton, &buckets, |_, _| Ok(()))
    }

    /// Once it is known which parameters the last step updated. That is none if it was skipped.
    fn count_update(&mut self, updated: &[bool]) {
        self.updater.count(updated);
        if let Some(average) = self.average.as_mut().filter(|_| updated.contains(&true)) {
            average.follow(self.weights.own_parts());
        }
    }
}
