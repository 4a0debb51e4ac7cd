//! Fine-tunes a model from the Hugging Face Hub, and writes one that `transformers` loads.

mod adapter;
mod args;
mod data;
mod earlier;
mod hub;
mod judge;
mod origin;
mod pretrained;
mod publish;
mod recipe;
mod start;
mod train;

use std::process::ExitCode;

use anyhow::Result;
use burn_ddp::{Extra, PackBatcher, ShardedLoaderConfig};
use clap::Parser;

use crate::args::Args;
use crate::data::{Data, Encoder};
use crate::start::Start;
use crate::train::Training;

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    args.check()?;
    let group = args.job.group().init()?;
    let start = Start::find(&group, &args)?;
    if start.resumed.as_ref().is_some_and(|saved| !saved.has_extra("packs")) {
        return earlier::resume(&group, &args, &start);
    }

    let encoder = Encoder::new(&start.base, args.chat_template.as_deref())?;
    let Data { packs, held_out, context, sources, description } =
        Data::prepare(&group, &args, &start.base, &encoder)?;
    let config = ShardedLoaderConfig::new(args.batch_size.get()).with_accumulation(args.accumulate.get());
    let loader = args.job.loader(config).with_lazy_shuffle(args.job.seed).init(&group, packs, PackBatcher)?;
    let loader = sources.into_iter().fold(loader, |loader, source| loader.with_source(source));
    let schedule = Extra::new(recipe::schedule(&args, loader.plan())?);
    let origin = start.origin(&group, context)?;

    let training =
        Training { args: &args, start: &start, origin: &origin, encoder, held_out, context, description };
    let extras = [("origin", &origin as _), ("packs", &loader as _), ("schedule", &schedule as _)];
    training.run(&group, &loader, &extras, |_| schedule.step())
}
