//! Shares out a machine's GPUs and cores among the ranks that can see them.

use serde::{Deserialize, Serialize};

use crate::LaunchError;

/// Where one rank runs, and what it can use there.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placement {
    /// The machine's name.
    pub host: String,
    /// Equal for ranks that can open each other's memory.
    machine: String,
    cores: String,
    gpus: Vec<String>,
}

impl Placement {
    /// This process's placement, given the unique ids of the GPUs it sees.
    pub fn here(gpus: Vec<String>) -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let processes = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        let machine = format!("{host} {} {processes:?}", read("/proc/sys/kernel/random/boot_id"));
        let status = read("/proc/self/status");
        let cores = status.lines().find(|line| line.starts_with("Cpus_allowed_list"));
        Self { host, machine, cores: cores.unwrap_or_default().to_owned(), gpus }
    }

    /// Whether both ranks are on one machine.
    pub fn is_beside(&self, other: &Self) -> bool {
        self.machine == other.machine
    }

    /// The position of `rank` among the ranks of its machine.
    pub fn local_rank(placements: &[Self], rank: usize) -> usize {
        placements[..rank].iter().filter(|placement| placement.is_beside(&placements[rank])).count()
    }

    /// How many ranks, this one included, may run on the same cores.
    pub fn core_sharers(&self, placements: &[Self]) -> usize {
        placements
            .iter()
            .filter(|placement| placement.is_beside(self) && placement.cores == self.cores)
            .count()
    }

    /// The index of `rank`'s GPU among those it sees. A scheduler that shows each task only its
    /// own GPU gives every rank index 0.
    pub fn gpu(placements: &[Self], rank: usize, share: bool) -> Result<usize, LaunchError> {
        let own = &placements[rank];
        let rivals = |placements: &[Self]| {
            placements
                .iter()
                .filter(|placement| placement.is_beside(own) && placement.gpus == own.gpus)
                .count()
        };
        check_gpu_count(rivals(placements), own.gpus.len(), share)?;
        Ok(rivals(&placements[..rank]) % own.gpus.len())
    }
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

    fn gpus(placements: &[(&str, &str)], share: bool) -> Result<Vec<usize>, LaunchError> {
        let placement = |(machine, gpus): &(&str, &str)| Placement {
            machine: machine.to_string(),
            ..Placement::here(gpus.chars().map(String::from).collect())
        };
        let placements: Vec<_> = placements.iter().map(placement).collect();
        (0..placements.len()).map(|rank| Placement::gpu(&placements, rank, share)).collect()
    }

    #[test]
    fn each_rank_gets_its_own_gpu() {
        let interleaved = [("m", "ab"), ("n", "cd"), ("m", "ab"), ("n", "cd")];
        assert_eq!(gpus(&interleaved, false).unwrap(), [0, 0, 1, 1]);
        assert_eq!(gpus(&[("m", "a"), ("m", "b")], false).unwrap(), [0, 0]);
    }

    #[test]
    fn more_ranks_than_gpus_is_an_error_with_both_counts() {
        let placements = [("m", "ab"); 4];
        let error = gpus(&placements, false).unwrap_err().to_string();
        assert!(error.starts_with("4 ranks on this machine but 2 GPUs"), "{error}");
        assert_eq!(gpus(&placements, true).unwrap(), [0, 1, 0, 1]);
    }
}
