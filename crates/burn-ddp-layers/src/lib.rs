//! Fused layers for [Burn](https://burn.dev), forward and backward. They know nothing of ranks.
//!
//! Import [`nn`] in place of `burn::nn`, and a model uses them. Or call them on Burn's own modules, which also gives the
//! joined forms. Records and checkpoints are the same either way.
//!
//! ```
//! use burn::nn::{BatchNormConfig, conv::Conv2dConfig};
//! use burn::tensor::{Device, Tensor};
//! use burn_ddp_layers as layers;
//!
//! let device = Device::flex().autodiff();
//! let (conv, norm) = (Conv2dConfig::new([3, 8], [3, 3]).init(&device), BatchNormConfig::new(8).init(&device));
//! let x = Tensor::<4>::ones([2, 3, 10, 10], &device);
//!
//! let x = layers::conv2d(&conv, x); // was conv.forward(x)
//! let x = layers::batch_norm_relu(&norm, x); // was relu(norm.forward(x))
//! assert_eq!(x.dims(), [2, 8, 8, 8]);
//! ```
//!
//! What the kernels do not cover takes Burn's operations, with the same result. [`paths`] tells which
//! path each layer took, and [`Kernels`] chooses.
//!
//! # Panics
//!
//! Like Burn's own operations, a layer panics on shapes that do not fit. The message has both.

mod activation;
mod adapt;
mod arguments;
mod attention;
mod batch_norm;
mod conv;
mod conv_transpose;
mod cpu;
mod cross_entropy;
#[cfg(feature = "cube")]
mod cube;
mod dropout;
mod embedding;
mod engine;
mod family;
mod group_norm;
mod inputs;
mod linear;
mod mask;
mod mask_tensors;
pub mod nn;
mod node;
mod norm;
#[cfg(feature = "cube")]
#[doc(hidden)]
pub mod nvidia;
mod path;
mod pool;
#[cfg(feature = "cube")]
mod projection;
mod provided;
mod recurrent;
mod rotary;
mod shapes;
mod shortcut;
mod transformer;
#[cfg(feature = "cube")]
#[doc(hidden)]
pub mod trial;

pub use activation::{gelu, gelu_approximate, silu, silu_mul, swiglu};
pub use attention::{attention, causal_attention};
pub use batch_norm::{batch_norm, batch_norm_add, batch_norm_add_relu, batch_norm_relu};
pub use conv::{conv1d, conv2d};
pub use conv_transpose::{conv_transpose1d, conv_transpose2d};
pub use cross_entropy::{
    cross_entropy, cross_entropy_smoothed, linear_cross_entropies, linear_cross_entropy,
    linear_cross_entropy_smoothed,
};
pub use dropout::dropout;
pub use embedding::{embedding, positional_encoding};
pub use family::Finding;
pub use group_norm::group_norm;
pub use linear::linear;
pub use mask::AttentionMask;
pub use norm::{layer_norm, rms_norm};
pub use path::{Call, Kernels, Path, Reason, paths};
pub use pool::{
    adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d, global_average_pool, max_pool1d,
    max_pool2d,
};
pub use recurrent::{gru, lstm};
pub use rotary::{rotary, rotary_halves};
pub use shortcut::identity_shortcut;
pub use transformer::{
    causal_self_attention, causal_transformer, rotary_attention, self_attention, transformer,
};

/// What `SyncBatchNorm`, exact sums, the tests and the benchmark need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::adapt::Adapt;
    pub use crate::arguments::require_equal_bits;
    pub use crate::batch_norm::{Peers, batch_norm_across, join_moments, update_running};
    pub use crate::cpu::simd::dot::with_software_bf16;
    pub use crate::dropout::with_fixed_dropout;
    pub use crate::embedding::has_looked_up;
    pub use crate::family::{Libraries, Subject, wrong_step};
    pub use crate::inputs::InputWatch;
    pub use crate::mask_tensors::masks_read;
    pub use crate::path::times_called;
    pub use crate::provided::{Provided, Provider, refuse_saving};

    /// Whether this processor's products are faster in bf16.
    pub fn multiplies_bf16() -> bool {
        crate::engine::instruction_set(crate::Kernels::current())
            .is_some_and(|isa| isa.for_bf16().paired().is_some())
    }

    /// One core's floating-point operations a second, in the instruction set that layers would use.
    pub fn peak_flops() -> Option<f64> {
        crate::engine::instruction_set(crate::Kernels::current()).map(crate::cpu::peak::flops)
    }
}
