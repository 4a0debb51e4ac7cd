//! A group on real processes. `BURN_DDP_TEST_DEVICE=cuda` runs these over NCCL, on shared GPUs,
//! `nccl-double` over a stand-in for it, and `wgpu` on a shared adapter.

mod conformance;
mod extremes;
mod faults;
mod launched;
mod machines;

use burn_ddp_allreduce::{Group, GroupConfig, GroupError, Hardware};

fn join(config: GroupConfig) -> Result<Group, GroupError> {
    match std::env::var("BURN_DDP_TEST_DEVICE").as_deref() {
        Ok("cuda") => config.with_hardware(Hardware::Cuda).with_share_gpus(true).init(),
        Ok("wgpu") => config.with_hardware(Hardware::Wgpu).with_share_gpus(true).init(),
        #[cfg(feature = "nccl-double")]
        Ok("nccl-double") => burn_ddp_allreduce::internal::nccl_double::init(config),
        #[cfg(not(feature = "nccl-double"))]
        Ok("nccl-double") => panic!("the NCCL double needs `--workspace --all-features`"),
        _ => config.init(),
    }
}
