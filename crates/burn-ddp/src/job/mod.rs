//! A group as training sees it: what its replicas, loaders and layers share, and their only way to exchange values.

pub(crate) mod agree;
mod assignment;
pub(crate) mod balance;
pub(crate) mod clock;
mod forward_collectives;
mod gathers;
mod generator;
mod usage;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::tensor::Device;
use burn_ddp_allreduce::internal::{Exchange, Merge};
use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_launch::internal::lock;

pub(crate) use self::assignment::{Assignment, Assignments, MicroBatchId};
pub(crate) use self::forward_collectives::{ForwardCollectives, RunningPass};
pub(crate) use self::gathers::{Holder, Served};
pub(crate) use self::generator::{Generator, SeedPosition};
pub(crate) use self::usage::{BeforeSeeding, StartedEpochs, Usage};

/// A group, with its training state.
#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) group: Group,
    state: Arc<JobState>,
    /// A layer may have only a sub-group at hand, so this is the whole job's.
    forward_collectives: Arc<Mutex<ForwardCollectives>>,
}

/// It must hold no handle on its group, or the group would never end.
#[derive(Default)]
struct JobState {
    ledger: Mutex<clock::Ledger>,
    usage: Mutex<Usage>,
    generator: Mutex<Generator>,
    holders: Mutex<gathers::Holders>,
    assignments: Mutex<Assignments>,
    counts: Mutex<HashMap<&'static str, usize>>,
}

impl Job {
    pub(crate) fn of(group: &Group) -> Self {
        Self {
            group: group.clone(),
            state: group.extension(),
            forward_collectives: group.whole_job().extension(),
        }
    }

    pub(crate) fn usage(&self) -> MutexGuard<'_, Usage> {
        lock(&self.state.usage)
    }

    pub(crate) fn generator(&self) -> MutexGuard<'_, Generator> {
        lock(&self.state.generator)
    }

    pub(crate) fn assignments(&self) -> MutexGuard<'_, Assignments> {
        lock(&self.state.assignments)
    }

    pub(crate) fn forward_collectives(&self) -> MutexGuard<'_, ForwardCollectives> {
        lock(&self.forward_collectives)
    }

    /// The device that loaders put training batches on.
    pub(crate) fn training_device(&self) -> Device {
        self.usage().training_device.clone().unwrap_or_else(|| self.group.device().autodiff())
    }

    /// Numbers the things of one `kind`, from 1. All ranks make them in the same order, so their numbers agree.
    pub(crate) fn next_number(&self, kind: &'static str) -> usize {
        *lock(&self.state.counts).entry(kind).and_modify(|count| *count += 1).or_insert(1)
    }

    /// An exchange of small values. It first serves the ranks that are still waiting for a sharded weight.
    pub(crate) fn exchange(&self, name: &str) -> Result<Exchange<'_>, GroupError> {
        self.serve_gathers()?;
        Ok(Exchange::new(&self.group, name))
    }

    pub(crate) fn merge<T: Merge>(&self, name: &str, value: &T) -> Result<T, GroupError> {
        self.exchange(name)?.merge(value)
    }

    /// Returns once all ranks have come to the call of this name.
    pub(crate) fn meet(&self, name: &str) -> Result<(), GroupError> {
        self.merge(name, &())
    }
}
