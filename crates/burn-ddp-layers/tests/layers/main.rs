//! Every layer against Burn's composed operations in f64.
//!
//! They run on each instruction set that the processor has. `BURN_DDP_TEST_DEVICE` moves them to the
//! CubeCL kernels: it is `cuda`, `cubecl-cpu`, or `default` for the device that `BURN_DEVICE` names.

mod attention;
mod behaviour;
mod conv;
mod harness;
mod losses;
mod norms;
mod pointwise;
