//! `burn-ddp-run`: starts a program once per rank, with torchrun's flags and variables.

use std::ffi::OsString;
use std::num::{NonZeroUsize, ParseIntError};
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Command, exit};
use std::time::Duration;

use burn_ddp_launch::internal::{Launch, die_with_parent, say};
use clap::Parser;

/// Each rank starts as this program, binds itself to the launcher's life, and becomes the user's.
const BECOME_RANK: &str = "--become-rank-of";

/// Starts a program once per rank on this machine.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// Ranks on each machine.
    #[arg(long, alias = "nproc_per_node", default_value = "1")]
    nproc_per_node: NonZeroUsize,
    /// Machines in the job, or MIN:MAX as in torchrun. Run this command on each of them.
    #[arg(long, default_value = "1", value_parser = node_range)]
    nnodes: (NonZeroUsize, NonZeroUsize),
    /// The fewest machines that the job starts or restarts with. Machine 0 must be one [default: all].
    #[arg(long, alias = "min_nodes")]
    min_nodes: Option<NonZeroUsize>,
    /// With --min-nodes, how long a start that has enough machines waits for the rest.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    node_wait: u32,
    /// This machine's position, from 0.
    #[arg(long, alias = "node_rank", default_value_t = 0)]
    node_rank: usize,
    /// The address of machine 0.
    #[arg(long, alias = "master_addr", default_value = "127.0.0.1")]
    master_addr: String,
    /// A free port on machine 0 [default: any on one machine, 29500 on several].
    #[arg(long, alias = "master_port", value_parser = clap::value_parser!(u16).range(1..))]
    master_port: Option<u16>,
    /// How many times to start all ranks again after a failure.
    #[arg(long, alias = "max_restarts", default_value_t = 0)]
    max_restarts: usize,
    /// The job's name. Machines that have it belong to the job, whatever their commands [default: a machine must
    /// have the job's program, and once the job has started, the arguments of one of its machines].
    #[arg(long, alias = "rdzv_id", value_name = "NAME")]
    rdzv_id: Option<String>,
    /// Accepted and ignored, so that a torchrun command line works unchanged.
    #[arg(long, aliases = ["no_python", "standalone"], overrides_with = "no_python")]
    no_python: bool,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn node_range(text: &str) -> Result<(NonZeroUsize, NonZeroUsize), ParseIntError> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    Ok((least.parse()?, most.parse()?))
}

fn main() {
    let raw: Vec<_> = std::env::args_os().collect();
    if let [_, flag, launcher, program, args @ ..] = &raw[..]
        && flag == BECOME_RANK
    {
        die_with_parent();
        if *launcher == *parent_id().to_string() {
            let error = Command::new(program).args(args).exec();
            say::error(format!("could not start {program:?}: {error}"));
        }
        exit(127);
    }
    exit(launch(Args::parse()).unwrap_or_else(|error| {
        say::error(error);
        2
    }));
}

fn launch(args: Args) -> Result<i32, Box<dyn std::error::Error>> {
    let nodes = args.nnodes.1.get();
    let node_rank = args.node_rank;
    let min_nodes = args.min_nodes.unwrap_or(args.nnodes.0).get();
    if min_nodes > nodes {
        return Err(
            format!("the job is to have at least {min_nodes} machines, but --nnodes allows {nodes}").into()
        );
    }
    if node_rank >= nodes {
        return Err(format!("--node-rank is {node_rank} but --nnodes is {nodes}").into());
    }
    let own = [std::env::current_exe()?.into(), BECOME_RANK.into(), std::process::id().to_string().into()];
    let launch = Launch {
        wrapper: own.into(),
        job_name: args.rdzv_id,
        nodes,
        min_nodes,
        node_wait: Duration::from_secs(args.node_wait.into()),
        node_rank,
        master_addr: args.master_addr,
        master_port: args.master_port,
        max_restarts: args.max_restarts,
        ..Launch::local(args.command, args.nproc_per_node.get())
    };
    Ok(launch.run()?)
}
