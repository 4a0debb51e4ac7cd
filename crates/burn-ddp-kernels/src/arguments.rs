//! The arguments and results that the CPU's kernels and CubeCL's have in common.
//!
//! `pack`, `update`, `verdict` and `reading` choose between the two backends, which know only this file.

use burn::tensor::Tensor;

use crate::AnyTensor;

/// A stretch of the bucket, and where it comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    /// The index of its source and the offset in it, or `None` for zeros.
    pub from: Option<(usize, usize)>,
    /// Its number of elements.
    pub len: usize,
}

/// `bucket = keep * bucket + scale * sources`, where the pieces tile the bucket in order.
#[derive(Debug, Clone)]
pub struct Pack {
    /// The tensors that pieces come from.
    pub sources: Vec<AnyTensor>,
    /// The bucket's layout.
    pub pieces: Vec<Piece>,
    /// The factor on the bucket's contents. At 0 they are not read, so they may be anything.
    pub keep: f64,
    /// The factor on the sources.
    pub scale: f64,
}

/// A sum of squares, which may still be on its device.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "there are a few for each bucket")]
pub enum SquaredNorm {
    /// Already on the host.
    Host(f64),
    /// The sum of these f32 values.
    Device(Tensor<1>),
}

/// The arithmetic of one update, in the order of Burn's own optimizers.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Rule {
    Sgd { momentum: f32, nesterov: bool },
    AdamW { beta_1: f32, beta_2: f32, epsilon: f32 },
}

/// One parameter's stretch of the bucket. The spans tile it in order.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    /// Its number of elements.
    pub len: usize,
    /// `None` leaves its weights and state untouched.
    pub step: Option<SpanStep>,
}

/// What differs between the parameters of a bucket.
#[derive(Debug, Clone, Copy)]
pub struct SpanStep {
    /// The learning rate.
    pub lr: f32,
    /// The weight decay.
    pub weight_decay: f32,
    /// How many updates it has had, this one included.
    pub time: u64,
}

/// What the gradient is multiplied by.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "there is one for each step")]
pub enum Scale {
    /// A factor that the host knows.
    Known(f64),
    /// The factor in a verdict on the device. That verdict may also skip the update.
    Decided(Verdict),
}

impl Rule {
    /// Adam's two bias corrections, as factors.
    pub(crate) fn corrections(&self, time: u64) -> [f32; 2] {
        let Self::AdamW { beta_1, beta_2, .. } = self else { return [1.0; 2] };
        let time = i32::try_from(time).unwrap_or(i32::MAX);
        [beta_1, beta_2].map(|beta| 1.0 / (1.0 - beta.powi(time)))
    }
}

/// Indices into the sum of all ranks' contributions. Each rank's own squared norm follows, in rank order.
pub(crate) const WEIGHT: usize = 0;
pub(crate) const LOSS: usize = 1;
pub(crate) const NORM_SQ: usize = 2;
pub(crate) const OWN_NORMS_SQ: usize = 3;

/// Indices into a verdict. From `SUMS` on, it has a copy of the sum of contributions.
pub(crate) const GOES: usize = 0;
pub(crate) const SCALE: usize = 1;
pub(crate) const SUMS: usize = 2;

/// The settings that a verdict depends on.
#[derive(Debug, Clone, Copy)]
pub struct Policy {
    /// Whether the update is skipped if a gradient is not finite.
    pub needs_finite: bool,
    /// The norm to clip to.
    pub max_norm: Option<f32>,
}

/// Every element of a void verdict. An update goes ahead only on a positive number.
pub(crate) const VOID: f32 = -1.0;

/// Shows on the device whether the collectives before it were sound.
#[derive(Debug, Clone)]
pub struct Seal {
    /// One i32, which an all-reduce has summed.
    pub sum: Tensor<1, burn::tensor::Int>,
    /// The value that `sum` has if they were sound.
    pub expected: i32,
}

/// A decision that is on the device.
#[derive(Debug, Clone)]
pub struct Verdict(pub(crate) Tensor<1>);

/// Waits for a read that has been started, and writes the tensor's bytes to a place of their size.
pub(crate) type Finish = Box<dyn FnOnce(&mut [u8]) -> Result<(), String> + Send>;
