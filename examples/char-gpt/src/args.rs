//! The command line.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn_ddp::{Decay, Flags, RunConfig, ShardedLoaderConfig};
use char_gpt::Sizes;
use clap::Parser;

const DEFAULT_STEPS: u64 = 2500;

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
    /// Stops at this step.
    #[arg(long, default_value_t = DEFAULT_STEPS)]
    pub max_steps: u64,
    /// Passages in a micro-batch.
    #[arg(long, default_value_t = 4)]
    pub batch_size: usize,
    /// Gradient accumulation: each rank's micro-batches in a step.
    #[arg(long, default_value_t = 2, conflicts_with = "global_batch")]
    accumulate: usize,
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
        Ok(())
    }

    pub fn loader(&self) -> ShardedLoaderConfig {
        let accumulation = if self.job.global_batch.is_some() { 1 } else { self.accumulate };
        let config = ShardedLoaderConfig::new(self.batch_size).with_accumulation(accumulation);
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

    /// The learning rate decays over the last fifth of the steps. A shorter run follows the default run's schedule.
    pub fn decay(&self) -> Decay {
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
