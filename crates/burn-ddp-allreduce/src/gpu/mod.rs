//! Finds a machine's GPUs, and readies a rank's before its first use.

#[cfg(feature = "wgpu")]
mod adapters;
#[cfg(feature = "gpu")]
mod kernel_cache;
#[cfg(feature = "gpu")]
mod readiness;
#[cfg(feature = "gpu")]
mod toolkit;

use std::time::Duration;

use burn::tensor::Device;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

#[cfg(feature = "gpu")]
pub(crate) use self::readiness::{prepare, serve_trial_if_asked};
use crate::context::Setup;
use crate::posted::Audience;
#[cfg(feature = "cuda")]
use crate::transport::nccl::{cuda::Cuda, platform::Platform};
use crate::{GroupError, Hardware};

/// How long one process of a trial may take to open its GPU, and again for each dtype.
const TRIAL_LIMIT: Duration = Duration::from_secs(300);
/// There are at most this many pairs of a family of kernels and a dtype to try.
const MOST_SUBJECTS: u32 = 26;

/// A kind of GPU that this build has.
#[derive(Clone, Copy)]
pub(crate) enum Gpus {
    #[cfg(feature = "cuda")]
    Cuda(&'static dyn Platform),
    #[cfg(feature = "wgpu")]
    Wgpu,
}

/// A model of GPU, under its driver.
#[cfg(feature = "gpu")]
#[derive(Clone, Serialize, serde::Deserialize)]
#[allow(missing_docs)]
pub struct Model {
    pub name: String,
    pub driver: String,
    /// In bytes, or 0 if the driver does not tell.
    pub memory: usize,
}

#[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
impl Gpus {
    /// `None` for the CPU.
    pub(crate) fn of(hardware: Hardware) -> Result<Option<Self>, GroupError> {
        match hardware {
            Hardware::Cpu => Ok(None),
            #[cfg(feature = "cuda")]
            Hardware::Cuda => Ok(Some(Self::Cuda(&Cuda))),
            #[cfg(feature = "wgpu")]
            Hardware::Wgpu => Ok(Some(Self::Wgpu)),
            #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
            missing => {
                let feature = format!("{missing:?}").to_lowercase();
                Err(GroupError::Config(format!(
                    "this program was built without the `{feature}` feature: add `--features {feature}`"
                )))
            }
        }
    }

    /// An id for each GPU that this process sees, which is unique in the job.
    pub(crate) fn visible(self) -> Result<Vec<String>, GroupError> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(platform) => platform.visible_gpus().map_err(GroupError::Transport),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => adapters::ids().map_err(GroupError::Config),
        }
    }

    pub(crate) fn device(self, index: usize) -> Device {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(platform) => platform.device(index),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => adapters::all()[index].device(),
        }
    }

    /// It does not open that GPU.
    #[cfg(feature = "gpu")]
    fn model(self, index: usize) -> Result<Model, String> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(platform) => platform.model(index),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Ok(adapters::all()[index].model()),
        }
    }
}

/// The two exchanges in which ranks ready their GPUs.
#[derive(Clone, Copy)]
enum Round {
    Survey,
    Trial,
}

impl Round {
    /// Gives each rank's value, or `None` for a rank that has none. Collective.
    fn exchange<T, R>(self, setup: &Setup, own: Option<&T>) -> Result<Vec<Option<R>>, GroupError>
    where
        T: Serialize,
        R: DeserializeOwned,
    {
        let (name, limit) = match self {
            Self::Survey => ("the GPUs' survey", setup.limit),
            // The trial holds each of its processes to a deadline, so this one is only for a rank that is stuck
            // elsewhere.
            Self::Trial => ("the kernels' trial", setup.limit + 2 * TRIAL_LIMIT * MOST_SUBJECTS),
        };
        setup.context.post_list_as(name.into(), &own, Audience::All, limit)?.wait()
    }
}

/// For a rank on the CPU, whose build may have no GPUs: waits while the other ranks ready theirs. Collective.
pub(crate) fn wait_for_others(setup: &Setup) -> Result<(), GroupError> {
    [Round::Survey, Round::Trial]
        .into_iter()
        .try_for_each(|round| round.exchange::<(), IgnoredAny>(setup, None).map(drop))
}
