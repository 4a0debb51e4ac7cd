//! How large a batch pays, for a ResNet under SGD and a GPT under AdamW? `docs/batch-size.md` has the method.

mod growth;
mod plot;
mod subject;
mod sweep;

use std::path::PathBuf;

use anyhow::Result;

use self::subject::{Model, Subject};
use crate::cargo::{self, Device};

#[derive(clap::Args)]
pub struct Args {
    /// CIFAR-10, as the example takes it. It is downloaded if it is not there.
    #[arg(long, default_value = "data")]
    data: PathBuf,
    /// At least 5 MB of text, for the GPT. Without it, only the ResNet is studied.
    #[arg(long)]
    text: Option<PathBuf>,
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Leaves out the runs with a batch that grows.
    #[arg(long)]
    only_sweep: bool,
    /// Where each run's result, study.svg and study.md go. The same command resumes an interrupted study.
    #[arg(long, default_value = "runs/study")]
    out: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let mut subjects = Vec::new();
    for (model, data) in [(Model::ResNet, Some(&args.data)), (Model::Gpt, args.text.as_ref())] {
        let Some(data) = data else { continue };
        let program = cargo::program(model.program(), &args.device.features())?;
        subjects.push(Subject::new(model, program, data, args.device, &args.out)?);
    }
    let sweeps = subjects.iter().map(sweep::run).collect::<Result<Vec<_>>>()?;
    plot::draw(&args.out.join("study.svg"), &subjects, &sweeps)?;
    let mut report = String::new();
    for (subject, sweep) in subjects.iter().zip(&sweeps) {
        report += &format!("## {}\n\n{}\n", subject.model.title(), sweep.table());
        if !args.only_sweep {
            report += &growth::run(subject, sweep)?;
        }
    }
    std::fs::write(args.out.join("study.md"), &report)?;
    println!("\n{report}The plot and these tables are in {}.", args.out.display());
    Ok(())
}
