//! The families of kernels that a GPU's trial judges, and what it can find.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Layers whose kernels are tried, and turned on, together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    /// Convolutions.
    Convolution,
    /// Linear layers.
    Products,
    /// Our own attention.
    Attention,
    /// cuDNN's attention, in half precision.
    FusedAttention,
    /// Cross-entropy and embeddings.
    Losses,
    /// Batch norm, the identity shortcut and global average pooling.
    BatchNorm,
    /// Layer norm, RMS norm and group norm.
    Norms,
    /// GELU, SwiGLU's gate, dropout and rotary positions.
    Activations,
    /// The kernels that pack buckets and update weights. They are no layers, and nothing can take their place.
    Step,
}

#[cfg(feature = "cube")]
impl Family {
    /// Whether its layers have matrix products.
    pub fn multiplies(self) -> bool {
        matches!(
            self,
            Self::Convolution | Self::Products | Self::Attention | Self::FusedAttention | Self::Losses
        )
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Convolution => "convolution",
            Self::Products => "linear layers",
            Self::Attention => "attention",
            Self::FusedAttention => "cuDNN's attention",
            Self::Losses => "losses and embeddings",
            Self::BatchNorm => "batch norm",
            Self::Norms => "layer, RMS and group norm",
            Self::Activations => "activations, dropout and rotary positions",
            Self::Step => "packing and updates",
        })
    }
}

/// What the trial of a family of kernels found on a GPU, for one dtype. A worse finding compares as less.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finding {
    /// A result differed from that of Burn's operations.
    Wrong,
    /// The trial's process failed.
    Crashed,
    /// The trial's process did not end in time.
    Hung,
    /// cuBLASLt or cuDNN has no kernel for one of the cases on this GPU.
    NoKernel,
    /// The trial could not run, through no fault of the kernels. The next job tries again.
    Untried,
    /// All results agreed, so the kernels are used.
    Agreed,
}

impl Finding {
    /// Whether the kernels agreed.
    pub fn has_passed(self) -> bool {
        self == Self::Agreed
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Wrong => "the fused kernels gave a wrong result in their trial",
            Self::Crashed => "the fused kernels crashed in their trial",
            Self::Hung => "the fused kernels did not finish their trial",
            Self::NoKernel => "NVIDIA's library had no kernel in the trial",
            Self::Untried => "the fused kernels could not be tried",
            Self::Agreed => "the fused kernels passed their trial",
        })
    }
}
