//! `burn::nn`, on the fused layers. Change the import, and nothing else.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! # use burn_ddp_layers as burn_ddp;
//! use burn_ddp::nn::conv::Conv2dConfig; // was burn::nn
//!
//! let device = Device::flex();
//! let conv = Conv2dConfig::new([3, 8], [3, 3]).with_bias(false).init(&device);
//! assert_eq!(conv.forward(Tensor::ones([2, 3, 10, 10], &device)).dims(), [2, 8, 8, 8]);
//! ```
//!
//! Every name of Burn's is here. A module that has a kernel or weights wraps Burn's, with the same config, parameter paths and
//! files. It dereferences to Burn's module, and converts to and from it. The other names are Burn's own.
//!
//! A module with weights casts its input to their dtype, as PyTorch's autocast does.

#[macro_use]
mod wrap;

pub mod activation;
pub mod attention;
pub mod basic;
pub mod conv;
pub mod gru;
pub mod loss;
pub mod lstm;
pub mod norm;
pub mod pool;
mod top;
pub mod transformer;

pub use burn::nn::*;

pub use self::activation::{
    Gelu, LeakyRelu, LeakyReluConfig, PRelu, PReluConfig, Sigmoid, SwiGlu, SwiGluConfig, Tanh,
};
pub use self::basic::{BiRnn, BiRnnConfig, Rnn, RnnConfig};
pub use self::gru::{BiGru, BiGruConfig, Gru, GruConfig};
pub use self::lstm::{BiLstm, BiLstmConfig, Lstm, LstmConfig};
pub use self::norm::{
    BatchNorm, BatchNormConfig, GroupNorm, GroupNormConfig, InstanceNorm, InstanceNormConfig, LayerNorm,
    LayerNormConfig, RmsNorm, RmsNormConfig,
};
pub use self::top::{
    Dropout, DropoutConfig, Embedding, EmbeddingConfig, Linear, LinearConfig, PositionalEncoding,
    PositionalEncodingConfig, RotaryEncoding, RotaryEncodingConfig,
};
/// As in Burn, the modules have a second path.
#[doc(hidden)]
pub use crate::nn as modules;
