//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn_ddp::{Decay, Hardware, Precision, RunConfig, ShardSize, Sharding};
use char_gpt::Sizes;
use clap::Parser;

const DEFAULT_STEPS: u64 = 2500;

/// Trains a character-level GPT across ranks.
#[derive(Parser)]
pub struct Args {
    /// Ranks to start. Leave it out under torchrun, mpirun or srun.
    #[arg(long)]
    pub ranks: Option<usize>,
    /// cpu or cuda.
    #[arg(long, default_value = "cpu")]
    pub device: Hardware,
    /// Lets ranks share GPUs, for a test run.
    #[arg(long)]
    pub share_gpus: bool,
    /// none, optimizer, gradients or parameters.
    #[arg(long, default_value = "parameters")]
    pub sharding: Sharding,
    /// Shards within groups of K ranks, and replicates across them. Without K, a machine's ranks.
    #[arg(long, value_name = "K", default_value = "world", num_args = 0..=1, default_missing_value = "machine")]
    pub shard_size: ShardSize,
    /// full or bf16.
    #[arg(long, default_value = "full")]
    pub precision: Precision,
    /// A UTF-8 text file. [default: the Apache licence]
    #[arg(long, alias = "data")]
    pub text: Option<PathBuf>,
    /// Starts from the weights of the run in this folder, on any text. With --resume, a checkpoint replaces them.
    #[arg(long, value_name = "FOLDER")]
    pub weights: Option<PathBuf>,
    /// Stops at this step.
    #[arg(long, alias = "steps", default_value_t = DEFAULT_STEPS)]
    pub max_steps: u64,
    /// Passages in one rank's micro-batch.
    #[arg(long, default_value_t = 4)]
    pub batch_size: usize,
    /// Micro-batches in a step.
    #[arg(long, default_value_t = 2)]
    pub accumulate: usize,
    /// The most characters that the model sees at once.
    #[arg(long, default_value_t = 64)]
    pub context: usize,
    /// A multiple of 32, which is the width of a head.
    #[arg(long, default_value_t = 96)]
    pub width: usize,
    /// Transformer blocks.
    #[arg(long, default_value_t = 2)]
    pub layers: usize,
    /// Seeds the weights and the order.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// The folder for the metrics, TensorBoard's events, the report, the model and checkpoints.
    /// [default: none, or runs/char-gpt with --checkpoint-every or --resume]
    #[arg(long)]
    pub out: Option<PathBuf>,
    /// Saves this often, and at the end. A run with a folder always saves when a signal stops it.
    #[arg(long, value_name = "STEPS", value_parser = clap::value_parser!(u64).range(1..))]
    pub checkpoint_every: Option<u64>,
    /// Saves nothing after a fault. On a GPU, steps can then be deferred.
    #[arg(long)]
    no_rescue: bool,
    /// Goes on from the newest checkpoint under --out, if there is one.
    #[arg(long)]
    pub resume: bool,
    /// Writes the trained model to this file, for plain Burn.
    #[arg(long)]
    pub export: Option<PathBuf>,
}

impl Args {
    pub fn check(&self) -> Result<()> {
        let Self { width, context, layers, .. } = *self;
        ensure!(
            width > 0 && width.is_multiple_of(32),
            "--width is {width}, but must be a positive multiple of 32"
        );
        ensure!(context > 0 && layers > 0, "--context and --layers must be at least 1");
        if let Some(export) = &self.export {
            let file =
                if export.extension().is_some() { export.clone() } else { export.with_extension("bpk") };
            ensure!(
                self.resume || !file.exists(),
                "{} exists: move it, or choose another --export",
                file.display()
            );
            let folder = std::path::absolute(&file)?.with_file_name("");
            let can_write = std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
            can_write.with_context(|| format!("--export {} cannot be written", file.display()))?;
        }
        Ok(())
    }

    pub fn sizes(&self, vocabulary: usize) -> Sizes {
        Sizes {
            vocabulary,
            context: self.context,
            width: self.width,
            heads: self.width / 32,
            layers: self.layers,
        }
    }

    /// The rate falls over the last fifth of the steps. A shorter run is the start of the default one.
    pub fn decay(&self) -> Decay {
        let steps = self.max_steps.max(DEFAULT_STEPS);
        Decay::StableThenLinearBySteps { from: steps - steps / 5, steps }
    }

    pub fn folder(&self) -> Option<PathBuf> {
        let saves = self.checkpoint_every.is_some() || self.resume;
        self.out.clone().or(saves.then(|| "runs/char-gpt".into()))
    }

    pub fn run(&self) -> RunConfig {
        self.folder()
            .map_or_else(RunConfig::default, RunConfig::new)
            .with_reuse_folder(false)
            .with_max_steps(self.max_steps)
            .with_checkpoint_every(self.checkpoint_every)
            .with_resume(self.resume)
            .with_rescue(!self.no_rescue)
    }
}
