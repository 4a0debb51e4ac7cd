//! One rank's copy of the model, with its optimizer.

use std::path::Path;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::tensor::DType;
use burn_ddp_allreduce::Group;

use crate::error::Result;
use crate::layout::Layout;
use crate::model::walk::{self, Install};
use crate::model::{Role, start};
use crate::reduce::{Averaged, Averager, Bucket, Intent};
use crate::update::Updater;
use crate::weights::Weights;
use crate::{DdpConfig, DdpError, MicroBatch, Optimizer, Sharding, StepReport, agree, shard};

/// A model that trains in step with the other ranks' replicas. [`DdpConfig::init`] builds it.
///
/// All ranks must call the methods marked *collective* together. While a replica lives, the first
/// SIGTERM or Ctrl-C sets [`StepReport::stop`], and the second kills the process.
pub struct Replica<M: Module> {
    /// `None` only while a method has taken it to change it.
    model: Option<M>,
    /// The model with nothing attached to it, and stand-ins for weights. The two share their buffers.
    pub(crate) skeleton: M,
    pub(crate) averager: Averager,
    pub(crate) weights: Weights,
    pub(crate) updater: Updater,
    /// The last step's report, if it said to stop.
    stopping: Option<StepReport>,
}

impl<M: Module> std::fmt::Debug for Replica<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Replica({:?}, step {})", self.group(), self.steps())
    }
}

impl<M: Module> Replica<M> {
    pub(crate) fn new(config: &DdpConfig, group: &Group, model: M, optimizer: Optimizer) -> Result<Self> {
        group.set_in_first_step(true);
        let catalog = Arc::new(start::catalog(config, group, &model)?);
        let fits =
            if config.sharding == Sharding::Parameters { shard::check_model(&catalog) } else { Ok(()) };
        let sliceable = fits.and_then(|()| optimizer.sliceable(config, &catalog));
        let answers = agree::on_outcome(group, "optimizer check", sliceable, DdpError::Model)?;
        let sliceable: Vec<_> =
            (0..catalog.len()).map(|index| answers.iter().all(|answer| answer[index])).collect();
        let layout = Arc::new(match config.sharding {
            Sharding::None => Layout::unsharded(catalog.clone()),
            _ => Layout::sharded(catalog.clone(), group.rank(), group.world_size(), &sliceable),
        });
        let (model, weights) = Weights::adopt(config, group, &layout, model)?;
        let skeleton = weights.skeleton(&model);
        let seed = start::seed(config, group, &catalog)?;
        let averager = Averager::new(config, group, layout.clone(), weights.gatherer.clone(), &model, seed)?;
        let model = match &weights.gatherer {
            Some(gatherer) => {
                shard::attach(model, &catalog, gatherer, &averager.ladder, config.keep_gathered)
            }
            None => averager.ladder.attach(model, &catalog),
        };
        if group.rank() == 0 && config.frees_weights() && !catalog.checkpoints() {
            eprintln!(
                "burn-ddp: on this device Burn keeps a transformer's gathered weights until backward; build the model on `config.device(&group)`"
            );
        }
        Ok(Self {
            model: Some(model),
            skeleton,
            averager,
            weights,
            updater: Updater::new(optimizer, &layout),
            stopping: None,
        })
    }

    /// The model, for computing a loss. Do not keep a clone across a step: it would be stale.
    ///
    /// Under [`Sharding::Parameters`] its forward passes communicate, so follow each with
    /// [`accumulate`](Self::accumulate) or [`step`](Self::step), and use
    /// [`evaluate`](Self::evaluate) for the rest.
    pub fn model(&self) -> &M {
        self.model.as_ref().expect("an earlier step panicked")
    }

    /// The group that it trains in.
    pub fn group(&self) -> &Group {
        &self.averager.group
    }

