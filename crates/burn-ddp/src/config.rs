//! The settings of a replica.

use burn::tensor::{DType, Device};
use burn_ddp_allreduce::Group;
use burn_ddp_common::{from_names, json_config, setters};
use burn_ddp_common::{require, require_positive};
use serde::{Deserialize, Serialize};

use crate::error::{DdpError, Result};
use crate::shard_size::ShardSize;

/// What each of N ranks keeps only its share of. The figures are bytes for P parameters under Adam.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[doc(alias("FSDP", "ZeRO", "ZeroRedundancyOptimizer", "fully_shard"))]
pub enum Sharding {
    /// Nothing: 16P.
    #[default]
    None,
    /// Optimizer state (ZeRO 1): 8P + 8P/N.
    Optimizer,
    /// Gradients too (ZeRO 2): 4P + 12P/N.
    Gradients,
    /// Weights too (ZeRO 3, FSDP): 16P/N.
    Parameters,
}

/// Whether sharding may cut a parameter into slices, which only element-wise optimizers allow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Slicing {
    /// Where a trial at start-up shows that the optimizer gives the same result on slices.
    #[default]
    Probe,
    /// Everywhere. This declares that the optimizer treats each element alone.
    Always,
    /// Nowhere: each parameter belongs to one rank, and the optimizer never sees tiny ones joined.
    Never,
}

/// What a step does when any rank's gradient is NaN or infinite.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NonFinite {
    /// It changes nothing, and returns [`DdpError::NonFinite`] on every rank.
    #[default]
    Stop,
    /// It changes nothing, and its report says so.
    Skip,
    /// It does not look, which saves a GPU one scalar read a step.
    Ignore,
}

/// What the model computes in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[doc(alias("autocast"))]
pub enum Precision {
    /// The dtypes it was built with.
    #[default]
    Full,
    /// bf16, with the weights and optimizer state kept as they were built. Cast inputs to
    /// [`Replica::dtype`](crate::Replica::dtype).
    Bf16,
}

impl Precision {
    pub(crate) fn of(self, built: DType) -> DType {
        if self == Self::Bf16 { DType::BF16 } else { built }
    }
}

from_names!(Sharding, Precision);

/// How to train. All ranks must use the same settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DdpConfig {
    pub(crate) sharding: Sharding,
    pub(crate) shard_size: ShardSize,
    pub(crate) slicing: Slicing,
    pub(crate) keep_gathered: bool,
    pub(crate) bucket_bytes: Option<usize>,
    pub(crate) overlap: bool,
    pub(crate) max_grad_norm: Option<f64>,
    pub(crate) non_finite: NonFinite,
    pub(crate) drift_check_every: u64,
    pub(crate) precision: Precision,
    pub(crate) bf16_wire: bool,
    pub(crate) power_sgd: Option<usize>,
    pub(crate) exact_sums: bool,
    pub(crate) noise_scale: bool,
    pub(crate) noise_smoothing: f64,
    pub(crate) seed: Option<u64>,
    pub(crate) ema_decay: Option<f64>,
    pub(crate) allow_same_batches: bool,
}
json_config!(DdpConfig);

impl Default for DdpConfig {
    fn default() -> Self {
        Self {
            sharding: Sharding::None,
            shard_size: ShardSize::World,
            slicing: Slicing::Probe,
            keep_gathered: false,
            bucket_bytes: None,
            overlap: true,
            max_grad_norm: None,
            non_finite: NonFinite::Stop,
            drift_check_every: 200,
            precision: Precision::Full,
            bf16_wire: false,
            power_sgd: None,
            exact_sums: false,
            noise_scale: false,
            noise_smoothing: 0.98,
            seed: None,
            ema_decay: None,
            allow_same_batches: false,
        }
    }
}

