//! What the driver asks of a rank. Each rank answers with a line `answer <number>`.

use burn_ddp::Sharding;
use serde::{Deserialize, Serialize};

pub const ANSWER: &str = "answer ";

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(tag = "task", rename_all = "snake_case")]
pub enum Request {
    /// Seconds a call.
    AllReduce { bytes: usize, count: usize },
    /// Seconds a step.
    Step {
        #[serde(flatten)]
        work: Work,
        trainer: Trainer,
        count: usize,
    },
    /// Seconds of a step on a global batch.
    GlobalStep(GlobalStep),
    /// Seconds of a step of the fast CIFAR-10 recipe.
    Recipe(RecipeStep),
    /// Seconds of a plain backward pass.
    Backward { work: Work },
    /// How many different GPUs the ranks have.
    Gpus,
    /// Bytes that a step moves.
    Traffic { work: Work },
    /// Slows shared memory down to this many bytes a second.
    Link { speed: Option<f64> },
    /// Peak bytes of training with Burn's AdamW.
    Memory { work: Work, sharding: Sharding },
    /// The same with the fused AdamW, and two micro-batches in a step.
    Accumulating { work: Work, sharding: Sharding },
    /// Writes the model to a file, for `Files`.
    Publish { work: Work },
    /// Peak bytes of loading that file into a sharded replica, less those of the process before it.
    Files { work: Work, exports: bool },
    /// Peak bytes of training LoRA adapters on that file's weights, which stay in bf16 if `as_stored`.
    Adapting { work: Work, trainer: Trainer, as_stored: bool },
    /// Bytes that a sample adds to the graph.
    Activations { work: Work, trainer: Trainer },
    /// Peak bytes of training, less those of the process before it. It must be a job's first request.
    Growth {
        #[serde(flatten)]
        work: Work,
    },
    /// Floating-point operations a second of a ResNet's convolutions, forward and backward.
    Convolutions { work: Work },
    /// Seconds of a forward and a backward pass through one layer.
    Layer { layer: Layer, channels_last: bool },
    /// The most floating-point operations a second that a core can do.
    Peak,
    /// Bytes on the control plane in a step, heartbeats included.
    ControlBytes { work: Work, trainer: Trainer },
    /// Exchanges in a step.
    Exchanges { work: Work, trainer: Trainer },
    /// Bytes on the control plane for so many merges, each of a value of about `bytes`.
    Merges { count: usize, bytes: usize },
    /// Seconds for a merge of a small value.
    MergeTime,
    /// Bytes of shared memory that the rank has mapped.
    SharedMemory,
    /// Waits for a fault, and answers with the rank that it names.
    Culprit,
    /// Bytes that a step brings from the ranks that hold copies of this rank's shard.
    AcrossCopies { work: Work, shard_size: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RecipeStep {
    /// That of one micro-batch.
    pub batch: usize,
    pub in_bf16: bool,
    /// Whether the whitening layer's bias trains, as it does early in a run.
    pub trains_whitening: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GlobalStep {
    /// That of one micro-batch.
    pub work: Work,
    pub micro_batches: usize,
    pub exact: bool,
    pub balance: bool,
    /// How many times as long the last rank takes.
    pub slowdown: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Work {
    pub model: Model,
    pub batch: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Model {
    Resnet20,
    Resnet56,
    Resnet18,
    /// 8 layers of 1024 × 1024.
    Mlp,
    /// 12 layers of width 768, on 256 tokens.
    Gpt,
    /// The same, on 8 tokens.
    ShortGpt,
    /// 6 layers of width 768 with 50,257 words, on 8 tokens.
    DistilGpt2,
    /// SmolLM2-135M's architecture, on this many tokens.
    Llama(usize),
    /// The same with LoRA, on packs of three chats.
    Chats,
    /// This many parameters of 16 elements.
    Tensors(usize),
    /// The same as 4 × 4 matrices.
    Matrices(usize),
    /// This many linear layers of width 4 in a chain, each with two parameters.
    Chain(usize),
    #[serde(untagged)]
    Ordinary(Ordinary),
}

/// `worker/ordinary.rs` and `torch_ordinary.py` have their layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ordinary {
    Vgg,
    /// With each batch norm and its ReLU joined by hand.
    JoinedVgg,
    ImportedResnet20,
    Resnext,
    Mobilenet,
    Vit,
    Unet,
    Dcgan,
    Conv1d,
    Lstm,
    Gru,
    Encoder,
    Seq2seq,
}

/// `worker/layers.rs` and `torch_layers.py` have their sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    Bidirectional,
    CausalDropout,
    Depthwise3,
    Depthwise7,
    GroupNorm,
    SmoothedLoss,
}

impl Work {
    pub fn name(self) -> String {
        match self.model {
            Model::Llama(_) => "llama".into(),
            Model::Ordinary(Ordinary::JoinedVgg) => "vgg".into(),
            Model::Ordinary(model) => format!("{model:?}").to_lowercase(),
            other => format!("{other:?}").to_lowercase(),
        }
    }
}

/// Those that shard or say so use AdamW, as do all on chats, and the others SGD with momentum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trainer {
    /// The framework alone, with no communication.
    Plain,
    /// As `Plain`, but the processes wait for each other after each step.
    Lockstep,
    /// Data-parallel, with the fused optimizer.
    Parallel,
    /// As `Parallel`, but on a GPU too the host waits for each step.
    Waiting,
    /// As `Parallel`, with the passes replayed as a graph.
    Replayed,
    /// As `Replayed`, in bf16. PyTorch gets its graphs from `torch.compile(mode="reduce-overhead")`.
    ReplayedBf16,
    /// As `Parallel`, in a `Run` that also logs a tensor.
    Recorded,
    /// As `Recorded`, with each step guarded.
    Guarded,
    /// As `Plain`, with Burn's AdamW.
    PlainAdamW,
    /// The same on the gradient-checkpointing device that sharded parameters use.
    CheckpointingAdamW,
    /// Data-parallel, with Burn's AdamW.
    BurnAdamW,
    /// The same with sharded parameters.
    ShardedBurnAdamW,
    /// The same on an autodiff device that does not checkpoint.
    ShardedOnPlainDevice,
    /// Data-parallel, with Burn's optimizer.
    BurnOptimizer,
    /// As `Parallel`, with PyTorch's images stored channels last.
    ChannelsLast,
    /// As `ChannelsLast`, under `torch.compile`.
    Compiled,
    /// As `Parallel`, in bf16.
    Bf16,
    /// As `Bf16`, under `torch.compile`.
    CompiledBf16,
    /// As `Parallel`, with PowerSGD at rank 4.
    PowerSgd,
    /// As `Parallel`, but nothing is sent.
    NoSync,
    /// With sharded parameters, and the fused optimizer.
    Sharded,
    /// As `Sharded`, and each block runs again in backward.
    Recomputed,
    /// Burn's built-in strategy, over this many GPUs of one process.
    BuiltIn(usize),
}
