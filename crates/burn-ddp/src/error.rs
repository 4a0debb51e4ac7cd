//! The errors of training.

use std::path::PathBuf;

use burn_ddp_allreduce::GroupError;
use burn_ddp_optim::OptimError;

/// Why training could not start or continue.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DdpError {
    /// Communication failed.
    #[error(transparent)]
    Group(#[from] GroupError),
    /// A schedule or an optimizer could not be built.
    #[error(transparent)]
    Optim(#[from] OptimError),
    /// A setting is impossible, or differs between ranks.
    #[error("{0}")]
    Config(String),
    /// The model differs between ranks, or cannot be trained as asked.
    #[error("{0}")]
    Model(String),
    /// A step was given something it cannot use. Weights and optimizer state are untouched.
    #[error("{0}")]
    Step(String),
    /// A gradient was NaN or infinite. Weights, buffers and optimizer state are untouched.
    #[error(
        "rank {rank}'s gradient is not finite at step {step}: lower the learning rate, or set `NonFinite::Skip`"
    )]
    #[non_exhaustive]
    NonFinite {
        /// The lowest rank that had one.
        rank: usize,
        /// The step, from 1.
        step: u64,
    },
    /// A gradient was too large for [exact sums](crate::DdpConfig::with_exact_sums). Weights, buffers and optimizer
    /// state are untouched.
    #[error(
        "at step {step} the gradients times their sample counts add up to as much as {size:.1e}, and exact sums hold \
         {:.0e}: lower the learning rate, or scale the loss down",
        burn_ddp_kernels::fixed::RANGE
    )]
    #[non_exhaustive]
    OutOfRange {
        /// The sum over the micro-batches of each one's count times its largest gradient.
        size: f64,
        /// The step, from 1.
        step: u64,
    },
    /// The replicas are no longer identical.
    #[error(
        "rank {rank}'s `{path}` differs from rank 0's after step {step}: ranks must use the same optimizer and rates"
    )]
    #[non_exhaustive]
    Drift {
        /// The lowest rank that differs.
        rank: usize,
        /// Its first parameter that differs.
        path: String,
        /// The last step taken.
        step: u64,
    },
    /// The host could not confirm what the device did in a deferred step, so the weights may be wrong. The replica
    /// cannot continue, and gives this error from then on.
    #[error("step {step} was taken, but cannot be confirmed: {reason}")]
    #[non_exhaustive]
    Unconfirmed {
        /// The step, from 1.
        step: u64,
        /// What was wrong with it.
        reason: String,
    },
    /// A signal asked the job to stop, and the loop went on past the step that reported it.
    #[error("stopped by a signal")]
    Interrupted,
    /// The dataset failed.
    #[error("{0}")]
    Data(String),
    /// A checkpoint, an export or a file of a run could not be written or used.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The device failed.
    #[error("the device failed: {0}")]
    Device(String),
}

pub(crate) type Result<T, E = DdpError> = std::result::Result<T, E>;

impl DdpError {
    pub(crate) fn device(error: impl ToString) -> Self {
        Self::Device(error.to_string())
    }

    pub(crate) fn checkpoint(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::Checkpoint { path: path.into(), reason: reason.to_string() }
    }
}
