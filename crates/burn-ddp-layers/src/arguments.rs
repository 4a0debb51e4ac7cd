//! What a layer hands to its kernels, on the CPU and on a GPU alike. The kernels import this, and no layer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;

use crate::mask::Spans;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Curve {
    Gelu,
    /// `x · sigmoid(TANH_LINEAR · x + TANH_CUBIC · x³)`, which is the usual form with its tanh spelled out.
    TanhGelu,
    Silu,
}

pub(crate) const TANH_LINEAR: f32 = (std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::SQRT_2) as f32;
pub(crate) const TANH_CUBIC: f32 = 0.044715 * TANH_LINEAR;

static NEEDS_EQUAL_BITS: AtomicBool = AtomicBool::new(false);

/// Whether each attention of this process must give equal bits for equal inputs. cuDNN's backward pass then needs
/// memory for every score.
pub fn require_equal_bits(is_required: bool) {
    NEEDS_EQUAL_BITS.store(is_required, Relaxed);
}

#[cfg(feature = "cube")]
pub(crate) fn needs_equal_bits() -> bool {
    NEEDS_EQUAL_BITS.load(Relaxed)
}

/// How one call turns scores into weights.
///
/// Dropout takes the weights as rows of `[batch, heads, queries]`, with a column for each key.
pub(crate) struct Weighting {
    pub(crate) spans: Spans,
    pub(crate) dropping: Option<Dropping>,
}

pub(crate) fn score_scale(width: usize) -> f64 {
    (width as f64).sqrt().recip()
}

/// For its mask, dropout takes a tensor as rows of this many values.
pub(crate) const ROW: usize = 1 << 12;
/// The odd factors of the hash. The last is 2^32 over the golden ratio, and steps from column to column.
pub(crate) const FACTORS: [u32; 3] = [0x21f0_aaad, 0x735a_2d97, 0x9e37_79b9];

/// The dropout of one call.
#[derive(Clone)]
pub(crate) struct Dropping {
    /// Two numbers below 2^24. They stay on the device, so that the host does not wait for them.
    pub(crate) seed: Tensor<1>,
    /// A value is kept if its hash is at least this.
    pub(crate) threshold: u32,
    /// What a kept value is multiplied by.
    pub(crate) scale: f32,
}

/// A norm over the last dimension.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RowNorm {
    /// Whether it subtracts the mean.
    pub(crate) centers: bool,
    pub(crate) epsilon: f64,
}

impl RowNorm {
    /// Whether a row this narrow can differ from its mean in one direction only. Its gradient is then
    /// what epsilon leaves of two terms that nearly cancel, so the kernels compute that directly.
    pub(crate) fn is_degenerate(self, width: usize) -> bool {
        width == 1 + usize::from(self.centers)
    }
}

/// The sizes of a group norm, of which none is zero.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Groups {
    /// A group of one sample is normalised as a row.
    pub(crate) norm: RowNorm,
    pub(crate) count: usize,
    /// The channels in a group, and the values in a channel.
    pub(crate) members: usize,
    pub(crate) area: usize,
}

impl Groups {
    /// The values in a group.
    pub(crate) fn len(self) -> usize {
        self.members * self.area
    }
}

/// What batch norm's forward kernel is given.
pub(crate) struct Forward {
    pub(crate) x: AnyTensor,
    pub(crate) gamma: Tensor<1>,
    pub(crate) beta: Tensor<1>,
    pub(crate) residual: Option<AnyTensor>,
    pub(crate) relu: bool,
    pub(crate) epsilon: f64,
    /// In f32, for each channel an origin, the mean's offset from it, and the variance. One f32 would round
    /// a mean that dwarfs the deviation too coarsely. `None` has the kernel measure `x`.
    pub(crate) moments: Option<Tensor<2>>,
    /// The running mean and variance in f32, which a kernel that measures `x` may update by `momentum`.
    #[cfg_attr(not(feature = "cube"), expect(dead_code))]
    pub(crate) running: Option<[Tensor<1>; 2]>,
    #[cfg_attr(not(feature = "cube"), expect(dead_code))]
    pub(crate) momentum: f64,
}

/// What batch norm's forward kernel gives.
pub(crate) struct Normalized {
    pub(crate) y: AnyTensor,
    /// The moments that it used.
    pub(crate) moments: Tensor<2>,
    /// The new running mean and variance, if the kernel has updated them.
    pub(crate) running: Option<[Tensor<1>; 2]>,
}

/// What batch norm's backward kernel is given.
#[derive(Clone)]
pub(crate) struct Backward {
    pub(crate) dy: AnyTensor,
    pub(crate) x: AnyTensor,
    /// The output, if it went through a ReLU.
    pub(crate) y: Option<AnyTensor>,
    pub(crate) gamma: Tensor<1>,
    pub(crate) epsilon: f64,
    pub(crate) moments: Tensor<2>,
    /// For each channel, gamma's and beta's gradients over the whole batch, divided by its size. `None` if `x` is
    /// that batch.
    pub(crate) means: Option<Tensor<2>>,
    /// The least precision that gamma's and beta's gradients may have.
    #[cfg_attr(not(feature = "cube"), expect(dead_code))]
    pub(crate) sums_dtype: DType,
    pub(crate) wants_x: bool,
    pub(crate) wants_residual: bool,
}

impl Backward {
    /// Whether the batch has two values a channel. Their gradient is what epsilon leaves of two terms that
    /// nearly cancel, so the kernels compute that directly.
    pub(crate) fn is_degenerate(&self) -> bool {
        self.means.is_none() && self.x.elements() == 2 * self.x.shape()[1]
    }
}

pub(crate) struct Gradients {
    pub(crate) x: Option<AnyTensor>,
    pub(crate) residual: Option<AnyTensor>,
    pub(crate) gamma: Tensor<1>,
    pub(crate) beta: Tensor<1>,
}

/// Which two columns of a head are turned together.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Pairing {
    Neighbours,
    /// A column of the first half, and the same one of the second.
    Halves,
}

/// A shortcut's sizes. None of them is zero.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) from: [usize; 4],
    pub(crate) to: [usize; 4],
    pub(crate) stride: usize,
}
