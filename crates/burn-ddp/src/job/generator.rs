//! Where a group's replicas stand in the device's random streams. A device has one generator, which they share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use burn_ddp_allreduce::Group;

use super::Job;

#[derive(Default)]
pub(crate) struct Generator {
    /// The replicas that still exist, by their numbers.
    pub(crate) replicas: BTreeMap<usize, SeedPosition>,
    /// The seed of the stream that is running.
    pub(crate) stream: u64,
}

#[derive(Default)]
pub(crate) struct SeedPosition {
    pub(crate) seed: u64,
    /// The replicas that have stepped since this one last did, or was built or restored.
    pub(crate) overtaken_by: Vec<usize>,
    /// Whether its steps alternate with another replica's.
    pub(crate) takes_turns: bool,
}

impl Generator {
    pub(crate) fn of(group: &Group) -> Arc<Mutex<Self>> {
        Job::of(group).state.generator.clone()
    }
}
