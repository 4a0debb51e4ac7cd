//! What a replica is made of. Only [`Models`] knows the model's type, so the rest is compiled once.

use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::module::{Module, ParamGroup};
use burn::tensor::TensorData;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;

use super::admit::HalfSums;
use super::{Driver, StepReport};
use crate::DdpConfig;
use crate::autodiff::stand_in::{self, Source};
use crate::checkpoint::{Call, Guard, SharedBoundary};
use crate::comm::start;
use crate::error::{DdpError, Result};
use crate::files::burnpack;
use crate::job::agree;
use crate::params::walk::{AnyModel, Held};
use crate::params::{Bucket, Catalog, Entry, Fetch, OwnedTensors, Switches, discrete};
use crate::strategy::Strategy;
use crate::update::{Average, Change, Optimizer, Updater, Weights};

/// A replica of any model. Apart from [`confirmed`](Core::confirmed), its methods assume that the last step is confirmed.
pub(crate) type Core<'m> = CoreWith<dyn Model + 'm>;

pub(crate) struct CoreWith<M: ?Sized> {
    pub(crate) driver: Driver,
    pub(crate) weights: Weights,
    pub(crate) updater: Updater,
    pub(crate) average: Option<Average>,
    pub(crate) last_evaluated: LastEvaluated,
    /// A deferred step's report, from when it is known until it is asked for.
    pub(crate) unread_report: Option<StepReport>,
    pub(crate) run: Option<RunLink>,
    pub(crate) model: M,
}

/// A replica's part in a run.
pub(crate) struct RunLink {
    pub(crate) boundary: SharedBoundary,
    /// Set at the run's first guarded step.
    pub(crate) guard: Option<Arc<Mutex<Guard>>>,
    /// The replica's position among the run's.
    pub(crate) position: usize,
}

pub(crate) struct Models<M> {
    pub(crate) training: Held<M>,
    /// The model with nothing attached to it, and stand-ins for weights. The two share their buffers.
    pub(crate) skeleton: M,
}

/// Changes this rank's elements of a bucket's weights.
type BucketChange<'a> = &'a mut dyn FnMut(&Bucket, &mut OwnedTensors) -> Result<()>;

/// [`Models`] of any type.
pub(crate) trait Model {
    fn get(&self) -> &dyn AnyModel;

    /// [`Weights::update`].
    fn update(&mut self, weights: &mut Weights, buckets: &[Bucket], change: BucketChange) -> Result<()>;

    /// Gives the weights what their `val()` needs: a way to gather, or a depth hint.
    fn attach(&mut self, driver: &Driver);

    /// Unfreezes the first group and freezes the second. The model then has yet to get its weights.
    fn switch(&mut self, weights: &Weights, groups: [ParamGroup; 2]);

    /// The integer and boolean tensors.
    fn discrete(&self) -> Vec<TensorData>;

    fn set_discrete(&mut self, values: Vec<TensorData>);

    fn write_burnpack(&self, catalog: &Catalog, fetch: Fetch, file: &Path) -> Result<(), String>;
}

impl<M: Module> Model for Models<M> {
    fn get(&self) -> &dyn AnyModel {
        self.training.get()
    }

    fn update(&mut self, weights: &mut Weights, buckets: &[Bucket], change: BucketChange) -> Result<()> {
        weights.update(&mut self.training, &self.skeleton, buckets, change)
    }

    fn attach(&mut self, Driver { comm, hints, .. }: &Driver) {
        self.training.change(|model| match &comm.gatherer {
            Some(gatherer) => {
                let source: Arc<dyn Source> = Arc::new(gatherer.clone());
                stand_in::attach(model, comm.catalog(), &source, hints, comm.config().keep_gathered)
            }
            None => hints.attach(model, comm.catalog()),
        });
    }

    fn switch(&mut self, weights: &Weights, [on, off]: [ParamGroup; 2]) {
        self.skeleton = self.skeleton.clone().unfreeze_group(on).freeze_group(off);
        self.training.change(|_| weights.hollow(&self.skeleton));
    }

    fn discrete(&self) -> Vec<TensorData> {
        discrete::read(&self.skeleton)
    }

    fn set_discrete(&mut self, values: Vec<TensorData>) {
        self.skeleton = discrete::write(self.skeleton.clone(), values.clone());
        self.training.change(|model| discrete::write(model, values));
    }

    fn write_burnpack(&self, catalog: &Catalog, fetch: Fetch, file: &Path) -> Result<(), String> {
        burnpack::write(&self.skeleton.valid(), catalog, fetch, file)
    }
}

impl<M: Module> CoreWith<Models<M>> {
    /// Collective.
    pub(crate) fn new(config: &DdpConfig, group: &Group, model: M, optimizer: Optimizer) -> Result<Self> {
        let find_sliceable = |strategy: &Strategy, catalog: &Catalog| {
            optimizer.check_groups(catalog).and_then(|()| optimizer.sliceable(strategy, catalog))
        };
        let (comm, timeout) = start::connect(config, group, &model, optimizer.traits(), find_sliceable)?;
        let (model, weights) = Weights::adopt(&comm, model)?;
        let driver = Driver::new(comm, timeout, &model)?;
        let comm = &driver.comm;
        if group.rank() == 0
            && config.frees_weights()
            && !comm.catalog().checkpoints()
            && comm.catalog().entries.iter().any(Entry::is_gathered)
        {
            say::warn(
                "on this device Burn keeps a transformer's gathered weights until backward; build the model on `config.device(&group)`",
            );
        }
        let mut model = Models { skeleton: weights.skeleton(&model), training: Held::new(model) };
        model.attach(&driver);
        Ok(Self {
            updater: Updater::new(optimizer, comm),
            average: config.ema_decay.map(|decay| Average::new(decay, comm.layout(), weights.own_parts())),
            driver,
            weights,
            last_evaluated: LastEvaluated::default(),
            unread_report: None,
            run: None,
            model,
        })
    }
}

