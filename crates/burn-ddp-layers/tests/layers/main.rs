//! Every layer against Burn's composed operations in f64.
//!
//! They run on each instruction set that the processor has. `BURN_DDP_TEST_DEVICE` moves them to the
//! GPU's kernels: it is `cuda`, `wgpu`, `cubecl-cpu`, or `default` for the device that `BURN_DEVICE` names. On
//! `cubecl-cpu` they run with the doubles of cuBLASLt and cuDNN, and again without.

mod attention;
mod behaviour;
mod conv;
mod dropout;
mod harness;
mod imported;
mod losses;
mod masks;
mod norms;
#[cfg(feature = "cube")]
mod nvidia;
mod pointwise;
mod threads;
#[cfg(feature = "cubecl-cpu")]
mod trial;
