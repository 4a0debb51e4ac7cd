//! Trains a ResNet across ranks. This file is the whole loop, and `recipe.rs` has the hyperparameters.

mod args;
mod data;
mod fast;
mod objective;
mod recipe;

use burn_ddp::Extra;
use clap::Parser;

use self::objective::{Objective, evaluate, mean_loss};

pub(crate) fn main() -> anyhow::Result<std::process::ExitCode> {
    let args = args::Args::parse();
    args.check()?;
    let group = args.job.group().init()?;
    let (train, test) = data::load(&args, &group)?;
    if args.recipe == args::RecipeName::Fast {
        return fast::train(&args, &group, train, test);
    }
    let recipe = recipe::Recipe::new(&args);

    let config = args.ddp();
    let model = recipe.model(train.shape[0], train.classes, &config.device(&group))?;
    let mut replica = config.init(&group, model, recipe.optimizer()?)?;
    let (mut loader, test) = recipe.loaders(&mut replica, train, test)?;
    let schedule = Extra::new(recipe.schedule(&mut loader)?);
    let mut objective = Objective::new(mean_loss, args.replay);

    let run = args.run().with_epochs(recipe.epochs);
    let mut run = run.init(&mut replica, &[("loader", &loader), ("schedule", &schedule)])?;
    for batch in run.batches(loader.cycle()) {
        let loss = objective.loss(&run, &replica, batch?)?;
        if loader.ends_step() {
            run.step(&mut replica, schedule.step(), loss)?;
        } else {
            replica.accumulate(loss)?;
        }
        if loader.ends_epoch() {
            evaluate(&mut run, &mut replica, &test)?;
        }
    }
    if !loader.ends_epoch() && !run.was_stopped() {
        evaluate(&mut run, &mut replica, &test)?;
    }
    Ok(run.finish(&mut replica)?)
}