impl DdpConfig {
    /// Plain data parallelism, with every check on.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// What is sharded. Default: nothing.
        with_sharding(sharding: Sharding);
        /// The ranks that share out one copy of what is sharded. Default: all.
        with_shard_size(shard_size: impl Into<ShardSize>);
        /// Whether sharding may cut parameters. Default: where a probe allows it.
        with_slicing(slicing: Slicing);
        /// Under [`Sharding::Parameters`], keeps gathered weights from forward to backward, which
        /// trades 4P bytes for a third of the traffic. Default: no.
        with_keep_gathered(keep_gathered: bool);
        /// The most bytes in a bucket. Default: 25 MiB, or an eighth of a model under 200 MiB, but
        /// at least 4 MiB. The first bucket holds at most 1 MiB, and the last ones shrink toward that.
        #[doc(alias("bucket_cap_mb"))]
        with_bucket_bytes(bucket_bytes: usize);
        /// Whether buckets leave while backward runs. Default: yes.
        with_overlap(overlap: bool);
        /// Clips the averaged gradient to this norm, taken over all parameters. Infinity is not
        /// allowed; a large value reports the norm without clipping. Default: none.
        #[doc(alias("clip_grad_norm_"))]
        with_max_grad_norm(max_grad_norm: impl Into<Option<f64>>);
        /// What a NaN or infinite gradient does. Default: it stops the job.
        with_non_finite(non_finite: NonFinite);
        /// How many steps pass between checks that the replicas are identical, or 0 for no checks.
        /// Default: 200.
        with_drift_check_every(drift_check_every: u64);
        /// What the model computes in. Default: what it was built with.
        with_precision(precision: Precision);
        /// Sends f32 gradients as bf16. Default: no.
        #[doc(alias("bf16_compress_hook"))]
        with_bf16_wire(bf16_wire: bool);
        /// For slow links: sends each matrix's gradient as two factors of this rank, such as 4, and carries what they
        /// leave out into the next step. This changes the optimisation. It applies without sharding, and between
        /// hybrid copies. Default: none.
        #[doc(alias("powerSGD_hook"))]
        with_power_sgd(power_sgd: impl Into<Option<usize>>);
        /// Sums gradients as 64-bit integers, so that no result depends on the order of the micro-batches or the ranks.
        /// With a [global batch](crate::ShardedLoaderConfig::with_global_batch), any number of ranks then gives the same
        /// bits. Gradients take twice the bytes, and steps are not deferred. Default: no.
        #[doc(alias("deterministic", "reproducible"))]
        with_exact_sums(exact_sums: bool);
        /// Estimates the critical batch size. Losses must come with their sample counts. Default: no.
        with_noise_scale(noise_scale: bool);
        /// The share of their past that the noise meter's averages keep at each step. Default: 0.98.
        with_noise_smoothing(noise_smoothing: f64);
        /// Seeds lazy initialisation, and then each rank's dropout. Default: a draw from rank 0's
        /// device generator.
        with_seed(seed: u64);
        /// Keeps a moving average of the weights, for [`Replica::ema`](crate::Replica::ema). It starts at the first
        /// weights, and keeps this share of itself at each step that is not skipped. Default: none.
        with_ema_decay(ema_decay: impl Into<Option<f64>>);
        /// Lets ranks train on the same batches, as a benchmark may. Default: no, so the second such step is an error.
        with_allow_same_batches(allow_same_batches: bool);
    }

    /// The device to build the model and its inputs on: the group's, with autodiff.
    ///
    /// Under [`Sharding::Parameters`] it also checkpoints gradients. Without that, Burn keeps whatever
    /// a layer derives from a gathered weight until backward, which in a transformer is every weight.
    pub fn device(&self, group: &Group) -> Device {
        let device = group.device().autodiff();
        if self.frees_weights() { device.gradient_checkpointing() } else { device }
    }

    /// How many of the group's ranks share out one copy of the state, which is 1 without sharding. Collective.
    pub fn shard_count(&self, group: &Group) -> Result<usize> {
        let count = self.shard_size.in_group(group)?;
        Ok(if self.sharding == Sharding::None { 1 } else { count })
    }

    pub(crate) fn shards_gradients(&self) -> bool {
        matches!(self.sharding, Sharding::Gradients | Sharding::Parameters)
    }

    pub(crate) fn frees_weights(&self) -> bool {
        self.sharding == Sharding::Parameters && !self.keep_gathered
    }

    pub(crate) fn agree(&self, group: &Group) -> Result<()> {
        self.validate().map_err(DdpError::Config)?;
        // Only rank 0's seed counts, so ranks may differ in it.
        crate::job::agree::on_settings(group, "DdpConfig", &Self { seed: None, ..self.clone() })
    }

    fn validate(&self) -> Result<(), String> {
        require(self.bucket_bytes != Some(0), "bucket_bytes", 0, "at least 1")?;
        require(self.shard_size != ShardSize::Ranks(0), "shard_size", 0, "at least 1")?;
        require(self.power_sgd != Some(0), "power_sgd", 0, "at least 1")?;
        let smoothing = self.noise_smoothing;
        require((0.0..1.0).contains(&smoothing), "noise_smoothing", smoothing, "at least 0 and below 1")?;
        let decay = self.ema_decay.unwrap_or(0.0);
        require((0.0..1.0).contains(&(decay as f32)), "ema_decay", decay, "at least 0 and below 1")?;
        self.max_grad_norm.map_or(Ok(()), |norm| require_positive("max_grad_norm", norm))
    }
}
