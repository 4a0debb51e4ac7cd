//! `burn-ddp-doctor`: a first run on a new box or cluster.

mod findings;
mod measure;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
// Through `burn_ddp`, whose start hook runs the layers' trial.
use burn_ddp::{Group, GroupConfig, Hardware, Transport};
use burn_ddp_allreduce::internal::Equipment;
use burn_ddp_launch::internal::Job;
use clap::Parser;

const DEFAULT_DEVICE: &str = match (cfg!(feature = "cuda"), cfg!(feature = "wgpu")) {
    (true, _) => "cuda",
    (false, true) => "wgpu",
    (false, false) => "cpu",
};

/// Shows what each rank runs on, checks an all-reduce, and names a slow link or rank.
/// On GPUs it also shows which kernels each family of layers gets, and why.
///
/// It exits with 1 if the job cannot run or sums wrongly, and with 2 if a part of it is slow or missing, or
/// if a family of kernels has failed its trial.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// Ranks to start. Leave it out under a launcher.
    #[arg(long)]
    ranks: Option<usize>,
    /// cpu, cuda or wgpu.
    #[arg(long, default_value = DEFAULT_DEVICE)]
    device: Hardware,
    /// auto, shm, nccl or mpi.
    #[arg(long, default_value = "auto")]
    transport: Transport,
    /// Lets ranks share GPUs.
    #[arg(long)]
    share_gpus: bool,
    /// The size of the messages, in MiB.
    #[arg(long, default_value_t = 25, value_parser = clap::value_parser!(u16).range(1..=1024))]
    mebibytes: u16,
    /// Seconds to wait for the ranks to arrive, and for each collective.
    #[arg(long, default_value_t = 120.0)]
    timeout: f64,
    /// For tests: slows what this rank receives to 20 MB/s.
    #[arg(long, hide = true)]
    simulate_slow_link: Option<usize>,
}

pub(crate) fn main() -> ExitCode {
    examine(&Args::parse()).unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error}");
        ExitCode::FAILURE
    })
}

fn examine(args: &Args) -> Result<ExitCode> {
    // One rank still has to show that NCCL loads.
    let is_alone = Job::from_env(args.ranks)?.map_or(args.ranks.unwrap_or(1), |job| job.world_size) == 1;
    let is_nccl = is_alone && args.device == Hardware::Cuda && args.transport == Transport::Auto;
    let config =
        GroupConfig::new().with_ranks(args.ranks).with_hardware(args.device).with_share_gpus(args.share_gpus);
    let config = config.with_transport(if is_nccl { Transport::Nccl } else { args.transport });
    let group = config.with_join_timeout(args.timeout).with_timeout(args.timeout).init()?;
    if args.simulate_slow_link == Some(group.rank()) {
        group.simulate_link(Some(20e6));
    }

    let equipment = group.exchange(&group.equipment())?;
    equipment.iter().enumerate().for_each(|(rank, own)| say(&group, describe(rank, own)));
    let mut told = Vec::new();
    for (rank, own) in equipment.iter().enumerate().filter(|(_, own)| !own.notes.is_empty()) {
        if !told.contains(&&own.notes) {
            told.push(&own.notes);
            say(&group, format!("layers on rank {rank} and its like: {}", own.notes.join("\n  ")));
        }
    }
    let len = usize::from(args.mebibytes) << 18;
    measure::check_sums(&group, len)?;
    say(&group, format!("all-reduce of {} MiB: the values are right", args.mebibytes));
    let mut links = Vec::new();
    if group.world_size() > 1 {
        say(&group, format!("bus bandwidth: {:.2} GB/s", measure::bus_bandwidth(&group, len)? / 1e9));
        links = measure::links(&group, len)?;
    }
    for link in &links {
        say(
            &group,
            format!("link from rank {} to rank {}: {:.2} GB/s", link.from, link.to, link.speed / 1e9),
        );
    }
    let speeds = measure::products(&group, args.device)?;
    for (rank, speed) in speeds.iter().enumerate() {
        say(&group, format!("matrix products on rank {rank}: {:.0} GFLOP/s", speed / 1e9));
    }

    let findings = findings::all(&equipment, &links, &speeds);
    findings.iter().for_each(|finding| say(&group, format!("warning: {finding}")));
    if findings.is_empty() {
        say(&group, "no problem found".into());
    }
    // A launcher ends the job at the first failure, so rank 0 must have spoken by then.
    group.barrier()?;
    Ok(ExitCode::from(if findings.is_empty() || group.rank() > 0 { 0 } else { 2 }))
}

fn say(group: &Group, line: String) {
    if group.rank() == 0 {
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}

fn describe(rank: usize, Equipment { host, gpu, driver, transport, .. }: &Equipment) -> String {
    let device = gpu.as_ref().map_or("CPU".into(), |(index, id)| format!("GPU {index} ({id})"));
    let driver = driver.as_ref().map(|driver| format!(", {driver}")).unwrap_or_default();
    format!("rank {rank}: host {host}, {device}{driver}, transport {transport}")
}
