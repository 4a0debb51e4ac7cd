//! Chooses what carries a group's tensors, and hands each collective to it.
#![allow(unsafe_code, reason = "the transports map memory and call C libraries")]

#[cfg(any(feature = "cuda", test))]
pub(crate) mod environment;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
pub(crate) mod nccl;
mod shm;
mod worker;

use burn::tensor::kind::Numeric;
use burn::tensor::{Device, Tensor};
use burn_ddp_launch::internal::{Call, GpuChoice, Placement};
use serde::{Deserialize, Serialize};

#[cfg(feature = "cuda")]
pub use self::environment::on_the_host;
use self::worker::Worker;
use crate::context::Setup;
use crate::op::Op;
use crate::{GroupError, Pending, Transport};

pub(crate) enum Link {
    /// One rank, for which every collective is the identity.
    Alone,
    Host(Worker, Transport),
    #[cfg(feature = "cuda")]
    Nccl(nccl::Nccl),
}

/// What a rank runs on.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Equipment {
    /// The machine's name.
    pub host: String,
    /// The GPU's index and UUID.
    pub gpu: Option<(usize, String)>,
    /// The GPU's model and driver.
    pub driver: Option<String>,
    /// What carries its tensors.
    pub transport: String,
    /// What start-up found of the GPU.
    pub readiness: Readiness,
}

/// What start-up found of a GPU, a line for each fact.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Readiness {
    /// Its libraries, and then each family of layers' kernels with the reason for them.
    pub layers: Vec<String>,
    /// What any rank of the job lacks, each with its cure.
    pub problems: Vec<String>,
}

impl Link {
    pub(crate) fn connect(
        setup: &Setup,
        asked: Transport,
        placements: &[Placement],
        gpu: Option<(Gpus, GpuChoice)>,
    ) -> Result<Self, GroupError> {
        if setup.context.session.is_none() {
            return Ok(Self::Alone);
        }
        let chosen = choose(asked, gpu.is_some(), placements, cfg!(feature = "mpi"))?;
        let host = |transport| Self::Host(Worker::spawn(transport, setup.context.clone()), chosen);
        match (chosen, gpu) {
            #[cfg(feature = "cuda")]
            (Transport::Nccl, Some((gpus, choice))) => {
                nccl::Nccl::connect(setup, gpus.0, choice).map(Self::Nccl)
            }
            #[cfg(feature = "mpi")]
            (Transport::Mpi, _) => Ok(host(Box::new(mpi::Mpi::connect(setup)?))),
            _ => Ok(host(Box::new(shm::Shm::connect(setup)?))),
        }
    }

    /// A transport of the same kind, for a sub-group.
    pub(crate) fn split(&self, setup: &Setup) -> Result<Self, GroupError> {
        let host = |transport, kind| Self::Host(Worker::spawn(transport, setup.context.clone()), kind);
        match self {
            _ if setup.context.world_size == 1 => Ok(Self::Alone),
            Self::Alone => Ok(Self::Alone),
            #[cfg(feature = "mpi")]
            Self::Host(_, Transport::Mpi) => Ok(host(Box::new(mpi::Mpi::split(setup)?), Transport::Mpi)),
            Self::Host(_, kind) => Ok(host(Box::new(shm::Shm::connect(setup)?), *kind)),
            #[cfg(feature = "cuda")]
            Self::Nccl(nccl) => nccl.split(setup).map(Self::Nccl),
        }
    }

    /// Whether it gives a result only if all ranks made the same call.
    pub(crate) fn compares_calls(&self) -> bool {
        matches!(self, Self::Alone | Self::Host(..))
    }

    pub(crate) fn equipment(&self) -> Equipment {
        let (driver, transport) = match self {
            Self::Alone => (None, "none".into()),
            Self::Host(_, Transport::Mpi) => (None, "MPI".into()),
            Self::Host(..) => (None, "shared memory".into()),
            #[cfg(feature = "cuda")]
            Self::Nccl(nccl) => {
                let (driver, version) = nccl.describe();
                (Some(driver), format!("NCCL {version}"))
            }
        };
        Equipment { driver, transport, ..Equipment::default() }
    }

    pub(crate) fn start<K: Numeric + 'static>(
        &self,
        call: Call,
        op: Op,
        flat: Tensor<1, K>,
    ) -> Pending<Tensor<1, K>> {
        match self {
            Self::Alone => Pending::ready(Ok(flat)),
            Self::Host(worker, _) => worker.start(call, op, flat),
            #[cfg(feature = "cuda")]
            Self::Nccl(nccl) => nccl.start(call, op, flat),
        }
    }

    /// Ends the transport's threads, once what is in flight has finished or failed.
    pub(crate) fn close(&mut self) {
        *self = Self::Alone;
    }
}

fn choose(
    asked: Transport,
    on_gpus: bool,
    placements: &[Placement],
    has_mpi: bool,
) -> Result<Transport, GroupError> {
    let afar = placements.iter().position(|placement| !placement.is_beside(&placements[0]));
    match (asked, afar) {
        (Transport::Nccl, _) => Ok(Transport::Nccl),
        (Transport::Auto, _) if on_gpus => Ok(Transport::Nccl),
        (Transport::Auto | Transport::Shm, None) => Ok(Transport::Shm),
        (Transport::Auto | Transport::Mpi, _) if has_mpi => Ok(Transport::Mpi),
        (Transport::Mpi, _) => Err(missing_feature("mpi")),
        (_, Some(rank)) => Err(GroupError::Config(format!(
            "rank 0 is on {} and rank {rank} on {}, but shared memory serves one machine: enable the `cuda` \
             feature and use GPUs, or enable the `mpi` feature and start the job with mpirun",
            placements[0].host, placements[rank].host
        ))),
    }
}

fn missing_feature(name: &str) -> GroupError {
    GroupError::Config(format!(
        "this program was built without the `{name}` feature: add `--features {name}`"
    ))
}

/// Where GPUs come from. Without the `cuda` feature there is no such thing.
#[derive(Clone, Copy)]
pub(crate) struct Gpus(
    #[cfg(feature = "cuda")] pub(crate) &'static dyn nccl::platform::Platform,
    #[cfg(not(feature = "cuda"))] std::convert::Infallible,
);

#[cfg(feature = "cuda")]
impl Gpus {
    pub(crate) fn real() -> Result<Self, GroupError> {
        Ok(Self(&nccl::cuda::Cuda))
    }

    /// The UUIDs of those that this process sees.
    pub(crate) fn visible(self) -> Result<Vec<String>, GroupError> {
        self.0.visible_gpus().map_err(GroupError::Transport)
    }

    pub(crate) fn device(self, index: usize) -> Device {
        self.0.device(index)
    }
}

#[cfg(not(feature = "cuda"))]
impl Gpus {
    pub(crate) fn real() -> Result<Self, GroupError> {
        Err(missing_feature("cuda"))
    }

    pub(crate) fn visible(self) -> Result<Vec<String>, GroupError> {
        match self.0 {}
    }

    pub(crate) fn device(self, _: usize) -> Device {
        match self.0 {}
    }
}

/// Runs `load`. Only a build for CUDA has a GPU for Burn's default device.
#[cfg(not(feature = "cuda"))]
pub fn on_the_host<T>(load: impl FnOnce() -> T) -> T {
    load()
}
