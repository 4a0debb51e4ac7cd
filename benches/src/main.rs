//! Benchmarks burn-ddp against PyTorch DDP, Gloo, Open MPI and plain Burn, taking turns in one run.

#[cfg(all(feature = "bundle", not(test)))]
mod bundled;
mod contenders;
mod instructions;
mod job;
mod pictures;
mod recorder;
mod request;
mod suites;
mod table;
mod timeline;
mod worker;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use burn_ddp::Hardware;
use clap::Parser;

use crate::contenders::Contenders;
use crate::suites::Bench;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Suite {
    Collectives,
    Training,
    Memory,
    Scale,
    /// Two simulated machines on a slow link. It needs root and MPICH.
    Network,
    /// Counts the CUDA build's calls on a recorder. It needs no GPU, and measures no speed.
    Launches,
}

/// Benchmarks burn-ddp. A missed target is marked in the table, and is not an error.
#[derive(Parser)]
struct Args {
    /// [default: all but network and launches]
    suite: Option<Suite>,
    /// cpu, cuda or wgpu. [default: NVIDIA's GPUs, if there are any]
    #[arg(long)]
    device: Option<Hardware>,
    /// [default: 2 on CPUs, and one for each GPU but at least 2; 4 for memory]
    #[arg(long)]
    ranks: Option<NonZeroUsize>,
    /// Writes the rows, the hardware and the versions to this file.
    #[arg(long)]
    json: Option<PathBuf>,
    /// The folder for pictures and traces.
    #[arg(long, default_value = "runs/bench")]
    out: PathBuf,
    /// The turns that each contender gets.
    #[arg(long, default_value = "15")]
    rounds: NonZeroUsize,
    /// A Python that has PyTorch. [default: the first that is found]
    #[arg(long)]
    python: Option<PathBuf>,
    /// CIFAR-10, to compare the example with the same step on a resident batch.
    #[arg(long)]
    data: Option<PathBuf>,
    /// Measures only the rows whose names start with one of these, such as pytorch/gpt, and those that come from the
    /// same runs. They must be of one suite, and not of collectives.
    #[arg(long, value_name = "ROW", value_delimiter = ',')]
    only: Vec<String>,
    /// Leaves the host's instructions out of the launches, which Valgrind takes long to count.
    #[arg(long)]
    no_instructions: bool,
    /// Makes this process a rank, with a folder for its files.
    #[arg(long, hide = true)]
    worker: Option<PathBuf>,
}

fn main() -> Result<ExitCode> {
    #[cfg(all(feature = "bundle", not(test)))]
    if let Some(code) = bundled::run_by_name() {
        return Ok(code);
    }
    run(Args::parse()).map(|()| ExitCode::SUCCESS)
}

fn run(args: Args) -> Result<()> {
    let has_gpus = || cfg!(feature = "cuda") && !contenders::gpus().is_empty();
    let hardware = args.device.unwrap_or_else(|| if has_gpus() { Hardware::Cuda } else { Hardware::Cpu });
    if let Some(folder) = args.worker {
        return worker::serve(hardware, &folder);
    }
    let on_gpus = hardware == Hardware::Cuda;
    ensure!(!on_gpus || has_gpus(), "--device cuda needs the `cuda` feature and a GPU that nvidia-smi lists");
    for folder in args.json.iter().filter_map(|file| file.parent()).chain([args.out.as_path()]) {
        std::fs::create_dir_all(folder).with_context(|| format!("could not create {}", folder.display()))?;
    }
    let contenders = Contenders::find(hardware, args.python)?;
    let machine = contenders.describe();
    let chosen = args.ranks.map(usize::from);
    println!("{machine}");
    let ranks = chosen.unwrap_or(if on_gpus { contenders.gpus.len().max(2) } else { 2 });
    let suite_of = |row: &String| match row.split('/').next() {
        Some("launches") => Suite::Launches,
        Some("network") => Suite::Network,
        Some("memory") => Suite::Memory,
        Some("control" | "shm" | "tensors" | "hybrid") => Suite::Scale,
        _ => Suite::Training,
    };
    let suite = args.suite.or(args.only.first().map(suite_of));
    let on_wgpu = hardware == Hardware::Wgpu;
    ensure!(!on_wgpu || cfg!(feature = "wgpu"), "--device wgpu needs the `wgpu` feature");
    let suite = suite.or(on_wgpu.then_some(Suite::Training));
    ensure!(!on_wgpu || suite == Some(Suite::Training), "--device wgpu has only the training rows");
    let rounds = args.rounds.into();
    let only = args.only;
    let mut bench = Bench { contenders, ranks, rounds, out: args.out, only, table: Default::default() };

    let usual = [Suite::Collectives, Suite::Training, Suite::Memory, Suite::Scale];
    let outcome =
        suite.map_or(usual.into(), |chosen| vec![chosen]).into_iter().try_for_each(|suite| match suite {
            Suite::Collectives => bench.collectives(),
            Suite::Training if on_wgpu => bench.on_wgpu(),
            Suite::Training => bench.training(args.data.as_deref()),
            Suite::Memory => bench.memory(chosen.unwrap_or(4)),
            Suite::Scale => bench.scale(),
            Suite::Network => bench.network(),
            Suite::Launches => {
                ensure!(cfg!(feature = "cuda"), "the launches need the `cuda` feature");
                bench.launches(!args.no_instructions)
            }
        });
    // The rows so far are kept even if a later one failed.
    if let Some(file) = args.json {
        let report = serde_json::json!({"machine": machine, "ranks": ranks, "rows": bench.table});
        std::fs::write(&file, format!("{report:#}\n"))
            .with_context(|| format!("could not write {}", file.display()))?;
    }
    outcome?;
    ensure!(!bench.table.is_empty(), "no row starts with {}", bench.only.join(" or "));
    Ok(())
}
