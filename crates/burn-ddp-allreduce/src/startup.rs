//! From a config to a group: launch or join, share out the machine, and connect a transport.

use std::sync::Arc;
use std::time::Duration;

use burn::tensor::Device;
use burn_ddp_launch::internal::{Cores, Job, Launch, Placement, Session, Timeouts, check_gpu_count, say};

use crate::context::{Context, Setup};
use crate::gpu::readiness::{self, StartHook};
use crate::gpu::{self, Gpus};
use crate::group::{Inner, Process};
use crate::trace::Trace;
use crate::transport::{Equipment, Link};
use crate::{Group, GroupConfig, GroupError, Hardware, Transport};

impl GroupConfig {
    /// Joins the job, and returns once every rank has.
    ///
    /// With several ranks and no launcher, this process becomes the launcher: it runs the same
    /// program once per rank, waits, and **exits** with their result. Call it early in `main`,
    /// since everything before it runs in every process. With `burn-ddp`, the first job on a kind of GPU starts
    /// the program a few more times to try that GPU's kernels, and those processes exit here too.
    ///
    /// It adds environment variables for NCCL, MPI and Burn, so call it before a C library starts threads.
    pub fn init(&self) -> Result<Group, GroupError> {
        start(self, None, gpu::of(self.hardware))
    }

    /// Like [`init`](Self::init), on another Burn backend. `device` maps a local rank to its device.
    pub fn init_on(&self, device: impl Fn(usize) -> Device) -> Result<Group, GroupError> {
        start(self, Some(&device), Ok(None))
    }
}

pub(crate) fn start(
    config: &GroupConfig,
    custom: Option<&dyn Fn(usize) -> Device>,
    gpus: Result<Option<&dyn Gpus>, GroupError>,
) -> Result<Group, GroupError> {
    config.validate().map_err(GroupError::Config)?;
    if custom.is_some() && config.hardware != Hardware::Cpu {
        return Err(GroupError::Config("`init_on` chooses the device, so leave `hardware` unset".into()));
    }
    inventory::iter::<StartHook>().for_each(|hook| (hook.on_entry)());
    #[cfg(feature = "gpu")]
    crate::transport::environment::prepare();
    let gpus = gpus?;
    let visible = gpus.map(Gpus::visible).transpose()?.unwrap_or_default();
    let mut job = Job::from_env(config.ranks)?;
    let to_launch = config.ranks.filter(|ranks| job.is_none() && *ranks > 1);
    if gpus.is_some() {
        check_gpu_count(to_launch.unwrap_or(1), visible.len(), config.share_gpus)?;
    }
    if let Some(ranks) = to_launch {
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
    let arrival = format!("start-up({:?})", config.transport);
    let own = (Placement::here(visible.clone()), config.hardware);
    let (placements, hardware): (Vec<_>, Vec<_>) =
        setup.exchange::<(Placement, Hardware)>(&arrival, &own, Duration::ZERO)?.into_iter().unzip();
    let local_rank = Placement::local_rank(&placements, context.rank);
    let cores = placements[context.rank].cores(&placements);
    share_cores(cores);
    let gpu = gpus.zip(Placement::gpu(&placements, context.rank, config.share_gpus)?);
    let are_all = |kind| hardware.iter().all(|own| *own == kind);
    let mut equipment = Equipment {
        host: placements[context.rank].host.clone(),
        gpu: gpu.map(|(_, choice)| (choice.index, visible[choice.index].clone())),
        ..Equipment::default()
    };
    if !are_all(Hardware::Cpu) {
        readiness::prepare(&setup, config, gpu, cores, &mut equipment)?;
    }
    let device = match (custom, gpu) {
        (Some(device), _) => device(local_rank).without_autodiff(),
        (None, Some((gpus, choice))) => gpus.device(choice.index),
        (None, None) => Device::flex(),
    };
    let link =
        Link::connect(&setup, job.as_ref(), config.transport, &placements, gpu, are_all(Hardware::Cuda))?;
    let process = Arc::new(Process {
        local_rank,
        machine: Placement::machines(&placements)[context.rank],
        equipment,
        device,
        timeout: seconds(config.timeout),
        long_timeout: seconds(config.first_step_timeout.max(config.timeout)),
        heartbeat_timeout: seconds(config.heartbeat_timeout),
        long_timeout_holders: Arc::new(()),
    });
    Ok(Group::new(Inner {
        process,
        suffix: String::new(),
        extensions: Default::default(),
        link,
        context,
        parent: None,
    }))
}

fn launch(ranks: usize) -> Result<i32, GroupError> {
    let program = std::env::current_exe().map_err(|error| {
        GroupError::Config(format!("cannot find this program to start its ranks: {error}"))
    })?;
    let command = [program.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    Ok(Launch { master_port: Job::chosen_port()?, ..Launch::local(command, ranks) }.run()?)
}

/// Sizes Flex's thread pool, unless the user has, by `RAYON_NUM_THREADS` or by using it already.
fn share_cores(cores: Cores) {
    let from = |name| std::env::var(name).ok()?.parse::<usize>().ok().filter(|threads| *threads > 0);
    let threads = from("RAYON_NUM_THREADS").or_else(|| from("OMP_NUM_THREADS")).unwrap_or(cores.each());
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
}
