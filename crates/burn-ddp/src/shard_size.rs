//! How many ranks share out one copy of the state.

use std::str::FromStr;
use std::sync::Once;

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::{is_resized_from, say};
use serde::{Deserialize, Serialize};

use crate::error::{DdpError, Result};
use crate::job::Job;

/// The ranks that [`Sharding`](crate::Sharding) divides the state among. With fewer than all, it is *hybrid*: each
/// run of so many ranks holds one copy, and only a rank's shard of the gradient travels between copies.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, derive_more::From)]
#[serde(rename_all = "snake_case", expecting = "`world`, `machine` or a number of ranks")]
#[non_exhaustive]
#[doc(alias("HSDP", "DeviceMesh"))]
pub enum ShardSize {
    /// All of them.
    #[default]
    World,
    /// Those of one machine.
    Machine,
    /// So many, which must divide the world size. If an elastic job then has a world size that they do not divide, it
    /// takes the next larger number that does, or else all ranks.
    #[serde(untagged)]
    #[from]
    Ranks(usize),
}

impl FromStr for ShardSize {
    type Err = DdpError;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.parse()) {
            ("world", _) => Ok(Self::World),
            ("machine", _) => Ok(Self::Machine),
            (_, Ok(ranks @ 1..)) => Ok(Self::Ranks(ranks)),
            _ => Err(DdpError::Config("a shard size is `world`, `machine` or a number from 1".into())),
        }
    }
}

impl ShardSize {
    /// The number of ranks, if all `world_size` are on one machine.
    pub(crate) fn among(self, world_size: usize) -> Result<usize> {
        match self {
            Self::Ranks(ranks) if world_size.is_multiple_of(ranks) => Ok(ranks),
            Self::Ranks(ranks) if is_resized_from(|planned| planned.is_multiple_of(ranks)) => {
                Ok(fit(ranks, world_size))
            }
            Self::Ranks(ranks) => Err(DdpError::Config(format!(
                "a shard size of {ranks} does not divide the world size, which is {world_size}"
            ))),
            Self::World | Self::Machine => Ok(world_size),
        }
    }

    /// Collective.
    pub(crate) fn in_group(self, group: &Group) -> Result<usize> {
        match self {
            Self::Machine => {
                ranks_per_machine(&Job::of(group).exchange("machines")?.all_gather(&group.machine())?)
                    .map_err(|problem| {
                        DdpError::Config(format!(
                            "the shard size is `machine`, but {problem}: give a number of ranks"
                        ))
                    })
            }
            _ => {
                let world_size = group.world_size();
                let size = self.among(world_size)?;
                if let Self::Ranks(asked) = self
                    && asked != size
                {
                    static SAID: Once = Once::new();
                    let line = format!(
                        "the job now has {world_size} ranks, so its shard size is {size}, not {asked}"
                    );
                    SAID.call_once(|| say::warn_for_job(line));
                }
                Ok(size)
            }
        }
    }
}

/// A smaller size would need more memory on each rank than the user has planned for.
fn fit(ranks: usize, world_size: usize) -> usize {
    (ranks..world_size).find(|size| world_size.is_multiple_of(*size)).unwrap_or(world_size)
}

/// From each rank's machine.
fn ranks_per_machine(machines: &[usize]) -> Result<usize, String> {
    let count = |machine: usize| machines.iter().filter(|theirs| **theirs == machine).count();
    let size = count(machines[0]);
    let mut first = 0;
    for run in machines.chunk_by(PartialEq::eq) {
        if run.len() != count(run[0]) {
            return Err(format!("the ranks of rank {first}'s machine are not consecutive"));
        }
        if run.len() != size {
            return Err(format!("rank 0's machine has {size} ranks, and rank {first}'s has {}", run.len()));
        }
        first += size;
    }
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn machines_must_have_equal_runs_of_ranks() {
        assert_eq!(ranks_per_machine(&[0, 0, 2, 2, 4, 4]), Ok(2));
        assert!(ranks_per_machine(&[0, 1, 0, 1]).unwrap_err().contains("not consecutive"));
        assert!(ranks_per_machine(&[0, 0, 2]).unwrap_err().contains("2 ranks, and rank 2's has 1"));
    }

    #[test]
    fn a_resized_job_takes_the_next_shard_size_that_divides_its_ranks() {
        assert_eq!([2, 4, 5, 8, 10].map(|world_size| fit(3, world_size)), [2, 4, 5, 4, 5]);
    }

    #[test]
    fn a_flag_and_json_spell_it_alike() {
        for (flag, json) in [("world", "\"world\""), ("machine", "\"machine\""), ("4", "4")] {
            assert_eq!(serde_json::to_string(&flag.parse::<ShardSize>().unwrap()).unwrap(), json);
            assert_eq!(serde_json::from_str::<ShardSize>(json).unwrap(), flag.parse().unwrap());
        }
        assert!("0".parse::<ShardSize>().is_err());
    }
}
