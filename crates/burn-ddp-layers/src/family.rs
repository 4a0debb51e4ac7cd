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
    /// Attention.
    Attention,
    /// Cross-entropy and embeddings.
    Losses,
    /// Batch norm, the identity shortcut and global average pooling.
    BatchNorm,
    /// Layer norm, RMS norm and group norm.
    Norms,
    /// GELU, SwiGLU's gate, dropout and rotary positions.
    Activations,
}

#[cfg(feature = "cube")]
impl Family {
    /// Whether its layers have matrix products.
    pub fn multiplies(self) -> bool {
        matches!(self, Self::Convolution | Self::Products | Self::Attention | Self::Losses)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Convolution => "convolution",
            Self::Products => "linear layers",
            Self::Attention => "attention",
            Self::Losses => "losses and embeddings",
            Self::BatchNorm => "batch norm",
            Self::Norms => "layer, RMS and group norm",
            Self::Activations => "activations, dropout and rotary positions",
        })
    }
}

/// What the trial of a family of kernels found on a GPU. A worse finding compares as less.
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
    /// All results agreed. The kernels are used if they were also faster.
    Agreed {
        /// Their speed, in per cent of that of Burn's operations.
        speed: u32,
    },
}

impl Finding {
    /// Whether the kernels agreed and were faster.
    pub fn has_passed(self) -> bool {
        matches!(self, Self::Agreed { speed: 101.. })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("in their trial the fused kernels ")?;
        match self {
            Self::Wrong => f.write_str("gave a wrong result"),
            Self::Crashed => f.write_str("crashed"),
            Self::Hung => f.write_str("did not finish"),
            Self::Agreed { speed } => {
                write!(
                    f,
                    "were right, at {:.2} times the speed of Burn's operations",
                    f64::from(*speed) / 100.0
                )
            }
        }
    }
}
