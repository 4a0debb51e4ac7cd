//! Chooses what carries a group's tensors, and hands each collective to it.
#![allow(unsafe_code, reason = "the transports map memory and call C libraries")]

pub(crate) mod environment;
mod fold;
mod machines;
mod mpi;
#[cfg(feature = "cuda")]
pub(crate) mod nccl;
mod shm;
mod staging;
mod widening;
mod worker;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use burn::tensor::Tensor;
use burn::tensor::kind::Numeric;
use burn_ddp_launch::internal::{Call, GpuChoice, Job, Placement, Session, spawn};
use serde::{Deserialize, Serialize};

pub use self::environment::on_the_host;
use self::machines::Machines;
use self::mpi::World;
use self::shm::Shm;
use self::worker::Worker;
use crate::context::Setup;
use crate::gpu::Gpus;
use crate::op::Op;
use crate::{Fault, GroupError, Pending, Transport};

pub(crate) enum Link {
    /// One rank, for which every collective is the identity.
    Alone,
    /// Shared memory, and MPI too if the group spans machines.
    Host(Worker, Option<Span>),
    #[cfg(feature = "cuda")]
    Nccl(nccl::Nccl),
}

/// What a group that spans machines hands on to its sub-groups.
pub(crate) struct Span {
    world: Arc<World>,
    /// A number for each rank, which is equal for those that share memory.
    machines: Vec<usize>,
}

/// What a rank runs on.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Equipment {
    /// The machine's name.
    pub host: String,
    /// The GPU's index, and an id that is unique in the job.
    pub gpu: Option<(usize, String)>,
    /// The GPU's memory, or 0 if that is not known.
    pub gpu_bytes: usize,
    /// The GPU's model and driver.
    pub driver: Option<String>,
    /// What carries its tensors.
    pub transport: String,
    /// Whether the GPU is an adapter that computes on the CPU.
    pub is_software: bool,
    /// What the start hooks found of the GPU, a line for each fact.
    pub notes: Vec<String>,
    /// What any rank of the job lacks, each with its cure.
    pub problems: Vec<String>,
}

impl Link {
    pub(crate) fn connect(
        setup: &Setup,
        job: Option<&Job>,
        asked: Transport,
        placements: &[Placement],
        gpu: Option<(&dyn Gpus, GpuChoice)>,
        is_all_cuda: bool,
    ) -> Result<Self, GroupError> {
        let Some(job) = job else { return Ok(Self::Alone) };
        match (choose(asked, is_all_cuda, placements)?, gpu) {
            #[cfg(feature = "cuda")]
            (Transport::Nccl, Some((gpus, choice))) => {
                nccl::Nccl::connect(setup, gpus, choice).map(Self::Nccl)
            }
            (Transport::Mpi, _) => {
                let mut machines = Placement::machines(placements);
                let world = Arc::new(World::start(setup, job, machines[setup.context.rank] == 0)?);
                if asked == Transport::Mpi {
                    machines = (0..machines.len()).collect();
                }
                Self::across_machines(setup, Span { world, machines })
            }
            _ => Self::in_shared_memory(setup),
        }
    }

    /// A transport of the same kind, for the sub-group of these `ranks`.
    pub(crate) fn split(&self, setup: &Setup, ranks: &[usize]) -> Result<Self, GroupError> {
        match self {
            _ if ranks.len() == 1 => Ok(Self::Alone),
            Self::Alone => Ok(Self::Alone),
            Self::Host(_, None) => Self::in_shared_memory(setup),
            Self::Host(_, Some(span)) => {
                let machines: Vec<_> = ranks.iter().map(|rank| span.machines[*rank]).collect();
                if machines.iter().all(|machine| *machine == machines[0]) {
                    Self::in_shared_memory(setup)
                } else {
                    Self::across_machines(setup, Span { world: span.world.clone(), machines })
                }
            }
            #[cfg(feature = "cuda")]
            Self::Nccl(nccl) => nccl.split(setup).map(Self::Nccl),
        }
    }

    fn in_shared_memory(setup: &Setup) -> Result<Self, GroupError> {
        let shm = Shm::connect(setup, &Vec::from_iter(0..setup.context.world_size))?;
        Ok(shm
            .map_or(Self::Alone, |shm| Self::Host(Worker::spawn(Box::new(shm), setup.context.clone()), None)))
    }

    fn across_machines(setup: &Setup, span: Span) -> Result<Self, GroupError> {
        let transport = Machines::connect(setup, &span.world, &span.machines)?;
        Ok(Self::Host(Worker::spawn(Box::new(transport), setup.context.clone()), Some(span)))
    }

    /// Whether it gives a result only if all ranks made the same call.
    pub(crate) fn compares_calls(&self) -> bool {
        matches!(self, Self::Alone | Self::Host(..))
    }

    /// The transport's name and version.
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Alone => "none".into(),
            Self::Host(_, Some(span)) => span.world.version(),
            Self::Host(_, None) => "shared memory".into(),
            #[cfg(feature = "cuda")]
            Self::Nccl(nccl) => format!("NCCL {}", nccl.version()),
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
            Self::Host(worker, _) => worker.start(call, op, flat),
            #[cfg(feature = "cuda")]
            Self::Nccl(nccl) => nccl.start(call, op, flat),
        }
    }
}

/// Waits for another thread's `outcome`, for as long as `call` can still finish.
fn wait_for<T>(session: &Session, call: &Call, outcome: &mpsc::Receiver<T>) -> Result<T, Fault> {
    loop {
        match outcome.recv_timeout(Duration::from_millis(100)) {
            Ok(outcome) => return Ok(outcome),
            Err(_) => session.watch(call)?,
        }
    }
}

/// Runs `work` on a thread that can be left behind.
fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> mpsc::Receiver<T> {
    let (sender, receiver) = mpsc::channel();
    spawn(move || sender.send(work()));
    receiver
}

fn choose(asked: Transport, is_all_cuda: bool, placements: &[Placement]) -> Result<Transport, GroupError> {
    let afar = placements.iter().position(|placement| !placement.is_beside(&placements[0]));
    match (asked, afar) {
        (Transport::Nccl, _) => Ok(Transport::Nccl),
        (Transport::Auto, _) if is_all_cuda => Ok(Transport::Nccl),
        (Transport::Auto | Transport::Shm, None) => Ok(Transport::Shm),
        (Transport::Auto | Transport::Mpi, _) => Ok(Transport::Mpi),
        (Transport::Shm, Some(rank)) => Err(GroupError::Config(format!(
            "rank 0 is on {} and rank {rank} on {}, but shared memory serves one machine: leave `transport` unset",
            placements[0].host, placements[rank].host
        ))),
    }
}