impl Core<'_> {
    /// Waits for the last step if that was deferred, and keeps its report for the program.
    pub(crate) fn confirmed(&mut self) -> Result<&mut Self> {
        self.unread_report = self.await_deferred()?.or(self.unread_report);
        self.pass_boundary(Call::Other);
        Ok(self)
    }

    /// Gives the model all the weights anew.
    pub(crate) fn install_weights(&mut self) -> Result<()> {
        let buckets = self.weights.with_frozen(&self.driver.plan);
        self.model.update(&mut self.weights, &buckets, &mut |_, _| Ok(()))
    }

    /// Once it is known which parameters the last step updated.
    pub(super) fn count_update(&mut self, updated: &[bool]) {
        self.updater.count(updated);
        if let Some(average) = &mut self.average
            && updated.contains(&true)
        {
            average.follow(self.weights.own_parts());
        }
    }

    /// Collective.
    pub(crate) fn change_weights(&mut self, change: Change) -> Result<()> {
        self.driver.comm.job().meet("change of the weights")?;
        self.begin_change();
        self.weights.change(change)?;
        // The change may have drawn random numbers, which a resumed run would not.
        self.driver.seeds.settle(&self.driver.progress)?;
        self.install_weights()
    }

    /// Freezes or unfreezes `group`. Collective.
    pub(crate) fn set_training(&mut self, group: &ParamGroup, wanted: bool) -> Result<()> {
        let comm = &self.driver.comm;
        let mut after = Switches::new();
        let mut switches = Switches::new();
        for (path, id, trains, _) in comm.catalog().switchable() {
            let is_in_group = group.matches(&id, Some(path));
            after.insert(path.clone(), if is_in_group { wanted } else { trains });
            if is_in_group && trains != wanted {
                switches.insert(path.clone(), wanted);
            }
        }
        agree::on_settings(comm.group(), "what trains", &after)?;
        let is_usable = if self.driver.is_accumulating() {
            Err("micro-batches have been accumulated: freeze or unfreeze after a step".into())
        } else {
            comm.catalog().check_matches(group, "the group")
        };
        agree::on_success(comm.group(), "freeze", is_usable, DdpError::Step)?;
        self.switch(&switches)
    }

    /// Collective, with the same `switches` on all ranks. The order in which gradients arrive is learned anew.
    pub(crate) fn switch(&mut self, switches: &Switches) -> Result<()> {
        if switches.is_empty() {
            return Ok(());
        }
        let old = &self.driver.comm;
        let catalog = Arc::new((**old.catalog()).clone().switched(switches));
        let sliceable = catalog
            .check_trainable()
            .and_then(|()| self.updater.optimizer.sliceable(&old.strategy, &catalog));
        let layout = Arc::new(old.layout().switched(catalog, &start::sliceable(old.group(), sliceable)?));
        let comm = old.with_layout(layout.clone());
        self.begin_change();
        self.weights.switch_to(&comm)?;
        self.updater.switch_to(&comm);
        if let Some(average) = &mut self.average {
            average.switch_to(&layout, self.weights.own_parts());
        }
        let driver = &mut self.driver;
        driver.half_sums = HalfSums::new(&layout.catalog, comm.config().precision);
        driver.first_step_timeout = Some(comm.group().extend_timeout());
        driver.comm = comm;
        driver.replan(None, driver.plan.uses.clone());

        let groups = [true, false].map(|wanted| {
            let ids = layout.catalog.switchable().filter(|(path, ..)| switches.get(*path) == Some(&wanted));
            ParamGroup::from_ids(ids.map(|(_, id, ..)| id).collect())
        });
        self.model.switch(&self.weights, groups);
        self.model.attach(&self.driver);
        self.install_weights()
    }
}

/// One of a replica's two sets of weights.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Version {
    Live,
    Average,
}

/// Which weights the program has evaluated or copied since the last step or score, so that a run keeps the model that
/// was scored.
#[derive(Default)]
pub(crate) struct LastEvaluated {
    step: u64,
    evaluated: Vec<Version>,
    copied: Vec<Version>,
    /// Several scores may come from one evaluation, so the lists last until the next.
    is_scored: bool,
}

impl LastEvaluated {
    pub(crate) fn note(&mut self, step: u64, version: Version, is_copy: bool) {
        if self.step != step || self.is_scored {
            *self = Self { step, ..Self::default() };
        }
        let versions = if is_copy { &mut self.copied } else { &mut self.evaluated };
        if !versions.contains(&version) {
            versions.push(version);
        }
    }

    /// The weights that a score is of. `None` if it could be of either.
    pub(crate) fn score(&mut self, step: u64) -> Option<Version> {
        self.is_scored = true;
        match (&self.evaluated[..], &self.copied[..]) {
            _ if self.step != step => Some(Version::Live),
            ([], []) => Some(Version::Live),
            ([only], _) | ([], [only]) => Some(*only),
            _ => None,
        }
    }
}
