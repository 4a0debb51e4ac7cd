//! What goes into a step, and what comes out.

use burn::tensor::Tensor;
use burn_ddp_optim::NoiseScale;

use crate::WaitReason;

/// One backward pass's loss, which is a mean over its samples.
///
/// | From | The step's gradient is that of |
/// |---|---|
/// | `loss` | the mean of all micro-batches' losses |
/// | `(loss, samples)` | the mean over all samples or tokens; a count of 0 is an empty micro-batch |
/// | `None` | the other micro-batches: this one is empty |
///
/// Where the model mixes ranks' samples, as [`SyncBatchNorm`](crate::SyncBatchNorm) does, a rank with
/// no samples must still run it, on a batch of no rows: that graph carries the other ranks' gradients.
#[derive(Debug, Clone)]
pub struct MicroBatch {
    pub(crate) loss: Option<Tensor<1>>,
    pub(crate) samples: Option<usize>,
}

impl MicroBatch {
    /// A micro-batch with no samples.
    pub fn empty() -> Self {
        None.into()
    }
}

impl From<Tensor<1>> for MicroBatch {
    fn from(loss: Tensor<1>) -> Self {
        Some(loss).into()
    }
}

impl From<Option<Tensor<1>>> for MicroBatch {
    fn from(loss: Option<Tensor<1>>) -> Self {
        Self { loss, samples: None }
    }
}

impl From<(Tensor<1>, usize)> for MicroBatch {
    fn from((loss, samples): (Tensor<1>, usize)) -> Self {
        Self { loss: Some(loss), samples: Some(samples) }
    }
}

/// Who decided a step: the host, which had to wait for the device, or the device itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StepMode {
    /// The host waited for the gradients before the update.
    Waiting(WaitReason),
    /// The device decided, and the host confirmed that later.
    Deferred,
}

impl Default for StepMode {
    fn default() -> Self {
        Self::Waiting(WaitReason::default())
    }
}

/// What a step did. All but `overlapped_buckets`, and the reason in `mode`, is the same on every rank.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The number of steps so far, this one included.
    pub step: u64,
    /// Whether the update was left out, because a gradient was not finite or no rank had a loss.
    pub skipped: bool,
    /// Whether a rank or a signal has asked the job to stop. Save, and leave the loop.
    pub stop: bool,
    /// The averaged gradient's norm before clipping, if clipping or the noise meter is on, or a
    /// [`Run`](crate::Run) records the replica.
    pub grad_norm: Option<f64>,
    /// The noise meter's reading, if it is on. A step has none if a parameter was used more often
    /// than in the steps before, because its gradient was then measured in parts.
    pub noise: Option<NoiseScale>,
    /// How many buckets left this rank while backward still had gradients to produce.
    pub overlapped_buckets: usize,
    /// Whether the step was deferred, and if not, why.
    pub mode: StepMode,
    /// All ranks' samples in the step, if their losses came with counts.
    pub samples: Option<usize>,
    /// The mean loss over all ranks, if the step had samples and they took it with
    /// [`step_deferred`](crate::Replica::step_deferred) or in a [`Run`](crate::Run).
    pub loss: Option<f64>,
}

/// What is known of a step before the device has finished it. All but `previous.overlapped_buckets` is the
/// same on every rank.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct DeferredStep {
    /// The number of steps so far, this one included.
    pub step: u64,
    /// Whether a rank or a signal has asked the job to stop, which may show one step later than it does in a
    /// plain step. Save, and leave the loop.
    pub stop: bool,
    /// The report on the deferred step before, unless [`confirm`](crate::Replica::confirm) has given it.
    pub previous: Option<StepReport>,
}
