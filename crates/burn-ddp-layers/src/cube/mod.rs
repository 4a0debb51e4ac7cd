//! The GPU's side of the layers: our CubeCL kernels, and the calls of NVIDIA's libraries between them.
//!
//! Each pass of a layer is one operation in Burn's queue, inside which tensors are buffers with strides. Kernels
//! read and write the tensors' own float type, and compute in f32. None uses atomics, so equal inputs give equal bits.
//! The one exception is cuDNN's backward pass of attention.
#![allow(missing_docs, reason = "the `cube` macro makes undocumented public items")]

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod batch_norm;
mod columns;
pub(crate) mod conv;
pub(crate) mod cross_entropy;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod group_norm;
mod join;
mod layout;
pub(crate) mod linear;
pub(crate) mod norm;
mod operation;
pub(crate) mod pool;
mod product;
pub(crate) mod rotary;
pub(crate) mod shortcut;

use crate::nvidia::cublas_lt::CublasLt;
use crate::nvidia::cudnn::Cudnn;

/// The libraries that one call of a layer may use.
#[derive(Clone, Copy, Default)]
pub(crate) struct Gpu {
    pub(crate) cublas_lt: Option<&'static CublasLt>,
    pub(crate) cudnn: Option<&'static Cudnn>,
}
