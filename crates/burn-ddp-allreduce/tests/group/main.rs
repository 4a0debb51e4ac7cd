//! A group on real processes. `BURN_DDP_TEST_DEVICE=cuda` runs these over NCCL, on shared GPUs.

mod conformance;
mod faults;
mod launched;
mod machines;

use burn_ddp_allreduce::{GroupConfig, Hardware};

fn config() -> GroupConfig {
    match std::env::var("BURN_DDP_TEST_DEVICE").as_deref() {
        Ok("cuda") => GroupConfig::new().with_hardware(Hardware::Cuda).with_share_gpus(true),
        _ => GroupConfig::new(),
    }
}
