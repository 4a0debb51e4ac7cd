//! Where a group's replicas stand in the device's random streams. A device has one generator, which they share.

use std::collections::BTreeMap;

use burn::tensor::Device;
use burn_ddp_kernels::costs::{self, Cost};

#[derive(Default)]
pub(crate) struct Generator {
    /// The replicas that still exist, by their numbers.
    pub(crate) replicas: BTreeMap<usize, SeedPosition>,
    /// The seed of the stream that is running.
    pub(crate) stream: u64,
    /// While the tail of a run's step draws from a stream of its own, the seed of the one that training continues with.
    pub(crate) after_tail: Option<u64>,
    /// A seed that depends on the steps so far, and not on the rank. Those of a global batch's micro-batches derive
    /// from it.
    pub(crate) common: u64,
    /// The seed of such a micro-batch, from when it is handed out until the next step.
    pub(crate) micro_batch: Option<u64>,
    /// The loaders that have handed out such micro-batches since the last step, in the order that they began.
    loaders: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct SeedPosition {
    pub(crate) seed: u64,
    /// The replica's part of the generator's `common`.
    pub(crate) common: u64,
    /// The replicas that have stepped since this one last did, or was built or restored.
    pub(crate) overtaken_by: Vec<usize>,
    /// Whether its steps alternate with another replica's.
    pub(crate) takes_turns: bool,
}

impl Generator {
    /// Seeds the device with `stream`.
    pub(crate) fn switch_to(&mut self, stream: u64, device: &Device) {
        self.stream = stream;
        // Burn first runs what it has queued, which may still draw from the old stream.
        costs::count(Cost::Flush);
        device.seed(stream);
    }

    /// The loader's place among those of this step. Unlike its number, that stays the same in a program that builds
    /// new loaders as it goes, and is resumed.
    pub(crate) fn place_of(&mut self, loader: usize) -> usize {
        self.loaders.iter().position(|known| *known == loader).unwrap_or_else(|| {
            self.loaders.push(loader);
            self.loaders.len() - 1
        })
    }

    pub(crate) fn forget_micro_batches(&mut self) {
        self.micro_batch = None;
        self.loaders.clear();
    }
}
