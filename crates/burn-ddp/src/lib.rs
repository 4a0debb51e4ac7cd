//! Data-parallel training for [Burn](https://burn.dev). Every rank starts from the same weights,
//! computes on its share of the batch, averages gradients while backward is still running, and
//! takes the same step.
//!
//! ```
//! use burn::{optim::SgdConfig, tensor::{Distribution, Tensor}};
//! use burn_ddp::nn::LinearConfig; // in place of burn::nn, for the fused layers
//! use burn_ddp::{DdpConfig, GroupConfig};
//!
//! // Joins a launcher's job. With `.with_ranks(2)` it starts the ranks itself.
//! let group = GroupConfig::new().init()?;
//! let device = group.device().autodiff();
//! let model = LinearConfig::new(4, 1).init(&device);
//! let mut replica = DdpConfig::new().init(&group, model, SgdConfig::new().init())?;
//! for _ in 0..10 {
//!     let x = Tensor::<2>::random([32, 4], Distribution::Default, &device);
//!     let loss = (replica.model().forward(x.clone()) - x.sum_dim(1)).square().mean();
//!     replica.step(0.1, loss)?;
//! }
//! # Ok::<(), burn_ddp::DdpError>(())
//! ```
//!
//! # Ranks and collectives
//!
//! | To | Use |
//! |---|---|
//! | start or join a job | [`GroupConfig`], [`Hardware`], [`Transport`] |
//! | all-reduce, gather or broadcast | [`Group`], [`Reduce`], [`Pending`], [`Counters`] |
//! | compute a loss over all ranks' samples | [`differentiable`], [`SyncBatchNorm`] |
//!
//! # Training
//!
//! | To | Use |
//! |---|---|
//! | train a model | [`DdpConfig`], [`Replica`], [`MicroBatch`] |
//! | use bf16, or skip steps with a NaN | [`Precision`], [`NonFinite`] |
//! | read a step's result | [`StepReport`], [`DeferredStep`], [`StepMode`], [`WaitReason`] |
//! | train several replicas from one loss | [`Together`] |
//! | evaluate or export an EMA of the weights | [`Ema`] |
//! | keep your own loop and optimizer | [`Reducer`] |
//! | make a step faster with fused kernels | [`nn`], or [`layers`] for the joined forms |
//! | replay forward and backward as one CUDA graph | [`Replay`], [`ReplayInputs`] |
//!
//! # Optimizers and learning rates
//!
//! | To | Use |
//! |---|---|
//! | choose an optimizer | [`Optimizer`], [`FusedOptimizer`], [`FusedSgdConfig`], [`FusedAdamWConfig`], [`FusedMuonConfig`] |
//! | clip gradients in your own loop | [`clip_global_norm`] |
//! | scale, warm up and decay the learning rate | [`LrScalingConfig`], [`LrScaling`], [`ScalingRule`], [`Decay`], [`BatchPlan`] |
//! | grow the batch in place of that decay | [`BatchGrowth`], [`ShardedLoader::grow_batch`] |
//! | estimate the critical batch size | [`NoiseScale`], [`NoiseMeter`] |
//!
//! # Sharding and memory
//!
//! | To | Use |
//! |---|---|
//! | shard state, as ZeRO, FSDP and HSDP do | [`Sharding`], [`ShardSize`], [`Slicing`] |
//! | recompute activations in backward | [`recompute`] |
//! | take the largest micro-batch that fits | [`ShardedLoader::fit_batch_size`] |
//! | estimate and measure memory | [`MemoryEstimate`], [`activation_bytes`], [`peak_bytes`] |
//!
//! # Data
//!
//! | To | Use |
//! |---|---|
//! | shard a dataset, with workers and augmentation | [`ShardedLoaderConfig`], [`ShardedLoader`], [`Batches`], [`Remainder`], [`SampleRng`] |
//! | get only a rank's indices for an epoch | [`DistributedSampler`] |
//! | read data that has no length | [`StreamLoaderConfig`], [`StreamLoader`], [`Stream`], [`Items`], [`TextLines`] |
//! | write one loop for both loaders | [`Loader`] |
//! | refuse to resume on changed files | [`Source`] |
//! | get the same weights on any number of ranks | [`ShardedLoaderConfig::with_global_batch`], [`DdpConfig::with_exact_sums`] |
//! | store tokenised texts and chats | [`TokenWriter`], [`TokenDataset`], [`TokenRecord`] |
//! | pack them into batches | [`PackedDataset`], [`Pack`], [`Cuts`], [`PackBatcher`], [`PackedBatch`] |
//!
//! # Runs and checkpoints
//!
//! | To | Use |
//! |---|---|
//! | get progress, checkpoints, resuming and a report | [`RunConfig`], [`Run`] |
//! | log metrics, and keep the model that evaluates best | [`Metric`], [`StepMetrics`], [`Best`] |
//! | lose only one step to a fault | [`Run::step`] |
//! | reserve disk space for an export | [`Reserve`] |
//! | save and resume without a run | [`CheckpointConfig`], [`Checkpointer`] |
//! | checkpoint a schedule or your own state | [`Extra`], [`Checkpointed`], [`Resumable`], [`ResumableSchedule`], [`PerRank`] |
//! | load a checkpoint into a plain model | [`load_checkpoint`], [`load_weights`] |
//!
//! # Fine-tuning
//!
//! | To | Use |
//! |---|---|
//! | load and export safetensors | [`SafetensorsConfig`], [`Contents`] |
//! | train LoRA adapters | [`apply_lora`] |
//!
//! # Errors
//!
//! | Error | From |
//! |---|---|
//! | [`DdpError`] | training, data and checkpoints |
//! | [`GroupError`], [`LaunchError`], [`Fault`] | starting a job, collectives, and lost ranks |
//! | [`OptimError`] | schedules and optimizers |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs over NCCL |
//! | `wgpu` | GPUs of any maker, through Vulkan or Metal |
//! | `train` | the `train` module, for Burn's `Learner`: `train::distribute`, `train::backward` and `train::SharedOutput` |
//! | `clap` | `Flags`, the command-line flags that the examples have in common |
//! | `cubecl-cpu` | CubeCL's CPU runtime, which runs the GPU kernels without a GPU |

