//! `cargo xtask`: the project's development commands.

mod bench;
mod bundle;
mod cargo;
mod chaos;
mod llvm;
mod parity;
mod release_check;
mod study;

use clap::Parser;

/// burn-ddp's development commands.
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Benchmarks against PyTorch DDP, Gloo and Open MPI. `bench --help` lists its flags.
    Bench(bench::Args),
    /// Packs the GPU tests, examples and benchmark for a box without Rust or a network.
    Bundle(bundle::Args),
    /// Kills and freezes ranks at random, and checks that the run ends as an undisturbed one does.
    Chaos(chaos::Args),
    /// Points the CUDA build at a local LLVM, in place of the one that it would download.
    Llvm(llvm::Args),
    /// Replays PyTorch DDP runs, and fails on any mismatch.
    Parity(parity::Args),
    /// Packages the crates, and runs the README's program from a new crate outside the checkout.
    ReleaseCheck,
    /// Measures two models' critical batch sizes, holds the noise meter against them, and tries a batch that grows.
    Study(study::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bench(args) => bench::run(args),
        Task::Bundle(args) => bundle::run(args),
        Task::Chaos(args) => chaos::run(args),
        Task::Llvm(args) => llvm::run(args),
        Task::Parity(args) => parity::run(args),
        Task::ReleaseCheck => release_check::run(),
        Task::Study(args) => study::run(args),
    }
}
