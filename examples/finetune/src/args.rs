//! The command line.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn::tensor::DType;
use burn_ddp::{BatchSize, DdpConfig, Flags, RunConfig};
use burn_ddp_llm::{DataConfig, Format, PretrainedConfig, PublishConfig};
use clap::Parser;

use crate::recipe::Fall;

/// The dtype of the exported weights.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum ExportType {
    /// Exact.
    F32,
    /// Half the size. It rounds away much of what a short run has changed.
    Bf16,
}

/// Fine-tunes a Llama, a Mistral or a Qwen across ranks.
#[derive(Parser)]
#[command(mut_arg("sharding", |flag| flag.default_value("parameters")))]
pub struct Args {
    /// A name on the Hugging Face Hub, or a folder with config.json, tokenizer.json and safetensors.
    #[arg(long)]
    pub model: String,
    /// Files or folders of text, JSON Lines, JSON arrays or Parquet. A record has `messages`, `conversations`, a
    /// `prompt` and a `completion`, an `instruction` and an `output`, or a `text`.
    #[arg(long, required = true, num_args = 1..)]
    pub text: Vec<PathBuf>,
    /// Files or folders to evaluate the model on, instead of a held-out share of --text.
    #[arg(long, num_args = 1.., value_name = "FILE")]
    pub validation: Vec<PathBuf>,
    /// How to read all files but Parquet: text or json. [default: by their names]
    #[arg(long)]
    pub format: Option<Format>,
    /// A Jinja file to render chats with, instead of the model's own template.
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// The folder for the model, the adapter, the metrics, the report and checkpoints.
    #[arg(long, default_value = "runs/finetune")]
    pub out: PathBuf,
    /// Shows a few records with their trained tokens marked, and the counts. It loads no weights, and trains nothing.
    #[arg(long)]
    pub dry_run: bool,

    /// Trains only LoRA adapters of this rank.
    #[arg(long, value_name = "RANK")]
    pub lora: Option<NonZeroUsize>,
    /// Continues training the LoRA adapter in this folder, from PEFT or an earlier run.
    #[arg(long, value_name = "FOLDER")]
    pub adapter: Option<PathBuf>,
    /// Starts from the weights in this checkpoint, or in the newest of this folder, on any data.
    #[arg(long, value_name = "CHECKPOINTS")]
    pub weights: Option<PathBuf>,
    /// Activation checkpointing: keeps only each block's input, and runs the block again in backward.
    #[arg(long)]
    pub recompute: bool,

    /// The peak learning rate. [default: 2e-5, or 2e-4 with LoRA]
    #[arg(long, allow_negative_numbers = true)]
    lr: Option<f64>,
    /// The steps over which the learning rate rises from zero. [default: 3% of the run]
    #[arg(long, value_name = "STEPS")]
    pub warmup: Option<u64>,
    /// How the learning rate decays to zero after warmup. [default: linear]
    #[arg(long)]
    pub decay: Option<Fall>,
    /// Multiplies the global batch as the learning rate decays, up to this many packs.
    #[arg(long, value_name = "MAX", requires = "global_batch")]
    pub grow_batch: Option<usize>,
    /// AdamW's weight decay. Norms and biases have none.
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    pub weight_decay: f64,
    /// Epochs to train for. [default: 1, unless --max-steps is given]
    #[arg(long)]
    epochs: Option<NonZeroU64>,
    /// Stops at this step. With --grow-batch, it counts steps of the first size.
    #[arg(long)]
    pub max_steps: Option<u64>,
    /// Steps between evaluations on the held-out data. [default: a quarter of the run, from 10 to 500 steps]
    #[arg(long, value_name = "STEPS")]
    pub eval_every: Option<NonZeroU64>,

    /// The tokens in a pack. [default: 256, or as many up to 2048 as the longest chat needs]
    #[arg(long)]
    pub context: Option<usize>,
    /// Packs in a micro-batch, or under a global batch `auto` for the most that fit in memory.
    #[arg(long, default_value = "2")]
    pub batch_size: BatchSize,
    /// Gradient accumulation: each rank's micro-batches in a step.
    #[arg(long, default_value = "1", conflicts_with = "global_batch")]
    pub accumulate: NonZeroUsize,
    /// Estimates the critical batch size. Needs two micro-batches in a step, over all ranks.
    #[arg(long)]
    noise_scale: bool,

    /// The dtype of the exported model's weights.
    #[arg(long, default_value = "f32")]
    export_dtype: ExportType,
    /// The largest exported file, in GB. A larger model is split into several files, with an index.
    #[arg(long, default_value_t = 5.0, value_name = "GB", allow_negative_numbers = true)]
    export_file_size: f64,
    #[command(flatten)]
    pub job: Flags,
}

impl Args {
    pub fn check(&self) -> Result<()> {
        for (flag, value) in [("--lr", self.lr()), ("--export-file-size", self.export_file_size)] {
            ensure!(value.is_finite() && value > 0.0, "{flag} is {value}, but must be above 0");
        }
        let decay = self.weight_decay;
        ensure!(decay.is_finite() && decay >= 0.0, "--weight-decay is {decay}, but must be at least 0");
        ensure!(
            self.batch_size != BatchSize::Auto || self.job.global_batch.is_some(),
            "--batch-size auto needs --global-batch"
        );
        Ok(())
    }

    pub fn pretrained(&self) -> PretrainedConfig {
        let config = PretrainedConfig::new(&self.model).with_chat_template(self.chat_template.clone());
        config.with_lora(self.lora.map(usize::from)).with_adapter(self.adapter.clone())
    }

    pub fn data(&self) -> DataConfig {
        let config = DataConfig::new(&self.text, &self.out).with_validation(self.validation.clone());
        config.with_format(self.format).with_context(self.context)
    }

    pub fn publishing(&self) -> PublishConfig {
        let dtype = match self.export_dtype {
            ExportType::F32 => DType::F32,
            ExportType::Bf16 => DType::BF16,
        };
        let most_bytes = (self.export_file_size * 1e9).ceil() as u64;
        PublishConfig::new(&self.out).with_dtype(dtype).with_max_file_bytes(most_bytes)
    }

    pub fn has_lora(&self) -> bool {
        self.lora.is_some() || self.adapter.is_some()
    }

    pub fn lr(&self) -> f64 {
        self.lr.unwrap_or(if self.has_lora() { 2e-4 } else { 2e-5 })
    }

    pub fn epochs(&self) -> Option<u64> {
        self.epochs.map(u64::from).or(self.max_steps.is_none().then_some(1))
    }

    pub fn ddp(&self) -> DdpConfig {
        self.job.ddp().with_max_grad_norm(1.0).with_noise_scale(self.noise_scale)
    }

    pub fn run(&self) -> RunConfig {
        let config = self.job.run(RunConfig::new(&self.out)).with_export(false).with_unit("tokens");
        config.with_max_steps(self.max_steps).with_epochs(self.epochs())
    }
}
