//! The CubeCL kernels. They read and write the tensors' own float type, and compute in f32.
//!
//! Matrix products and convolutions are left to Burn, whose kernels use tensor cores. No kernel uses
//! atomics, so equal inputs give equal bits.
#![allow(missing_docs, reason = "the `cube` macro makes undocumented public items")]

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod batch_norm;
pub(crate) mod cross_entropy;
mod launch;
pub(crate) mod linear;
pub(crate) mod norm;
mod reduce;
pub(crate) mod rotary;
