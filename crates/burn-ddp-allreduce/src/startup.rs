//! From a config to a group: launch or join, share out the machine, and connect a transport.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use burn::tensor::Device;
use burn_ddp_launch::internal::{Job, Launch, Seat, Session, Timeouts, check_gpu_count};
use serde::{Serialize, de::DeserializeOwned};

use crate::exchange::Posted;
use crate::group::{Context, Inner};
use crate::trace::Trace;
use crate::transport::{self, Link};
use crate::{Group, GroupConfig, GroupError, Hardware, Transport};

/// The group while it is being set up.
pub(crate) struct Setup<'a> {
    pub(crate) config: &'a GroupConfig,
    pub(crate) context: &'a Arc<Context>,
}

impl Setup<'_> {
    pub(crate) fn limit(&self) -> Duration {
        Duration::from_secs_f64(self.config.join_timeout)
    }

    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>, GroupError> {
        let session = self.context.session.as_ref();
        Posted::send(session, name, value, self.context.world_size, self.limit())?.receive(session)
    }

    /// Shares the outcome of a step of set-up, so that all ranks fail with the first error.
    pub(crate) fn agree<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        outcome: Result<T, String>,
    ) -> Result<Vec<T>, GroupError> {
        let outcomes = self.exchange(name, &outcome)?.into_iter().enumerate();
        outcomes
            .map(|(rank, outcome)| {
                outcome.map_err(|error| GroupError::Transport(format!("rank {rank}: {error}")))
            })
            .collect()
    }
}

pub(crate) fn start(
    config: &GroupConfig,
    custom: Option<&dyn Fn(usize) -> Device>,
) -> Result<Group, GroupError> {
    config.validate().map_err(GroupError::Config)?;
    if custom.is_some() && config.hardware != Hardware::Cpu {
        return Err(GroupError::Config("`init_on` chooses the device, so leave `hardware` unset".into()));
    }
    let gpus = match config.hardware {
        Hardware::Cpu => Vec::new(),
        Hardware::Cuda => transport::visible_gpus()?,
    };
    #[cfg(feature = "cuda")]
    if config.hardware == Hardware::Cuda {
        crate::kernel_cache::set(config.kernel_cache);
    }
    let mut job = Job::from_env(config.ranks)?;
    if let (None, Some(ranks @ 2..)) = (&job, config.ranks) {
        if config.hardware == Hardware::Cuda {
            check_gpu_count(ranks, gpus.len(), config.share_gpus)?;
        }
        std::process::exit(launch(ranks)?);
    }
    let forced = matches!(config.transport, Transport::Nccl | Transport::Mpi);
    job = job.or_else(|| forced.then(Job::alone)).filter(|job| job.world_size > 1 || forced);

    let seconds = Duration::from_secs_f64;
    let timeouts =
        Timeouts { join: seconds(config.join_timeout), heartbeat: seconds(config.heartbeat_timeout) };
    let trace = config.trace.clone().or_else(|| Some(std::env::var_os("BURN_DDP_TRACE")?.into()));
    let context = Arc::new(Context {
        rank: job.as_ref().map_or(0, |job| job.rank),
        world_size: job.as_ref().map_or(1, |job| job.world_size),
        session: job.as_ref().map(|job| Session::join(job, timeouts)).transpose()?,
        collectives: AtomicU64::new(0),
        exchanges: AtomicU64::new(0),
        bytes: AtomicU64::new(0),
        trace: trace.map(Trace::new),
    });

    let setup = Setup { config, context: &context };
    let arrival = format!("start-up({:?}, {:?})", config.hardware, config.transport);
    let seats = setup.exchange(&arrival, &Seat::here(gpus))?;
    let local_rank = Seat::local_rank(&seats, context.rank);
    share_cores(seats[context.rank].core_sharers(&seats));
    let gpu = match config.hardware {
        Hardware::Cpu => None,
        Hardware::Cuda => Some(Seat::gpu(&seats, context.rank, config.share_gpus)?),
    };
    let device =
        custom.map_or_else(|| transport::device(gpu), |device| device(local_rank).without_autodiff());
    let link = Link::connect(&setup, &seats, gpu)?;
    Ok(Group(Arc::new(Inner {
        local_rank,
        device,
        training_device: Default::default(),
        timeout: seconds(config.timeout),
        first_step_timeout: seconds(config.first_step_timeout),
        in_first_step: false.into(),
        loss_weight: 1f64.to_bits().into(),
        link,
        context,
    })))
}

fn launch(ranks: usize) -> Result<i32, GroupError> {
    let program = std::env::current_exe().map_err(|error| {
        GroupError::Config(format!("cannot find this program to start its ranks: {error}"))
    })?;
    let command = [program.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    Ok(Launch { master_port: Job::chosen_port()?, ..Launch::local(command, ranks) }.run()?)
}

/// Sizes Flex's thread pool, unless the user has, by `RAYON_NUM_THREADS` or by using it already.
fn share_cores(sharers: usize) {
    let from = |name| std::env::var(name).ok()?.parse::<usize>().ok().filter(|threads| *threads > 0);
    let share = || std::thread::available_parallelism().map_or(1, |cores| (cores.get() / sharers).max(1));
    let threads = from("RAYON_NUM_THREADS").or_else(|| from("OMP_NUM_THREADS")).unwrap_or_else(share);
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
}
