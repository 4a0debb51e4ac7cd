//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn_ddp::{DdpConfig, Flags, RunConfig};
use clap::Parser;
use finetune::LlamaConfig;

/// Fine-tunes a Llama-architecture model across ranks.
#[derive(Parser)]
#[command(mut_arg("sharding", |flag| flag.default_value("parameters")))]
pub struct Args {
    /// A name on the Hugging Face Hub, or a folder with config.json, tokenizer.json and safetensors.
    #[arg(long)]
    pub model: String,
    /// UTF-8 text files. In one that ends in .jsonl or .json, each line is an object with a `text`.
    #[arg(long, required = true, num_args = 1..)]
    pub text: Vec<PathBuf>,
    /// The folder for the model, the adapter, the metrics, the report and checkpoints.
    #[arg(long, default_value = "runs/finetune")]
    pub out: PathBuf,
    /// Starts from the weights in this checkpoint, or in the newest of this folder, on any text.
    #[arg(long, value_name = "CHECKPOINTS")]
    pub weights: Option<PathBuf>,
    /// Trains only LoRA adapters of this rank.
    #[arg(long, value_name = "RANK")]
    pub lora: Option<NonZeroUsize>,
    /// Keeps only each block's input, and runs the block again in backward.
    #[arg(long)]
    pub recompute: bool,
    /// AdamW's rate, which is reached at step 5 and then stays. [default: 2e-5, or 2e-4 with --lora]
    #[arg(long, allow_negative_numbers = true)]
    lr: Option<f64>,
    /// Stops at this step. [default: after one pass over the text]
    #[arg(long)]
    max_steps: Option<u64>,
    /// The tokens in a passage.
    #[arg(long, default_value = "256")]
    pub context: NonZeroUsize,
    /// Passages in one rank's micro-batch.
    #[arg(long, default_value = "2")]
    pub batch_size: NonZeroUsize,
    /// Micro-batches in a step.
    #[arg(long, default_value = "1")]
    pub accumulate: NonZeroUsize,
    #[command(flatten)]
    pub job: Flags,
}

impl Args {
    pub fn check(&self) -> Result<()> {
        ensure!(self.lr().is_finite() && self.lr() > 0.0, "--lr is {}, but must be above 0", self.lr());
        Ok(())
    }

    pub fn check_against(&self, model: &LlamaConfig) -> Result<()> {
        let context = self.context.get();
        let most = model.max_position_embeddings;
        ensure!(context <= most, "--context is {context}, but the model was made for at most {most} tokens");
        let rank = self.lora.map_or(0, usize::from);
        let width = model.hidden_size;
        ensure!(rank <= width, "--lora is {rank}, but the model is only {width} wide");
        Ok(())
    }

    /// The manifest of one of the checkpoints, if the run resumes.
    pub fn manifest(&self) -> Option<String> {
        crate::origin::any_manifest(&self.out).filter(|_| self.job.resume)
    }

    pub fn lr(&self) -> f64 {
        self.lr.unwrap_or(if self.lora.is_some() { 2e-4 } else { 2e-5 })
    }

    /// The adapters' rank and alpha.
    pub fn lora(&self) -> Option<(usize, f64)> {
        self.lora.map(|rank| (rank.get(), 2.0 * rank.get() as f64))
    }

    pub fn ddp(&self) -> DdpConfig {
        self.job.ddp().with_max_grad_norm(1.0)
    }

    pub fn run(&self) -> RunConfig {
        let config = self.job.run(RunConfig::new(&self.out)).with_export(false).with_unit("tokens");
        match self.max_steps {
            Some(steps) => config.with_max_steps(steps),
            None => config.with_epochs(1),
        }
    }
}
