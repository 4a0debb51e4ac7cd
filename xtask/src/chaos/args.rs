//! The command line, and the job that it asks for after each fault.

use std::fmt;
use std::path::PathBuf;

use rand::seq::IndexedRandom;
use rand::{RngExt, rngs::ChaCha8Rng};

const STAGES: [&str; 4] = ["none", "optimizer", "gradients", "parameters"];
const BATCH_SIZE: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 100)]
    pub(super) faults: usize,
    #[arg(long, default_value_t = 0)]
    pub(super) seed: u64,
    /// With --resize, the most. [default: 2, or 3 with --rescue, or 8 with --resize]
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..))]
    ranks: Option<u8>,
    /// none, optimizer, gradients or parameters. [default: optimizer, or none with --rescue, or any with --resize]
    #[arg(long)]
    sharding: Option<String>,
    /// Shards within groups of K ranks, and replicates across them.
    #[arg(long, value_name = "K", conflicts_with = "resize")]
    shard_size: Option<u8>,
    /// Restarts on a random number of ranks and shard size after each fault, with a global batch and exact sums. The
    /// weights must equal those of one undisturbed rank.
    #[arg(long)]
    pub(super) resize: bool,
    /// Has no periodic checkpoints, and checks that no fault repeats more than one step, unless it has
    /// cut an evaluation short. With three copies of
    /// each shard, half of the faults are followed by a second, which hits a survivor as it saves.
    #[arg(long)]
    pub(super) rescue: bool,
    /// Disturbs the example `plateau`, whose learning rate follows its count of right answers, and not resnet-cifar.
    /// A third of the faults are aimed at its evaluations.
    #[arg(long)]
    pub(super) plateau: bool,
    /// The example, already built.
    #[arg(long)]
    pub(super) program: Option<PathBuf>,
}

impl Args {
    fn most_ranks(&self) -> u8 {
        let usual = if self.rescue { 3 } else { 2 };
        self.ranks.unwrap_or(if self.resize { 8 } else { usual })
    }

    /// The example's flags that are the same in every job.
    pub(super) fn common_flags(&self) -> String {
        let flags =
            format!("--epochs 100000 --batch-size {BATCH_SIZE} --heartbeat-timeout 2 --join-timeout 4");
        if self.resize {
            format!(
                "{flags} --global-batch {} --exact --balance",
                BATCH_SIZE * usize::from(self.most_ranks())
            )
        } else {
            flags
        }
    }

    /// That of the next job.
    pub(super) fn layout(&self, rng: &mut ChaCha8Rng) -> Layout<'_> {
        let most = self.most_ranks();
        if !self.resize {
            let sharding = self.sharding.as_deref().unwrap_or(if self.rescue { "none" } else { "optimizer" });
            return Layout { ranks: most, sharding, shard_size: self.shard_size.unwrap_or(most) };
        }
        // The survivors can save only if each shard has a second copy.
        let least_copies = if self.rescue { 2 } else { 1 };
        let ranks = rng.random_range(least_copies..=most);
        let sizes: Vec<_> = (1..=ranks / least_copies).filter(|size| ranks.is_multiple_of(*size)).collect();
        Layout {
            ranks,
            sharding: self.sharding.as_deref().unwrap_or(STAGES[rng.random_range(0..STAGES.len())]),
            shard_size: *sizes.choose(rng).expect("1 divides any number"),
        }
    }
}

/// A job's ranks, and how they shard. It prints as the example's flags.
#[derive(Clone, Copy)]
pub(super) struct Layout<'a> {
    pub(super) ranks: u8,
    sharding: &'a str,
    shard_size: u8,
}

impl Layout<'_> {
    pub(super) const ALONE: Self = Self { ranks: 1, sharding: "none", shard_size: 1 };

    /// How many ranks hold each shard.
    pub(super) fn copies(self) -> u8 {
        if self.sharding == "none" { self.ranks } else { self.ranks / self.shard_size.max(1) }
    }
}

impl fmt::Display for Layout<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--ranks {} --sharding {}", self.ranks, self.sharding)?;
        if self.sharding != "none" {
            write!(f, " --shard-size {}", self.shard_size)?;
        }
        Ok(())
    }
}
