//! Shares out a machine's GPUs and cores among the ranks that can see them.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::LaunchError;
use crate::cores::Cores;

/// Where one rank runs, and what it can use there.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placement {
    /// The machine's name.
    pub host: String,
    /// Equal for ranks that can open each other's memory.
    machine: String,
    cores: String,
    /// How many cores it can use, which a container's quota may lower.
    core_count: usize,
    gpus: Vec<String>,
}

/// Only Linux has one.
fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Placement {
    /// This process's placement, given the unique ids of the GPUs it sees. A rank on the CPU gives none.
    pub fn here(gpus: Vec<String>) -> Self {
        let host = host_name();
        let processes = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        let machine = format!("{host} {} {processes:?}", boot_id().unwrap_or_default());
        let cores = burn_ddp_common::proc::status("self", "Cpus_allowed_list").unwrap_or_default();
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        Self { host, machine, cores, core_count, gpus }
    }

    /// A short number for this computer, which makes a bus address unique in the job. Its containers all get the same,
    /// though each has its own host name and processes.
    pub fn boot_tag() -> u32 {
        let mut hasher = DefaultHasher::new();
        boot_id().unwrap_or_else(host_name).hash(&mut hasher);
        hasher.finish() as u32
    }

    /// Whether both ranks are on one machine.
    pub fn is_beside(&self, other: &Self) -> bool {
        self.machine == other.machine
    }

    /// For each rank, the lowest rank of its machine.
    pub fn machines(placements: &[Self]) -> Vec<usize> {
        let mut lowest = HashMap::new();
        placements
            .iter()
            .zip(0..)
            .map(|(placement, rank)| *lowest.entry(&placement.machine).or_insert(rank))
            .collect()
    }

    /// The position of `rank` among the ranks of its machine.
    pub fn local_rank(placements: &[Self], rank: usize) -> usize {
        placements[..rank].iter().filter(|placement| placement.is_beside(&placements[rank])).count()
    }

    /// The cores that this rank may run on, and how many ranks may do so, this one included.
    pub fn cores(&self, placements: &[Self]) -> Cores {
        let shares_them = |other: &&Self| other.is_beside(self) && other.cores == self.cores;
        Cores { count: self.core_count, ranks: placements.iter().filter(shares_them).count() }
    }

    /// Gives each rank the least used GPU that it sees. GPUs go by their UUIDs, so it does not matter how a
    /// scheduler or containers have divided them. A rank on the CPU gets `None`, or the same error as the others.
    pub fn gpu(placements: &[Self], rank: usize, share: bool) -> Result<Option<GpuChoice>, LaunchError> {
        let mut order =
            Vec::from_iter((0..placements.len()).filter(|rank| !placements[*rank].gpus.is_empty()));
        // The ranks that see the fewest GPUs choose first.
        order.sort_by_key(|rank| placements[*rank].gpus.len());
        let mut users = HashMap::<&String, usize>::new();
        let mut own = None;
        for turn in order {
            let gpus = &placements[turn].gpus;
            let least_used = gpus.iter().enumerate().min_by_key(|(_, id)| users.get(id));
            let Some((index, id)) = least_used.filter(|(_, id)| share || !users.contains_key(id)) else {
                let is_rival = |other: &&Self| other.gpus.iter().any(|id| gpus.contains(id));
                let ranks = placements.iter().filter(is_rival).count();
                return Err(LaunchError::TooFewGpus { ranks, gpus: gpus.len() });
            };
            *users.entry(id).or_default() += 1;
            if turn == rank {
                own = Some(index);
            }
        }
        let here = &placements[rank];
        Ok(own.map(|index| GpuChoice {
            index,
            any_is_shared: users.values().any(|users| *users > 1),
            is_one_machine: placements.iter().all(|other| other.is_beside(here)),
            hides_peers: placements.iter().any(|other| other.host == here.host && other.gpus != here.gpus),
        }))
    }
}

/// A rank's GPU, and what NCCL must be told of the others.
#[derive(Debug, Clone, Copy)]
pub struct GpuChoice {
    /// The GPU's index among those that the rank sees.
    pub index: usize,
    /// Whether any two ranks of the job have one GPU.
    pub any_is_shared: bool,
    /// Whether the whole job is on this machine.
    pub is_one_machine: bool,
    /// Whether another rank of its host sees other GPUs.
    pub hides_peers: bool,
}

/// Refuses more ranks than GPUs, unless they may `share`.
pub fn check_gpu_count(ranks: usize, gpus: usize, share: bool) -> Result<(), LaunchError> {
    if gpus == 0 || (ranks > gpus && !share) {
        return Err(LaunchError::TooFewGpus { ranks, gpus });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choices(placements: &[(&str, &str)], share: bool) -> Result<Vec<GpuChoice>, LaunchError> {
        let placement = |(machine, gpus): &(&str, &str)| Placement {
            machine: machine.to_string(),
            ..Placement::here(gpus.chars().map(String::from).collect())
        };
        let placements: Vec<_> = placements.iter().map(placement).collect();
        (0..placements.len())
            .filter_map(|rank| Placement::gpu(&placements, rank, share).transpose())
            .collect()
    }

    fn gpus(placements: &[(&str, &str)], share: bool) -> Result<Vec<usize>, LaunchError> {
        Ok(choices(placements, share)?.iter().map(|choice| choice.index).collect())
    }

    #[test]
    fn each_rank_gets_its_own_gpu() {
        let interleaved = [("m", "ab"), ("n", "cd"), ("m", "ab"), ("n", "cd")];
        assert_eq!(gpus(&interleaved, false).unwrap(), [0, 0, 1, 1]);
        assert_eq!(gpus(&[("m", "a"), ("m", "b")], false).unwrap(), [0, 0]);
        assert_eq!(gpus(&[("container", "ab"), ("another", "ab")], false).unwrap(), [0, 1]);
        assert_eq!(gpus(&[("m", "ab"), ("m", "a")], false).unwrap(), [1, 0]);
    }

    #[test]
    fn a_rank_on_the_cpu_takes_no_gpu() {
        assert_eq!(gpus(&[("m", ""), ("m", "ab"), ("m", ""), ("m", "ab")], false).unwrap(), [0, 1]);
    }

    #[test]
    fn more_ranks_than_gpus_is_an_error_with_both_counts() {
        let placements = [("m", "ab"); 4];
        let error = gpus(&placements, false).unwrap_err().to_string();
        assert!(error.starts_with("4 ranks on this machine but 2 GPUs"), "{error}");
        assert_eq!(gpus(&placements, true).unwrap(), [0, 1, 0, 1]);
        assert!(gpus(&[("container", "a"), ("another", "a")], false).is_err());
    }

    #[test]
    fn permission_to_share_is_not_sharing() {
        let shares = |ranks: usize| choices(&vec![("m", "ab"); ranks], true).unwrap()[0].any_is_shared;
        assert_eq!([shares(2), shares(3)], [false, true]);
    }
}
