//! The CPU kernels, for Flex. They compute in f32, whatever float type they are given, and return f32 or bf16.
#![allow(unsafe_code, reason = "a kernel vouches that it has written all of its result")]

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod batch_norm;
mod buffer;
pub(crate) mod channels;
pub(crate) mod conv;
pub(crate) mod cross_entropy;
pub(crate) mod depthwise;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod float;
pub(crate) mod group_norm;
pub(crate) mod host;
pub(crate) mod linear;
mod matmul;
mod matrix;
pub(crate) mod norm;
mod pairs;
pub(crate) mod peak;
pub(crate) mod pool;
mod product;
pub(crate) mod recurrent;
pub(crate) mod rotary;
pub(crate) mod shortcut;
pub(crate) mod simd;
mod stored;
mod threads;
