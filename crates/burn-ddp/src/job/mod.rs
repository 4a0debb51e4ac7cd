//! A group as training sees it: what its replicas, loaders and layers share, and their only way to exchange values.

pub(crate) mod agree;
mod balance;
mod board;
pub(crate) mod clock;
mod exchange;
mod gathers;
mod generator;
mod tickets;
mod usage;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use burn::tensor::Device;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::lock;

pub(crate) use self::board::{ForwardCollectives, JoinedForward, RunningPass};
pub(crate) use self::gathers::{Holder, Served};
pub(crate) use self::generator::{Generator, SeedPosition};
pub(crate) use self::tickets::{Dealing, Ticket};
pub(crate) use self::usage::{BeforeSeeding, StartedEpochs, Usage};

/// A group, with its training state.
#[derive(Clone)]
pub(crate) struct Job {
    group: Group,
    state: Arc<State>,
}

/// It must hold no handle on its group, or the group would never end.
#[derive(Default)]
struct State {
    ledger: Mutex<clock::Ledger>,
    usage: Mutex<usage::Record>,
    /// The device of the newest replica.
    training_device: Mutex<Option<Device>>,
    generator: Arc<Mutex<Generator>>,
    /// Only that of the whole job is used.
    board: Arc<Mutex<ForwardCollectives>>,
    holders: Mutex<gathers::Holders>,
    tickets: Mutex<tickets::Record>,
    replicas: AtomicU64,
    dealers: AtomicU64,
    layers: AtomicU64,
    collectives: AtomicU64,
}

impl Job {
    pub(crate) fn of(group: &Group) -> Self {
        Self { group: group.clone(), state: group.extension() }
    }

    /// Notes the devices of a new replica's model. Inputs must have the same checkpointing strategy as the model.
    pub(crate) fn train_on(&self, devices: Vec<Device>) {
        *lock(&self.state.training_device) = devices.into_iter().find(Device::is_autodiff);
    }

    /// The device that loaders put training batches on.
    pub(crate) fn training_device(&self) -> Device {
        lock(&self.state.training_device).clone().unwrap_or_else(|| self.group.device().autodiff())
    }
}

/// Numbers from 1. All ranks build and call these things in the same order, so their numbers agree.
impl Job {
    pub(crate) fn number_replica(&self) -> usize {
        self.state.replicas.fetch_add(1, Relaxed) as usize + 1
    }

    /// For a loader with a global batch.
    pub(crate) fn number_dealer(&self) -> u64 {
        self.state.dealers.fetch_add(1, Relaxed) + 1
    }

    /// For a synchronised layer.
    pub(crate) fn number_layer(&self) -> u64 {
        self.state.layers.fetch_add(1, Relaxed) + 1
    }

    /// For a differentiable collective.
    pub(crate) fn number_collective(&self) -> u64 {
        self.state.collectives.fetch_add(1, Relaxed) + 1
    }
}
