//! The command line.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn_ddp::{BatchSize, Best, DdpConfig, Flags, RunConfig};
use clap::builder::{RangedU64ValueParser, Resettable};
use resnet_cifar::Architecture;

use super::data::Edition;

fn positive<T: TryFrom<u64> + Clone + Send + Sync>() -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(1..)
}

fn rate(text: &str) -> Result<f64> {
    let rate: f64 = text.parse()?;
    ensure!(rate.is_finite() && rate > 0.0, "it must be a finite number above 0");
    Ok(rate)
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum RecipeName {
    /// A ResNet under SGD, as He et al. (2015) train it.
    Resnet,
    /// Keller Jordan's network under Muon: 94% on CIFAR-10 in 8 epochs, at a global batch of 2,000.
    Fast,
}

/// Trains a ResNet on CIFAR, or without --data on the built-in 8x8 digits, across ranks.
#[derive(clap::Parser)]
#[command(name = "resnet-cifar")]
// The fast recipe has a global batch without the flag, so `check` has this rule.
#[command(mut_arg("balance", |flag| flag.requires(Resettable::Reset)))]
pub struct Args {
    /// CIFAR-10 or CIFAR-100 in the binary format: its folder, that folder's parent, or its .tar.gz.
    #[arg(long)]
    pub data: Option<PathBuf>,
    /// Fetches the data into --data, or into ./data, unless it is there.
    #[arg(long, num_args = 0..=1, default_missing_value = "cifar10")]
    pub download: Option<Edition>,
    /// Where --download finds the archives.
    #[arg(long, default_value = "https://www.cs.toronto.edu/~kriz")]
    pub mirror: String,
    /// What to train, and how.
    #[arg(long, default_value = "resnet")]
    pub recipe: RecipeName,
    /// The network to train. [default: resnet20 for CIFAR, resnet8 for the digits]
    #[arg(long)]
    pub model: Option<Architecture>,
    /// Starts from a saved model, such as a run's model.bpk. With --resume, a checkpoint replaces it.
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// Samples in a micro-batch, or under a global batch `auto` for the most that fit in memory.
    /// [default: 128 for CIFAR, 32 for the digits; in the fast recipe 250, or on GPUs without --exact and --balance a rank's whole share]
    #[arg(long)]
    pub batch_size: Option<BatchSize>,
    /// Gradient accumulation: each rank's micro-batches in a step.
    #[arg(long, default_value_t = 1, conflicts_with = "global_batch", value_parser = positive::<usize>())]
    pub accumulate: usize,
    /// Epochs to train for. A ResNet's learning rate drops tenfold after half and three quarters of them.
    /// [default: 164 for CIFAR, 12 for the digits, 8 in the fast recipe]
    #[arg(long, value_parser = positive::<u64>())]
    pub epochs: Option<u64>,
    /// Stops at this step, without changing the schedule. 0 only evaluates. With --grow-batch, it counts steps of the
    /// first size.
    #[arg(long)]
    pub max_steps: Option<u64>,
    /// The learning rate at a global batch of 128 samples. [default: 0.1]
    #[arg(long, value_parser = rate, allow_negative_numbers = true)]
    pub lr: Option<f64>,
    /// Epochs over which the learning rate rises to its scaled value.
    /// [default: 5, or a fifth of a shorter run; 0 unless the learning rate is scaled up]
    #[arg(long)]
    pub warmup_epochs: Option<f64>,
    /// Does not scale the learning rate, whatever the global batch.
    #[arg(long)]
    pub no_lr_scaling: bool,
    /// Multiplies the global batch where the learning rate would drop, up to this many samples.
    #[arg(long, value_name = "MAX")]
    pub grow_batch: Option<usize>,
    /// On a GPU, launches each forward and backward pass as one CUDA graph.
    #[arg(long)]
    pub replay: bool,
    /// Estimates the critical batch size. Needs two micro-batches in a step, over all ranks.
    #[arg(long)]
    pub noise_scale: bool,
    /// The folder for the metrics, TensorBoard's events, the report, the models and checkpoints.
    /// It must hold no finished run. [default: runs/resnet-cifar, whose last run is moved to earlier-N]
    #[arg(long)]
    out: Option<PathBuf>,
    #[command(flatten)]
    pub job: Flags,
}

impl Args {
    pub fn check(&self) -> Result<()> {
        let only_for_resnets = [
            ("--model", self.model.is_some()),
            ("--accumulate", self.accumulate > 1),
            ("--lr", self.lr.is_some()),
            ("--warmup-epochs", self.warmup_epochs.is_some()),
            ("--grow-batch", self.grow_batch.is_some()),
            ("--no-lr-scaling", self.no_lr_scaling),
        ];
        for (flag, is_given) in only_for_resnets {
            ensure!(!is_given || self.recipe == RecipeName::Resnet, "--recipe fast takes no {flag}");
        }
        let has_global_batch = self.job.global_batch.is_some() || self.recipe == RecipeName::Fast;
        let need_global_batch = [
            ("--batch-size auto", self.fits_batch_size()),
            ("--balance", self.job.balance),
            ("--grow-batch", self.grow_batch.is_some()),
        ];
        for (flag, is_given) in need_global_batch {
            ensure!(!is_given || has_global_batch, "{flag} needs --global-batch");
        }
        Ok(())
    }

    pub fn fits_batch_size(&self) -> bool {
        self.batch_size == Some(BatchSize::Auto)
    }

    pub fn ddp(&self) -> DdpConfig {
        self.job.ddp().with_noise_scale(self.noise_scale)
    }

    pub fn run(&self) -> RunConfig {
        self.job
            .run(RunConfig::new(self.out.clone().unwrap_or("runs/resnet-cifar".into())))
            .with_reuse_folder(self.out.is_none())
            .with_max_steps(self.max_steps)
            .with_best(Best::Highest("test_accuracy".into()))
    }
}
