//! Chooses what carries a group's tensors, and hands each collective to it.
#![allow(unsafe_code, reason = "the transports map memory and call C libraries")]

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
mod shm;
mod worker;

use burn::tensor::kind::Numeric;
use burn::tensor::{Device, Tensor};
use burn_ddp_launch::internal::{Call, Placement};

use self::worker::Worker;
use crate::context::Setup;
use crate::op::Op;
use crate::{GroupError, Pending, Transport};

pub(crate) enum Link {
    /// One rank, for which every collective is the identity.
    Alone,
    Host(Worker),
    #[cfg(feature = "cuda")]
    Nccl(nccl::Nccl),
}

impl Link {
    pub(crate) fn connect(
        setup: &Setup,
        placements: &[Placement],
        gpu: Option<usize>,
    ) -> Result<Self, GroupError> {
        if setup.context.session.is_none() {
            return Ok(Self::Alone);
        }
        let host = |transport| Self::Host(Worker::spawn(transport, setup.context.clone()));
        match choose(setup.config.transport, gpu.is_some(), placements, cfg!(feature = "mpi"))? {
            #[cfg(feature = "cuda")]
            Transport::Nccl => nccl::Nccl::connect(setup, gpu.unwrap_or(0)).map(Self::Nccl),
            #[cfg(feature = "mpi")]
            Transport::Mpi => Ok(host(Box::new(mpi::Mpi::connect(setup)?))),
            _ => Ok(host(Box::new(shm::Shm::connect(setup)?))),
        }
    }

    pub(crate) fn start<K: Numeric + 'static>(
        &self,
        call: Call,
        op: Op,
        flat: Tensor<1, K>,
    ) -> Pending<Tensor<1, K>> {
        match self {
            Self::Alone => Pending::ready(Ok(flat)),
            Self::Host(worker) => worker.start(call, op, flat),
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

/// The unique ids of the GPUs that this process sees.
pub(crate) fn visible_gpus() -> Result<Vec<String>, GroupError> {
    #[cfg(feature = "cuda")]
    return nccl::visible_gpus().map_err(GroupError::Transport);
    #[cfg(not(feature = "cuda"))]
    Err(missing_feature("cuda"))
}

pub(crate) fn device(gpu: Option<usize>) -> Device {
    match gpu {
        #[cfg(feature = "cuda")]
        Some(index) => Device::cuda(index),
        _ => Device::flex(),
    }
}
