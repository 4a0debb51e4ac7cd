//! The command-line flags that most training programs need.

use std::num::{NonZeroU64, NonZeroUsize};

use burn_ddp_allreduce::{GroupConfig, Hardware};

use crate::{DdpConfig, Precision, RunConfig, ShardSize, ShardedLoaderConfig, Sharding};

/// The value of a `--batch-size` flag: a number, or `auto`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchSize {
    /// So many samples in a micro-batch.
    Fixed(NonZeroUsize),
    /// The loader's [`fit_batch_size`](crate::ShardedLoader::fit_batch_size) is to choose.
    Auto,
}

impl BatchSize {
    /// The size to build the loader with.
    pub fn initial(self) -> usize {
        if let Self::Fixed(size) = self { size.get() } else { 1 }
    }
}

impl std::str::FromStr for BatchSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "auto" {
            return Ok(Self::Auto);
        }
        text.parse().map(Self::Fixed).map_err(|_| "it must be auto, or a whole number of at least 1")
    }
}

/// Flags for the ranks, the sharding, the global batch and the checkpoints. Add them to a `clap` parser with `#[command(flatten)]`.
#[derive(Debug, Clone, clap::Args)]
#[non_exhaustive]
pub struct Flags {
    /// Ranks to start. Leave it out under torchrun, mpirun or srun.
    #[arg(long)]
    pub ranks: Option<NonZeroUsize>,
    /// cpu, cuda, or wgpu for a GPU of any maker. Ranks may differ.
    #[arg(long, default_value = "cpu")]
    pub device: Hardware,
    /// Lets ranks share GPUs, for a test run.
    #[arg(long)]
    pub share_gpus: bool,
    /// Seconds of silence after which a rank counts as dead.
    #[arg(long, default_value_t = 8.0)]
    pub heartbeat_timeout: f64,
    /// Seconds that ranks have to arrive.
    #[arg(long, default_value_t = 300.0)]
    pub join_timeout: f64,

    /// none, optimizer, gradients or parameters.
    #[arg(long, default_value = "none")]
    pub sharding: Sharding,
    /// Shards within groups of K ranks, and replicates across them. Without K, a machine's ranks.
    #[arg(long, value_name = "K", default_value = "world", num_args = 0..=1, default_missing_value = "machine")]
    pub shard_size: ShardSize,
    /// full or bf16.
    #[arg(long, default_value = "full")]
    pub precision: Precision,
    /// For slow links: compresses gradients to this rank, such as 4. It changes the optimisation.
    #[arg(long, value_name = "RANK")]
    pub power_sgd: Option<NonZeroUsize>,
    /// The samples in a step, on any number of ranks. --batch-size is then the micro-batch. [default: each rank adds its
    /// own]
    #[arg(long, value_name = "N")]
    pub global_batch: Option<NonZeroUsize>,
    /// Sums gradients exactly. With --global-batch and one batch size, any number of ranks then gives the same bits.
    #[arg(long, conflicts_with = "power_sgd")]
    pub exact: bool,
    /// Gives faster ranks more of each global batch.
    #[arg(long, requires = "global_batch")]
    pub balance: bool,
    /// Seeds the new weights, the order of the data and all random draws.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,

    /// Saves this often, and at the end. A run with a folder always saves when a signal stops it.
    #[arg(long, value_name = "STEPS")]
    pub checkpoint_every: Option<NonZeroU64>,
    /// Saves when this much time has passed since the last save. 0 turns that off. [default: 10, unless
    /// --checkpoint-every is given]
    #[arg(long, value_name = "MINUTES", allow_negative_numbers = true)]
    pub checkpoint_minutes: Option<f64>,
    /// Saves nothing after a fault, which spares each step two exchanges.
    #[arg(long)]
    pub no_rescue: bool,
    /// Resumes from the newest checkpoint in the run's folder, if there is one.
    #[arg(long)]
    pub resume: bool,
}

impl Flags {
    /// The job that the flags ask for.
    pub fn group(&self) -> GroupConfig {
        GroupConfig::new()
            .with_ranks(self.ranks.map(usize::from))
            .with_hardware(self.device)
            .with_share_gpus(self.share_gpus)
            .with_heartbeat_timeout(self.heartbeat_timeout)
            .with_join_timeout(self.join_timeout)
    }

    /// The replica that the flags ask for.
    pub fn ddp(&self) -> DdpConfig {
        DdpConfig::new()
            .with_sharding(self.sharding)
            .with_shard_size(self.shard_size)
            .with_precision(self.precision)
            .with_power_sgd(self.power_sgd.map(usize::from))
            .with_exact_sums(self.exact)
            .with_seed(self.seed)
    }

    /// `config`, with the global batch that the flags ask for.
    pub fn loader(&self, config: ShardedLoaderConfig) -> ShardedLoaderConfig {
        config.with_global_batch(self.global_batch.map(usize::from)).with_balance(self.balance)
    }

    /// `config`, saving and resuming as the flags ask.
    pub fn run(&self, config: RunConfig) -> RunConfig {
        // A program may have set the clock itself.
        let config = match self.checkpoint_minutes {
            Some(minutes) => config.with_checkpoint_minutes(minutes),
            None => config,
        };
        config
            .with_checkpoint_every(self.checkpoint_every.map(u64::from))
            .with_resume(self.resume)
            .with_rescue(!self.no_rescue)
    }
}
