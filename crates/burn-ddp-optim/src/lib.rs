//! The arithmetic of large batches, with no communication in it: learning-rate scaling and warmup,
//! clipping by the global norm, the gradient noise scale, and optimizers fused over flat buckets.
//!
//! `burn-ddp` re-exports all of it.

mod clip;
mod decay;
mod fused;
mod growth;
mod muon;
mod noise;
mod schedule;

pub use clip::{clip_factor, clip_global_norm};
pub use decay::Decay;
pub use fused::{FusedAdamWConfig, FusedOptimizer, FusedSgdConfig};
pub use growth::BatchGrowth;
pub use muon::{FusedMuonConfig, Muon};
pub use noise::{NoiseMeter, NoiseScale};
pub use schedule::{BatchPlan, LrScaling, LrScalingConfig, ScalingRule};

/// Why a schedule or an optimizer could not be built or applied.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OptimError {
    /// A setting is impossible.
    #[error("{0}")]
    Config(String),
    /// The device failed while a norm was read.
    #[error("could not read the gradient norm: {0}")]
    Device(String),
}
