//! Replays PyTorch DDP runs on real processes, and fails on any mismatch.

mod case;
mod layers;
mod net;
mod replay;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use burn_ddp::{DdpConfig, GroupConfig, Hardware, ShardSize, Sharding, Transport};
use clap::Parser;

use self::case::Case;

/// Replays PyTorch DDP runs through burn-ddp, and fails on any mismatch.
#[derive(Parser)]
struct Args {
    /// A folder of cases, or one case.
    cases: PathBuf,
    /// cpu, cuda or wgpu; several with commas, which the ranks take in turn. Ranks share GPUs if there are too few.
    #[arg(long, default_value = "cpu", value_delimiter = ',')]
    device: Vec<Hardware>,
    /// none, optimizer, gradients or parameters; several with commas.
    #[arg(long, default_value = "none", value_delimiter = ',')]
    sharding: Vec<Sharding>,
    /// Shards within groups of K ranks, and replicates across them. K must divide each case's world size.
    #[arg(long, value_name = "K", default_value = "world")]
    shard_size: ShardSize,
    /// auto, shm, nccl or mpi.
    #[arg(long, default_value = "auto")]
    transport: Transport,
    /// Runs as a rank of this case.
    #[arg(long, hide = true)]
    rank_of: Option<PathBuf>,
}

pub(crate) fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(file) = &args.rank_of {
        return rank(&args, file);
    }
    let files = list(&args.cases).with_context(|| format!("could not list {}", args.cases.display()))?;
    ensure!(!files.is_empty(), "{} has no .json cases", args.cases.display());
    let mut failures = 0;
    for file in &files {
        let name = file.file_stem().unwrap_or_default().display();
        match job(&args, file) {
            Ok(results) => results.iter().for_each(|result| println!("{name:<14} ok    {result}")),
            Err(error) => {
                failures += 1;
                println!("{name:<14} FAILED\n{error:#}");
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} cases failed", files.len());
    println!("all {} cases passed", files.len());
    Ok(())
}

fn list(cases: &Path) -> std::io::Result<Vec<PathBuf>> {
    if cases.is_file() {
        return Ok(vec![cases.into()]);
    }
    let mut files = cases.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
    files.sort();
    Ok(files)
}

const RESULT: &str = "result: ";

/// Runs one case as a job of its own, and returns rank 0's line for each stage.
fn job(args: &Args, file: &Path) -> Result<Vec<String>> {
    // A file that is no case gets its error here, and not from each rank.
    Case::read(file)?;
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.arg("--rank-of").arg(file).args(std::env::args_os().skip(1)).output();
    let output = output.with_context(|| format!("could not start {}", command.get_program().display()))?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let results: Vec<_> =
        printed.lines().filter_map(|line| Some(line.split_once(RESULT)?.1.to_owned())).collect();
    ensure!(
        output.status.success() && results.len() == args.sharding.len(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(results)
}

fn rank(args: &Args, file: &Path) -> Result<()> {
    let case = Case::read(file)?;
    let rank = std::env::var("RANK").map_or(Ok(0), |rank| rank.parse::<usize>())?;
    let hardware = args.device[rank % args.device.len()];
    let config = GroupConfig::new().with_ranks(case.world_size).with_hardware(hardware).with_share_gpus(true);
    let group = config.with_transport(args.transport).init()?;
    for sharding in &args.sharding {
        let stage = format!("{sharding:?}").to_lowercase();
        let config = DdpConfig::new().with_sharding(*sharding).with_shard_size(args.shard_size);
        let worst =
            replay::replay(&case, &group, &config).with_context(|| format!("under sharding {stage}"))?;
        if group.rank() == 0 {
            println!(
                "{RESULT}{} ranks, sharding {stage:<10} largest difference {worst:.1e}",
                case.world_size
            );
        }
    }
    Ok(())
}