// Each module may use only those that are listed in a later group.
#[cfg(feature = "train")]
pub mod train;

#[cfg(feature = "clap")]
mod flags;

mod batch_size;
mod run;

mod checkpointer;
pub mod differentiable;
mod frozen;
mod memory;
mod reducer;
mod replay;
mod sync_batch_norm;

mod replica;

mod step;

mod files;

mod checkpoint;
mod reduce;
mod update;

mod comm;

mod autodiff;
mod tokens;

mod data;
mod params;

mod strategy;

mod config;
mod extra;
mod room;
mod seed;
mod whole_file;

mod shard_size;

mod gpu_trial;
mod job;

mod error;

pub use autodiff::recompute::recompute;
pub use burn_ddp_allreduce::{
    Counters, Fault, Group, GroupConfig, GroupError, Hardware, LaunchError, Pending, Reduce, Transport,
};
#[doc(inline)]
pub use burn_ddp_layers as layers;
#[doc(inline)]
pub use burn_ddp_layers::nn;
pub use burn_ddp_optim::{
    BatchGrowth, BatchPlan, Decay, FusedAdamWConfig, FusedMuonConfig, FusedOptimizer, FusedSgdConfig,
    LrScaling, LrScalingConfig, NoiseMeter, NoiseScale, OptimError, ScalingRule, clip_global_norm,
};
pub use checkpoint::{load_checkpoint, load_weights};
pub use checkpointer::{CheckpointConfig, Checkpointer};
pub use config::{DdpConfig, NonFinite, Precision, Sharding, Slicing};
pub use data::{
    Batches, DistributedSampler, Items, Loader, Remainder, SampleRng, ShardedLoader, ShardedLoaderConfig,
    Source, Stream, StreamLoader, StreamLoaderConfig, TextLines,
};
pub use error::DdpError;
pub use extra::{Checkpointed, Extra, PerRank, Resumable, ResumableSchedule};
pub use files::{Contents, SafetensorsConfig};
#[cfg(feature = "clap")]
pub use flags::{BatchSize, Flags};
pub use memory::{MemoryEstimate, activation_bytes, peak_bytes};
pub use params::lora::apply_lora;
pub use reducer::Reducer;
pub use replay::{Replay, ReplayInputs};
pub use replica::{Ema, Replica, Together};
pub use run::{Best, Metric, Reserve, Run, RunConfig, StepMetrics};
pub use shard_size::ShardSize;
pub use step::{DeferredStep, MicroBatch, StepMode, StepReport};
pub use strategy::WaitReason;
pub use sync_batch_norm::SyncBatchNorm;
pub use tokens::{
    Cuts, Pack, PackBatcher, PackedBatch, PackedDataset, TokenDataset, TokenRecord, TokenWriter,
};
pub use update::Optimizer;