    /// The number of steps so far, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.averager.progress.step
    }

    /// The dtype that the model computes in, which its inputs must have.
    pub fn dtype(&self) -> DType {
        let catalog = &self.averager.layout.catalog;
        let first = catalog.with_role(Role::Trainable).next().expect("start-up checked that one trains");
        self.averager.config.precision.of(catalog[first].dtype)
    }

    /// Runs backward, and keeps the gradient for the next [`step`](Self::step).
    ///
    /// It does not communicate, unless gradients are sharded. Ranks need not make equally many calls.
    pub fn accumulate(&mut self, micro_batch: impl Into<MicroBatch>) -> Result<()> {
        self.averager.accumulate(self.model.as_ref().expect("an earlier step panicked"), micro_batch.into())
    }

    /// Runs backward, averages all ranks' micro-batches, and updates the weights. Collective.
    pub fn step(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        micro_batch: impl Into<MicroBatch>,
    ) -> Result<StepReport> {
        let lr = lr.into();
        let intent = Intent { lr: Some(lr.base()), ..Intent::default() };
        let averaged =
            self.average(micro_batch.into(), intent)?.expect("a rank that is not joining gets a step");
        self.apply(&lr, averaged)
    }

    /// For ranks with unequal numbers of batches: takes part with no samples in the steps that
    /// others still have, and returns once all are here, or once a step has said to stop. `lr` is
    /// called once for each such step, and the last one's report is returned. Collective.
    pub fn join<L: Into<ModuleLearningRate>>(
        &mut self,
        mut lr: impl FnMut() -> L,
    ) -> Result<Option<StepReport>> {
        let mut last = self.stopping;
        while self.stopping.is_none()
            && let Some(averaged) =
                self.average(MicroBatch::empty(), Intent { joining: true, ..Intent::default() })?
        {
            last = Some(self.apply(&lr().into(), averaged)?);
        }
        Ok(last)
    }

    /// Sets `stop` in every rank's report on the next step.
    pub fn request_stop(&mut self) {
        self.averager.stop_requested = true;
    }

    /// Calls `run` with the model in inference mode and with rank 0's buffers. Collective.
    ///
    /// Ranks may run different numbers of batches. Combine their metrics after this returns.
    pub fn evaluate<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        self.agree_on_buffers()?;
        let result = run(&self.model().valid());
        self.settle()?;
        if !self.averager.is_accumulating() {
            self.averager.reseed();
        }
        self.group().check()?;
        Ok(result)
    }

    /// A plain model in inference mode, with whole weights in full precision and rank 0's buffers.
    /// Collective.
    pub fn whole_model(&mut self) -> Result<M> {
        let buffers = self.agree_on_buffers()?;
        let mut tensors = self.weights.whole(&self.weights.with_frozen(self.averager.plan().buckets))?;
        let catalog = &self.averager.layout.catalog;
        for (index, buffer) in buffers.0.into_iter().enumerate().filter(|(_, buffer)| buffer.is_some()) {
            tensors[index] = buffer.map(|buffer| buffer.cast(catalog[index].dtype));
        }
        self.group().check()?;
        Ok(walk::replace(self.skeleton.valid(), Install::Plain, &tensors))
    }

    /// Has rank 0 write the whole model to a file that Burn's `load_file` reads. Collective.
    pub fn export(&mut self, file: impl AsRef<Path>) -> Result<()> {
        let (model, file) = (self.whole_model()?, file.as_ref());
        let written =
            if self.group().rank() == 0 { crate::checkpoint::write_model(model, file) } else { Ok(()) };
        agree::on_outcome(self.group(), "export", written, |reason| DdpError::checkpoint(file, reason))
            .map(drop)
    }

    pub(crate) fn settle(&self) -> Result<()> {
        Ok(self.weights.gatherer.as_ref().map_or(Ok(()), shard::Gatherer::settle)?)
    }

    pub(crate) fn agree_on_buffers(&mut self) -> Result<crate::model::buffers::Snapshot> {
        self.settle()?;
        self.averager.agree_on_buffers(self.model.as_ref().expect("an earlier step panicked"))
    }

    pub(crate) fn change_model(&mut self, change: impl FnOnce(M, &Self) -> M) {
        let model = self.model.take().expect("an earlier step panicked");
        self.model = Some(change(model, self));
    }

    fn average(&mut self, micro_batch: MicroBatch, intent: Intent) -> Result<Option<Averaged>> {
        let averaged =
            self.averager.finish(self.model.as_ref().expect("an earlier step panicked"), micro_batch, intent);
        self.weights.gatherer.iter().for_each(shard::Gatherer::end_step);
        averaged
    }

    fn apply(&mut self, lr: &ModuleLearningRate, mut averaged: Averaged) -> Result<StepReport> {
        if !averaged.report.skipped {
            let (group, buckets) = (self.group().clone(), averaged.buckets.clone());
            group.traced("optimizer", || {
                self.renew(&buckets, |bucket, weights, updater| {
                    updater.update(bucket, lr, &mut weights.own, &mut averaged)
                })
            })?;
        }
        self.stopping = averaged.report.stop.then_some(averaged.report);
        self.averager.check_drift(self.model(), self.steps())?;
        Ok(averaged.report)
    }

    /// Runs `change` on each bucket's own weights, and gives the model the result. A sharded
    /// bucket is gathered while the next one changes.
    pub(crate) fn renew(
        &mut self,
        buckets: &[Bucket],
        mut change: impl FnMut(&Bucket, &mut Weights, &mut Updater),
    ) -> Result<()> {
        self.change_model(|model, this| this.weights.withdraw(model, buckets));
        let (mut tensors, mut travelling) = (vec![None; self.averager.layout.catalog.len()], None);
        for bucket in buckets {
            change(bucket, &mut self.weights, &mut self.updater);
            if let Some(earlier) = travelling.replace(self.weights.publish(bucket)) {
                self.weights.receive(earlier, &mut tensors)?;
            }
        }
        travelling.map_or(Ok(()), |last| self.weights.receive(last, &mut tensors))?;
        self.weights.lend_shards();
        self.change_model(|model, this| {
            walk::replace(model, Install::Training(&this.averager.layout.catalog), &tensors)
        });
        Ok(())
    }
}
