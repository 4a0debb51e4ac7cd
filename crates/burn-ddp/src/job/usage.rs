//! What a group's steps and its loaders tell each other.
//!
//! A loader needs to know whether its batches were trained on, or only looked at. A step needs to know whether
//! ranks took theirs from the same epoch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use burn::tensor::Device;
use burn_ddp_allreduce::internal::Alike;
use burn_ddp_launch::internal::lock;
use burn_ddp_layers::internal::InputWatch;

use super::Job;

#[derive(Default)]
pub(crate) struct Usage {
    /// Whether the group has had a replica or a reducer.
    pub(crate) trains: bool,
    /// The device of the newest one. Inputs must have the same checkpointing strategy as the model.
    pub(crate) training_device: Option<Device>,
    /// How many micro-batches this rank has trained on so far.
    pub(crate) micro_batches: u64,
    /// How many it must have trained on by the end of the next step.
    pub(crate) expected_micro_batches: u64,
    /// Whether this library has given the rank its own share of some training data.
    pub(crate) has_sharded_data: bool,
    pub(crate) is_evaluating: bool,
    /// Since the last step.
    pub(crate) started_epochs: StartedEpochs,
    before_seeding: Vec<Weak<BeforeSeeding>>,
}

/// For each loader that began an epoch during a step, that epoch.
pub(crate) type StartedEpochs = BTreeMap<usize, Alike<u64>>;

/// Work that may draw from the device's generator, and so waits until a step is about to seed that anew.
pub(crate) struct BeforeSeeding(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Usage {
    /// No replica then looks for ranks with the same batches, so the layers need not keep their inputs.
    pub(crate) fn note_sharded_data(&mut self) {
        self.has_sharded_data = true;
        InputWatch::stop_all();
    }

    /// Whether a batch that is taken now may be trained on.
    pub(crate) fn is_training(&self) -> bool {
        self.trains && !self.is_evaluating
    }

    /// Whether the group has a replica, and this rank's count of trained micro-batches is still `micro_batches`.
    pub(crate) fn is_idle_since(&self, micro_batches: u64) -> bool {
        self.trains && self.micro_batches == micro_batches
    }
}

impl Job {
    /// Runs `work` at the end of the next step, if the result is still held then.
    pub(crate) fn before_seeding(&self, work: impl FnOnce() + Send + 'static) -> Arc<BeforeSeeding> {
        let work = Arc::new(BeforeSeeding(Mutex::new(Some(Box::new(work)))));
        self.usage().before_seeding.push(Arc::downgrade(&work));
        work
    }

    pub(crate) fn prepare_seeding(&self) {
        let waiting = std::mem::take(&mut self.usage().before_seeding);
        waiting.iter().filter_map(|work| lock(&work.upgrade()?.0).take()).for_each(|work| work());
    }

    pub(crate) fn note_epoch(&self, loader: usize, epoch: u64) {
        self.usage().started_epochs.insert(loader, Alike::new(self.group.rank(), epoch));
    }
}
