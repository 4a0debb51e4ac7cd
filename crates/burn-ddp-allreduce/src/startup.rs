//! From a config to a group: launch or join, share out the machine, and connect a transport.

use std::sync::Arc;
use std::time::Duration;

use burn::tensor::Device;
use burn_ddp_launch::internal::{Cores, Job, Launch, Placement, Session, Timeouts, check_gpu_count, say};

use crate::context::{Context, Setup};
use crate::group::{Inner, Process};
use crate::posted::Audience;
use crate::trace::Trace;
use crate::transport::{Gpus, Link, Readiness};
use crate::{Group, GroupConfig, GroupError, Hardware, Transport};

impl GroupConfig {
    /// Joins the job, and returns once every rank has.
    ///
    /// With several ranks and no launcher, this process becomes the launcher: it runs the same
    /// program once per rank, waits, and **exits** with their result. Call it early in `main`,
    /// since everything before it runs in every process. The first job on a kind of GPU starts the program a few
    /// more times, to try the fused layers' kernels, and those processes exit here too.
    pub fn init(&self) -> Result<Group, GroupError> {
        start(self, None, Gpus::real())
    }

    /// Like [`init`](Self::init), on another Burn backend. `device` maps a local rank to its device.
    pub fn init_on(&self, device: impl Fn(usize) -> Device) -> Result<Group, GroupError> {
        start(self, Some(&device), Gpus::real())
    }

    /// For tests: like [`init`](Self::init), with a stand-in for CUDA and NCCL.
    #[doc(hidden)]
    #[cfg(feature = "cuda")]
    pub fn init_with(
        &self,
        platform: &'static dyn crate::internal::nccl::Platform,
    ) -> Result<Group, GroupError> {
        start(self, None, Ok(Gpus(platform)))
    }
}

fn start(
    config: &GroupConfig,
    custom: Option<&dyn Fn(usize) -> Device>,
    gpus: Result<Gpus, GroupError>,
) -> Result<Group, GroupError> {
    config.validate().map_err(GroupError::Config)?;
    if custom.is_some() && config.hardware != Hardware::Cpu {
        return Err(GroupError::Config("`init_on` chooses the device, so leave `hardware` unset".into()));
    }
    #[cfg(feature = "cuda")]
    {
        crate::gpu::serve_trial_if_asked(&gpus);
        crate::transport::environment::prepare();
    }
    let gpus = (config.hardware == Hardware::Cuda).then_some(gpus).transpose()?;
    let visible = gpus.map(Gpus::visible).transpose()?.unwrap_or_default();
    let mut job = Job::from_env(config.ranks)?;
    if let (None, Some(ranks @ 2..)) = (&job, config.ranks) {
        if config.hardware == Hardware::Cuda {
            check_gpu_count(ranks, visible.len(), config.share_gpus)?;
        }
        std::process::exit(launch(ranks)?);
    }
    let forced = matches!(config.transport, Transport::Nccl | Transport::Mpi);
    if forced && job.is_none() {
        job = Some(Job::alone()?);
    }
    job = job.filter(|job| job.world_size > 1 || forced);

    let seconds = Duration::from_secs_f64;
    let timeouts =
        Timeouts { join: seconds(config.join_timeout), heartbeat: seconds(config.heartbeat_timeout) };
    let trace = config.trace.clone().or_else(|| Some(std::env::var_os("BURN_DDP_TRACE")?.into()));
    say::set_rank(job.as_ref().map_or(0, |job| job.rank));
    let context = Arc::new(Context {
        rank: job.as_ref().map_or(0, |job| job.rank),
        world_size: job.as_ref().map_or(1, |job| job.world_size),
        session: job.as_ref().map(|job| Session::join(job, timeouts)).transpose()?,
        counts: Default::default(),
        trace: trace.map(|folder| Arc::new(Trace::new(folder))),
        parent: None,
    });

    let setup = Setup { limit: timeouts.join, context: &context };
    let arrival = format!("start-up({:?}, {:?})", config.hardware, config.transport);
    let placements =
        context.post_list(arrival, &Placement::here(visible.clone()), Audience::All, setup.limit)?.wait()?;
    let local_rank = Placement::local_rank(&placements, context.rank);
    let cores = placements[context.rank].cores(&placements);
    share_cores(cores);
    let choose =
        |gpus| Placement::gpu(&placements, context.rank, config.share_gpus).map(|choice| (gpus, choice));
    let gpu = gpus.map(choose).transpose()?;
    let readiness = match gpu {
        #[cfg(feature = "cuda")]
        Some((gpus, choice)) => crate::gpu::prepare(&setup, config, gpus.0, choice.index, cores)?,
        _ => Readiness::default(),
    };
    let device = match (custom, gpu) {
        (Some(device), _) => device(local_rank).without_autodiff(),
        (None, Some((gpus, choice))) => gpus.device(choice.index),
        (None, None) => Device::flex(),
    };
    let link = Link::connect(&setup, job.as_ref(), config.transport, &placements, gpu)?;
    let own = &placements[context.rank];
    let process = Arc::new(Process {
        local_rank,
        machine: Placement::machines(&placements)[context.rank],
        host: own.host.clone(),
        gpu: gpu.map(|(_, choice)| (choice.index, visible[choice.index].clone())),
        readiness,
        device,
        timeout: seconds(config.timeout),
        long_timeout: seconds(config.first_step_timeout.max(config.timeout)),
        heartbeat_timeout: seconds(config.heartbeat_timeout),
        first_step_timeout: Arc::new(()),
    });
    Ok(Group::new(Inner { process, suffix: String::new(), link, context, parent: None }))
}

fn launch(ranks: usize) -> Result<i32, GroupError> {
    let program = std::env::current_exe().map_err(|error| {
        GroupError::Config(format!("cannot find this program to start its ranks: {error}"))
    })?;
    let command = [program.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    Ok(Launch { master_port: Job::chosen_port()?, ..Launch::local(command, ranks) }.run()?)
}

/// This program with its arguments, for a trial. It runs until it calls [`GroupConfig::init`].
#[cfg(feature = "cuda")]
pub(crate) fn this_program() -> std::io::Result<std::process::Command> {
    let mut command = std::process::Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1));
    Ok(command)
}

/// Sizes Flex's thread pool, unless the user has, by `RAYON_NUM_THREADS` or by using it already.
fn share_cores(cores: Cores) {
    let from = |name| std::env::var(name).ok()?.parse::<usize>().ok().filter(|threads| *threads > 0);
    let threads = from("RAYON_NUM_THREADS").or_else(|| from("OMP_NUM_THREADS")).unwrap_or(cores.each());
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
}
