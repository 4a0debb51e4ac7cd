//! What a group's steps and its loaders tell each other.
//!
//! A loader needs to know whether its batches were trained on, or only looked at. A step needs to know whether
//! ranks took theirs from the same epoch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use burn_ddp_allreduce::Group;
use burn_ddp_allreduce::internal::{Alike, Merge};
use burn_ddp_launch::internal::lock;
use burn_ddp_layers::internal::InputWatch;
use serde::{Deserialize, Serialize};

use super::{Job, State};

/// A handle on the group's record.
#[derive(Clone)]
pub(crate) struct Usage {
    rank: usize,
    state: Arc<State>,
}

#[derive(Default)]
pub(super) struct Record {
    /// Whether the group has had a replica or a reducer.
    trains: bool,
    micro_batches: u64,
    /// How many micro-batches this rank must have trained on by the end of the next step.
    expected: u64,
    /// Whether this library has given the rank its own share of some training data.
    has_sharded_data: bool,
    before_seeding: Vec<Weak<BeforeSeeding>>,
    is_evaluating: bool,
    loaders: usize,
    started: StartedEpochs,
}

/// Work that may draw from the device's generator, and so waits until a step is about to seed that anew.
pub(crate) struct BeforeSeeding(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Usage {
    pub(crate) fn of(group: &Group) -> Self {
        Self { rank: group.rank(), state: Job::of(group).state }
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.state.usage)
    }

    pub(crate) fn note_trainer(&self) {
        self.record().trains = true;
    }

    pub(crate) fn note_micro_batch(&self) {
        self.record().micro_batches += 1;
    }

    /// How many micro-batches this rank has trained on so far.
    pub(crate) fn micro_batches(&self) -> u64 {
        self.record().micro_batches
    }

    pub(crate) fn expect_micro_batches(&self, count: u64) {
        self.record().expected = count;
    }

    /// Whether this rank has trained on fewer micro-batches than a loader expected of it since the last call.
    pub(crate) fn take_shortfall(&self) -> bool {
        let mut record = self.record();
        record.micro_batches < std::mem::take(&mut record.expected)
    }

    /// No replica then looks for ranks with the same batches, so the layers need not keep their inputs.
    pub(crate) fn note_sharded_data(&self) {
        self.record().has_sharded_data = true;
        InputWatch::stop_all();
    }

    pub(crate) fn has_sharded_data(&self) -> bool {
        self.record().has_sharded_data
    }

    /// Runs `work` at the end of the next step, if the result is still held then.
    pub(crate) fn before_seeding(&self, work: impl FnOnce() + Send + 'static) -> Arc<BeforeSeeding> {
        let work = Arc::new(BeforeSeeding(Mutex::new(Some(Box::new(work)))));
        self.record().before_seeding.push(Arc::downgrade(&work));
        work
    }

    pub(crate) fn prepare_seeding(&self) {
        let waiting = std::mem::take(&mut self.record().before_seeding);
        waiting.iter().filter_map(|work| lock(&work.upgrade()?.0).take()).for_each(|work| work());
    }

    /// Whether a batch that is taken now may be trained on.
    pub(crate) fn is_training(&self) -> bool {
        let record = self.record();
        record.trains && !record.is_evaluating
    }

    /// Whether the group has a replica, and this rank's count of trained micro-batches is still `micro_batches`.
    pub(crate) fn is_idle_since(&self, micro_batches: u64) -> bool {
        let record = self.record();
        record.trains && record.micro_batches == micro_batches
    }

    pub(crate) fn during_evaluation<T>(&self, run: impl FnOnce() -> T) -> T {
        let before = std::mem::replace(&mut self.record().is_evaluating, true);
        let result = run();
        self.record().is_evaluating = before;
        result
    }

    pub(crate) fn is_evaluating(&self) -> bool {
        self.record().is_evaluating
    }

    /// Gives a new loader its number, from 1. All ranks build their loaders in the same order, so the numbers agree.
    pub(crate) fn number_loader(&self) -> usize {
        let mut record = self.record();
        record.loaders += 1;
        record.loaders
    }

    pub(crate) fn note_epoch(&self, loader: usize, epoch: u64) {
        self.record().started.0.insert(loader, Alike::new(self.rank, epoch));
    }

    /// The epochs that loaders have started since the last call.
    pub(crate) fn take_started_epochs(&self) -> StartedEpochs {
        std::mem::take(&mut self.record().started)
    }
}

/// For each loader that began an epoch during a step, that epoch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StartedEpochs(BTreeMap<usize, Alike<u64>>);

impl StartedEpochs {
    /// Ranks in different epochs would repeat some samples and miss others.
    pub(crate) fn check(&self) -> Result<(), String> {
        for (loader, Alike { first: (first, ours), other }) in &self.0 {
            if let Some((rank, theirs)) = other {
                return Err(format!(
                    "ranks are at different places of loader {loader}: rank {first} has begun epoch {ours}, and rank \
                     {rank} epoch {theirs}. Read an extra epoch on all ranks, or inside `evaluate`"
                ));
            }
        }
        Ok(())
    }
}

impl Merge for StartedEpochs {
    fn merge(mut self, later: Self) -> Self {
        for (loader, theirs) in later.0 {
            let merged = self.0.remove(&loader).merge(Some(theirs));
            self.0.extend(merged.map(|merged| (loader, merged)));
        }
        self
    }
}
