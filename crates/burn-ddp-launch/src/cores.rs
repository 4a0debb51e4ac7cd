//! Whether a rank has the cores that a GPU needs, and how to ask its launcher for more.

use serde::{Deserialize, Serialize};

/// The program's thread and CubeCL's two hand work to each other by spinning, so each needs a core.
const FOR_A_GPU: usize = 3;

/// For each launcher, innermost first: a variable that shows it is in use, and its flag for giving a rank more
/// cores.
const CURES: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_RANK", "pass mpirun `--bind-to none`, or `--map-by slot:PE=4`"),
    ("MPI_LOCALRANKID", "pass mpiexec `-bind-to none`"),
    ("SLURM_JOB_ID", "ask Slurm for `--cpus-per-task 4`, times the ranks that a task starts"),
    ("KUBERNETES_SERVICE_HOST", "raise the pod's CPU limit"),
];

/// Some cores, and the ranks that share them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Cores {
    pub count: usize,
    pub ranks: usize,
}

impl Cores {
    /// One rank's share, and at least 1.
    pub fn each(self) -> usize {
        (self.count / self.ranks.max(1)).max(1)
    }

    /// If they are too few for ranks on GPUs, says so of `rank`, with the cure under this process's launcher.
    pub fn shortage(self, rank: usize) -> Option<String> {
        self.shortage_under(rank, |name| std::env::var_os(name).is_some())
    }

    fn shortage_under(self, rank: usize, is_set: impl Fn(&str) -> bool) -> Option<String> {
        if self.each() >= FOR_A_GPU {
            return None;
        }
        let cores = if self.count == 1 { "1 core".into() } else { format!("{} cores", self.count) };
        let sharing = if self.ranks > 1 { format!(" for {} ranks", self.ranks) } else { String::new() };
        let cures: Vec<_> = CURES.iter().filter(|(sign, _)| is_set(sign)).map(|(_, cure)| *cure).collect();
        let cure = if cures.is_empty() {
            "give the job more cores, or start fewer ranks".into()
        } else {
            cures.join(", and ")
        };
        Some(format!(
            "rank {rank} has {cores}{sharing}, but a rank on a GPU needs {FOR_A_GPU}, and its steps can take \
             several times as long: {cure}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_few_cores_are_named_with_the_launchers_flag() {
        let shortage =
            |count, ranks, set: &str| Cores { count, ranks }.shortage_under(5, |name| set.contains(name));
        assert_eq!([shortage(3, 1, ""), shortage(24, 8, "SLURM_JOB_ID")], [None, None]);
        for (count, ranks, set, parts) in [
            (1, 1, "SLURM_JOB_ID", ["rank 5 has 1 core, but", "--cpus-per-task 4"]),
            (2, 1, "OMPI_COMM_WORLD_RANK SLURM_JOB_ID", ["--bind-to none", "--cpus-per-task"]),
            (16, 8, "", ["16 cores for 8 ranks", "fewer ranks"]),
        ] {
            let message = shortage(count, ranks, set).unwrap();
            assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        }
    }
}
