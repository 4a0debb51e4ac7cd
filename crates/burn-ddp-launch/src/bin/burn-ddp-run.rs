//! `burn-ddp-run`: starts a program once per rank, with torchrun's flags and variables.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Command, exit};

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
    /// Machines in the job. Run this command on each of them.
    #[arg(long, default_value = "1")]
    nnodes: NonZeroUsize,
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
    /// Accepted and ignored, so that a torchrun command line works unchanged.
    #[arg(long, aliases = ["no_python", "standalone"], overrides_with = "no_python")]
    no_python: bool,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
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
    let (nodes, node_rank) = (args.nnodes.get(), args.node_rank);
    if node_rank >= nodes {
        return Err(format!("--node-rank is {node_rank} but --nnodes is {nodes}").into());
    }
    let own = [std::env::current_exe()?.into(), BECOME_RANK.into(), std::process::id().to_string().into()];
    let command = own.into_iter().chain(args.command).collect();
    let launch = Launch {
        nodes,
        node_rank,
        master_addr: args.master_addr,
        master_port: args.master_port,
        max_restarts: args.max_restarts,
        ..Launch::local(command, args.nproc_per_node.get())
    };
    Ok(launch.run()?)
}
