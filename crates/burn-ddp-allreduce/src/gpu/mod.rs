//! Finds a machine's GPUs, and readies a rank's before its first use.

#[cfg(feature = "wgpu")]
mod adapters;
#[cfg(feature = "gpu")]
pub(crate) mod kernel_cache;
pub(crate) mod readiness;

use std::path::PathBuf;

use burn::tensor::Device;

#[cfg(feature = "cuda")]
use crate::transport::nccl::{cuda::Cuda, platform::Platform};
use crate::{GroupError, Hardware};

/// This machine's GPUs of one kind.
pub(crate) trait Gpus: Sync {
    /// An id for each GPU that this process sees, which is unique in the job.
    fn visible(&self) -> Result<Vec<String>, GroupError>;

    /// The model of one of them. It does not open that GPU.
    fn model(&self, index: usize) -> Result<Model, String>;

    /// Burn's device for one of them.
    fn device(&self, index: usize) -> Device;

    /// Turns the cache of compiled kernels on or off for this process, and returns CubeCL's cache folder.
    fn set_kernel_cache(&self, enabled: bool, model: &Model) -> PathBuf;

    /// False for a test double, which needs neither a toolkit nor cores.
    fn is_real(&self) -> bool {
        true
    }

    /// What NCCL runs on, if these GPUs are CUDA's.
    #[cfg(feature = "cuda")]
    fn platform(&self) -> Option<&dyn Platform> {
        None
    }
}

/// A model of GPU, under its driver.
#[derive(derive_more::Display)]
#[display("{}, driver {}", self.name, self.driver)]
pub struct Model {
    pub(crate) name: String,
    pub(crate) driver: String,
    /// In bytes, or 0 if the driver does not tell.
    pub memory: usize,
    /// Whether it computes on the CPU, as Mesa's llvmpipe does.
    pub is_software: bool,
}

/// `None` for the CPU.
pub(crate) fn of(hardware: Hardware) -> Result<Option<&'static dyn Gpus>, GroupError> {
    match hardware {
        Hardware::Cpu => Ok(None),
        #[cfg(feature = "cuda")]
        Hardware::Cuda => Ok(Some(&Cuda)),
        #[cfg(feature = "wgpu")]
        Hardware::Wgpu => Ok(Some(&adapters::Wgpu)),
        #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
        missing => {
            let feature = format!("{missing:?}").to_lowercase();
            Err(GroupError::Config(format!(
                "this program was built without the `{feature}` feature: add `--features {feature}`"
            )))
        }
    }
}

/// A GPU's device with no kernel cache, for a process outside any job.
pub fn uncached_device(hardware: Hardware, index: usize) -> Result<(Device, Model), GroupError> {
    let gpus = of(hardware)?.ok_or_else(|| GroupError::Config("the CPU is no GPU".into()))?;
    let model = gpus.model(index).map_err(GroupError::Transport)?;
    gpus.set_kernel_cache(false, &model);
    Ok((gpus.device(index), model))
}
