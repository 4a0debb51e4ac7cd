//! Fine-tunes a model from the Hugging Face Hub, and writes one that `transformers` loads.
//!
//! This file is the whole loop. `burn_ddp_llm` has the model, the data and the export.

mod args;
mod dry_run;
mod earlier;
mod origin;
mod recipe;
mod results;
mod start;

use std::process::ExitCode;

use anyhow::Result;
use burn_ddp::{
    BatchSize, Checkpointed, Extra, Loader, MicroBatch, PackBatcher, PackedBatch, ShardedLoaderConfig,
};
use burn_ddp_llm::HeldOut;
use clap::Parser;

use crate::args::Args;
use crate::origin::Origin;
use crate::start::{Built, NEW_RUN, Start};

/// What the loop needs besides its batches.
struct Training<'a> {
    args: &'a Args,
    start: &'a Start,
    origin: &'a Extra<Origin>,
    held_out: HeldOut,
    /// The most tokens in a record.
    context: usize,
    batch_size: usize,
    /// The lines that describe the data to the user.
    description: Vec<String>,
}

fn main() -> Result<ExitCode> {
    let args = &Args::parse();
    args.check()?;
    if args.dry_run {
        return dry_run::show(args);
    }
    let group = args.job.group().init()?;
    let start = &Start::find(&group, args)?;
    if start.streams_its_text() {
        return earlier::resume(&group, args, start);
    }

    let data = args.data().with_earlier_run(start.has_earlier_tokens).init(&group, &start.base)?;
    let config = ShardedLoaderConfig::new(args.batch_size.initial()).with_accumulation(args.accumulate.get());
    let config = args.job.loader(config).with_lazy_shuffle(args.job.seed);
    let mut loader = config.init(&group, data.packs, PackBatcher)?.with_any_length(start.has_earlier_tokens);
    for source in data.sources {
        loader = loader.with_source(source.with_advice(NEW_RUN));
    }
    let schedule = Extra::new(recipe::schedule(args, &mut loader)?);
    let origin = &start.origin(&group, data.context)?;
    let mut built = start.build(&group, args, data.context)?;
    if args.batch_size == BatchSize::Auto {
        loader.fit_batch_size(&mut built.replica, None, |model, batch| (model.loss(&batch), batch.count))?;
    }

    let batch_size = loader.batch_size();
    let (held_out, context, description) = (data.held_out, data.context, data.description);
    let extras = [("origin", origin as _), ("packs", &loader as _), ("schedule", &schedule as _)];
    let training = Training { args, start, origin, held_out, context, batch_size, description };
    training.run(built, &loader, &extras, |_| schedule.step())
}

impl Training<'_> {
    /// `rate` gives each step's learning rate, from the number of steps so far. Collective.
    fn run<L: Loader<Batch: Into<Option<PackedBatch>>>>(
        &self,
        Built { mut replica, state_bytes, published_bytes }: Built,
        loader: &L,
        extras: &[(&str, &dyn Checkpointed)],
        rate: impl Fn(u64) -> f64,
    ) -> Result<ExitCode> {
        let Self { args, start, origin, .. } = *self;
        let mut run = start.open_run(args, &mut replica, extras)?;
        let reserve = run.reserve(published_bytes)?;
        run.say(format!(
            "{}: about {} MiB a rank, and the activations",
            start.base.name(),
            state_bytes >> 20
        ));
        self.description.iter().for_each(|line| run.say(line));
        if origin.with(|origin| origin.loss.is_none()) {
            let before = self.held_out.score(&mut run, &mut replica, self.batch_size)?;
            origin.with(|origin| origin.loss = before);
        }

        let interval = recipe::steps_between_scores(args, loader.plan());
        for batch in run.batches(loader.cycle()) {
            let loss = match batch?.into() {
                Some(batch) => (replica.model().loss(&batch), batch.count).into(),
                None => MicroBatch::empty(),
            };
            if !loader.ends_step() {
                replica.accumulate(loss)?;
                continue;
            }
            let rate = rate(replica.steps());
            run.step(&mut replica, rate, loss)?;
            // A run's last step is evaluated after the loop.
            if replica.steps().is_multiple_of(interval) && (!run.is_over() || run.was_stopped()) {
                self.held_out.score(&mut run, &mut replica, self.batch_size)?;
            }
        }

        if !run.was_stopped() {
            drop(reserve);
            self.publish(&mut run, &mut replica)?;
            self.judge(&mut run, &mut replica)?;
        }
        Ok(run.finish(&mut replica)?)
    }
}
