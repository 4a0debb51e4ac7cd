//! What a replica is made of, and how it is built.

use std::sync::Arc;

use burn::module::Module;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;

use super::boundary::InRun;
use super::deferred::Secured;
use super::sightings::Sightings;
use super::step::{self, Guarded, Request};
use crate::autodiff::stand_in::{self, Source};
use crate::comm::{Comm, Mesh, start};
use crate::error::Result;
use crate::job::Job;
use crate::job::clock::{self, Activity};
use crate::params::buffers::Snapshot;
use crate::params::walk::Held;
use crate::params::{Catalog, Entry, Layout};
use crate::step::Driver;
use crate::update::{Average, Updater, Weights};
use crate::{DdpConfig, MicroBatch, Optimizer, Sharding, StepReport};

/// A replica's state. Its methods may assume that the last step is confirmed.
pub(super) struct Core<M: Module> {
    pub(super) model: Held<M>,
    /// The model with nothing attached to it, and stand-ins for weights. The two share their buffers.
    pub(super) skeleton: M,
    pub(super) driver: Driver,
    pub(super) weights: Weights,
    pub(super) updater: Updater,
    pub(super) average: Option<Average>,
    pub(super) sightings: Sightings,
    /// The last step's report, if it said to stop.
    pub(super) stopping: Option<StepReport>,
    /// A deferred step's report, from when it is known until it is asked for.
    pub(super) unread_report: Option<StepReport>,
    pub(super) in_run: Option<InRun>,
    pub(super) guarded: Option<Guarded>,
    /// Set from a guarded, deferred step's update until that is confirmed.
    pub(super) secured: Option<Secured>,
}

impl<M: Module> Core<M> {
    pub(super) fn new(config: &DdpConfig, group: &Group, model: M, optimizer: Optimizer) -> Result<Self> {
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
        Job::of(group).train_on(model.devices());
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
        let mut core = Self {
            model: Held::new(model),
            skeleton,
            driver,
            weights,
            updater,
            average,
            sightings: Sightings::default(),
            stopping: None,
            unread_report: None,
            in_run: None,
            guarded: None,
            secured: None,
        };
        core.attach();
        Ok(core)
    }

    /// Gives the weights what their `val()` needs: a way to gather, or a depth hint.
    pub(super) fn attach(&mut self) {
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

    pub(super) fn group(&self) -> &Group {
        self.driver.comm().group()
    }

    pub(super) fn layout(&self) -> &Arc<Layout> {
        self.driver.layout()
    }

    /// For a request other than to join, which always gets a step.
    pub(super) fn take_step(&mut self, micro_batch: MicroBatch, request: Request) -> Result<StepReport> {
        Ok(step::step(&mut [self], micro_batch, request)?[0])
    }

    pub(super) fn run_in_inference<T>(&mut self, run: impl FnOnce(&M) -> T) -> Result<T> {
        self.note_evaluation();
        clock::during(&self.group().clone(), Activity::Aside, || {
            self.agree_on_buffers()?;
            self.driver.evaluate(|| run(&self.model.get().valid()))
        })
    }

    pub(super) fn agree_on_buffers(&mut self) -> Result<Snapshot> {
        self.driver.agree_on_buffers(self.model.get())
    }

    /// Gives the model all the weights anew.
    pub(super) fn install_weights(&mut self) -> Result<()> {
        let buckets = self.weights.with_frozen(self.driver.plan());
        self.weights.update(&mut self.model, &self.skeleton, &buckets, |_, _| Ok(()))
    }

    /// Once it is known which parameters the last step updated. That is none if it was skipped.
    pub(super) fn count_update(&mut self, updated: &[bool]) {
        self.updater.count(updated);
        if let Some(average) = self.average.as_mut().filter(|_| updated.contains(&true)) {
            average.follow(self.weights.own_parts());
        }
    }
}
