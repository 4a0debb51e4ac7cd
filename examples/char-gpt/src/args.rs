//! The command line.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn_ddp::{BatchSize, Decay, Flags, RunConfig, ShardedLoaderConfig};
use char_gpt::Sizes;
use clap::Parser;

const DEFAULT_STEPS: u64 = 2500;
pub const WARMUP_STEPS: u64 = 10;

/// Trains a character-level GPT across ranks.
#[derive(Parser)]
#[command(mut_arg("sharding", |flag| flag.default_value("parameters")))]
pub struct Args {
    /// A UTF-8 text file. [default: the Apache licence]
    #[arg(long)]
    pub text: Option<PathBuf>,
    /// Starts from the weights of the run in this folder, on any text. With --resume, a checkpoint replaces them.
    #[arg(long, value_name = "FOLDER")]
    pub weights: Option<PathBuf>,
    /// Stops at this step. With --grow-batch, it counts steps of the first size.
    #[arg(long, default_value_t = DEFAULT_STEPS)]
    pub max_steps: u64,
    /// Passages in a micro-batch, or under a global batch `auto` for the most that fit in memory.
    #[arg(long, default_value = "4")]
    pub batch_size: BatchSize,
    /// Gradient accumulation: each rank's micro-batches in a step.
    #[arg(long, default_value_t = 2, conflicts_with = "global_batch")]
    accumulate: usize,
    /// The learning rate at a global batch of 16 passages. It follows the square root of the batch.
    #[arg(long, default_value_t = 2e-3, allow_negative_numbers = true)]
    pub lr: f64,
    /// Lowers the learning rate along a cosine over the whole run, and not in its last fifth.
    #[arg(long)]
    cosine: bool,
    /// Multiplies the global batch as the learning rate falls, up to this many passages. It implies --cosine.
    #[arg(long, value_name = "MAX", requires = "global_batch")]
    pub grow_batch: Option<usize>,
    /// Estimates the gradient noise scale, in characters. Needs two micro-batches in a step, over all ranks.
    #[arg(long)]
    pub noise_scale: bool,
    /// The most characters that the model sees at once.
    #[arg(long, default_value_t = 64)]
    pub context: usize,
    /// The embedding width. It must be a multiple of 32, the width of an attention head.
    #[arg(long, default_value_t = 96)]
    pub width: usize,
    /// The number of transformer blocks.
    #[arg(long, default_value_t = 2)]
    pub layers: usize,
    /// The dropout probability in the transformer blocks.
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    dropout: f64,
    /// The folder for the metrics, TensorBoard's events, the report, the model and checkpoints.
    /// [default: none, or runs/char-gpt with --checkpoint-every, --checkpoint-minutes or --resume]
    #[arg(long)]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub job: Flags,
}

impl Args {
    pub fn check(&self) -> Result<()> {
        let Self { width, context, layers, dropout, .. } = *self;
        ensure!(
            width > 0 && width.is_multiple_of(32),
            "--width is {width}, but must be a positive multiple of 32"
        );
        ensure!(context > 0 && layers > 0, "--context and --layers must be at least 1");
        ensure!((0.0..1.0).contains(&dropout), "--dropout is {dropout}, but must be at least 0 and below 1");
        ensure!(
            self.batch_size != BatchSize::Auto || self.job.global_batch.is_some(),
            "--batch-size auto needs --global-batch"
        );
        Ok(())
    }

    pub fn loader(&self) -> ShardedLoaderConfig {
        let accumulation = if self.job.global_batch.is_some() { 1 } else { self.accumulate };
        let config = ShardedLoaderConfig::new(self.batch_size.initial()).with_accumulation(accumulation);
        self.job.loader(config).with_shuffle(self.job.seed)
    }

    pub fn sizes(&self, vocabulary: usize) -> Sizes {
        Sizes {
            vocabulary,
            context: self.context,
            width: self.width,
            heads: self.width / 32,
            layers: self.layers,
            dropout: self.dropout,
        }
    }

    /// By default the learning rate decays over the last fifth of the steps. A shorter run follows the default run's schedule.
    pub fn decay(&self) -> Decay {
        if self.cosine || self.grow_batch.is_some() {
            return Decay::CosineBySteps { steps: self.max_steps.max(2 * WARMUP_STEPS) };
        }
        let steps = self.max_steps.max(DEFAULT_STEPS);
        Decay::StableThenLinearBySteps { from: steps - steps / 5, steps }
    }

    pub fn folder(&self) -> Option<PathBuf> {
        let saves =
            self.job.checkpoint_every.is_some() || self.job.checkpoint_minutes.is_some() || self.job.resume;
        self.out.clone().or(saves.then(|| "runs/char-gpt".into()))
    }

    pub fn run(&self) -> RunConfig {
        self.job
            .run(self.folder().map_or_else(RunConfig::default, RunConfig::new))
            .with_reuse_folder(false)
            .with_unit("characters")
            .with_max_steps(self.max_steps)
    }
}
