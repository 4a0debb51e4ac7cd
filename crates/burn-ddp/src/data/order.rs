//! Which index stands at each place of an epoch. Checkpoints depend on the exact orders.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sysinfo::System;

use super::permutation::Permutation;
use super::rng::{self, SampleRng};
use crate::seed::{self, Purpose};

/// The free memory is checked only for a list that is larger than this.
const SMALL_BYTES: usize = 64 << 20;

/// The kind of shuffle, with its seed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Shuffle {
    /// Shuffles a list of all indices.
    Listed(u64),
    Lazy(u64),
}

impl Shuffle {
    pub(super) fn seed(self) -> u64 {
        match self {
            Self::Listed(seed) | Self::Lazy(seed) => seed,
        }
    }
}

pub(super) enum Order {
    Plain,
    Listed(Vec<usize>),
    Lazy(Permutation),
    /// Draws each sample independently, by weight.
    Drawn {
        weights: Weights,
        seed: u64,
        epoch: u64,
    },
}

impl Order {
    pub(super) fn listed(len: usize, seed: u64, epoch: u64) -> Result<Self, String> {
        let mut order = reserve(len).map_err(|shortage| too_long_to_shuffle(len, &shortage))?;
        order.extend(0..len);
        // Our own Fisher-Yates shuffle, since `rand` may change its own between versions.
        let mut rng = SampleRng::new(seed::derive(seed, Purpose::Order, [epoch, 0]));
        (1..len).rev().for_each(|last| order.swap(last, rng.below(last + 1)));
        Ok(Self::Listed(order))
    }

    pub(super) fn at(&self, place: usize) -> usize {
        match self {
            Self::Plain => place,
            Self::Listed(order) => order[place],
            Self::Lazy(permutation) => permutation.at(place),
            Self::Drawn { weights, seed, epoch } => {
                weights.pick(rng::uniform(seed::derive(*seed, Purpose::Draw, [*epoch, place as u64])))
            }
        }
    }
}

/// The running sums of the samples' weights, which end at 1.
#[derive(Clone)]
pub(super) struct Weights(Arc<[f64]>);

impl std::fmt::Debug for Weights {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Weights")
    }
}

impl Weights {
    pub(super) fn new(weights: &[f64], samples: usize) -> Result<Self, String> {
        if weights.len() != samples {
            return Err(format!("{samples} samples need as many weights, not {}", weights.len()));
        }
        if let Some(index) = weights.iter().position(|weight| !weight.is_finite() || *weight < 0.0) {
            let weight = weights[index];
            return Err(format!("sample {index}'s weight is {weight}, but must be finite and at least 0"));
        }
        let total: f64 = weights.iter().sum();
        if total == 0.0 || !total.is_finite() {
            return Err(format!("the weights add up to {}, so no sample can be drawn", total + 0.0));
        }
        let sums = weights.iter().scan(0.0, |sum, weight| {
            *sum += weight;
            Some(*sum / total)
        });
        Ok(Self(sums.collect()))
    }

    /// `uniform` is in `0.0..1.0`.
    fn pick(&self, uniform: f64) -> usize {
        self.0.partition_point(|sum| *sum <= uniform)
    }
}

pub(super) fn too_long_to_shuffle(len: usize, shortage: &str) -> String {
    format!("the default shuffle lists all {len} samples, and {shortage}: use `with_lazy_shuffle`")
}

/// Refuses a list that does not fit in memory. Linux would allocate it, and then kill the process that fills it.
pub(super) fn check_room(indices: usize) -> Result<(), String> {
    let bytes = indices.saturating_mul(size_of::<usize>());
    if bytes <= SMALL_BYTES {
        return Ok(());
    }
    let mut system = System::new();
    system.refresh_memory();
    let machine = system.available_memory() + system.free_swap();
    let container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let free = container.map_or(machine, |container| machine.min(container + system.free_swap()));
    if bytes as u64 > free {
        return Err(format!("that takes {} MiB where {} MiB are free", bytes >> 20, free >> 20));
    }
    Ok(())
}

/// An empty list with room for `indices`.
pub(super) fn reserve(indices: usize) -> Result<Vec<usize>, String> {
    check_room(indices)?;
    let mut list = Vec::new();
    let refused = |_| format!("the system refuses the {} MiB", (indices * size_of::<usize>()) >> 20);
    list.try_reserve_exact(indices).map_err(refused)?;
    Ok(list)
}
