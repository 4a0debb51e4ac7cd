//! Trains a ResNet across ranks. This file is the whole loop, and `recipe.rs` has its numbers.

mod args;
mod data;
mod objective;
mod recipe;

use std::process::ExitCode;

use anyhow::Result;
use burn::lr_scheduler::LrScheduler;
use burn_ddp::ShardedLoaderConfig;
use clap::Parser;

use crate::data::Stack;
use crate::objective::{Objective, evaluate};

fn main() -> Result<ExitCode> {
    let args = args::Args::parse();
    let group = args.group()?;
    let (train, test) = data::load(&args, &group)?;
    let recipe = recipe::Recipe::new(&args);

    let config = args.ddp();
    let run = args.run().with_epochs(recipe.epochs);
    let model = recipe.model(train.shape[0], train.classes, &config.device(&group))?;
    let mut replica = config.init(&group, model, recipe.optimizer()?)?;

    let stack = Stack { shape: train.shape, dtype: replica.dtype() };
    let test = ShardedLoaderConfig::evaluation(recipe.batch_size).init(&group, test, stack)?;
    let accumulation = run.accumulation(&group, args.accumulate)?;
    let loader = ShardedLoaderConfig::new(recipe.batch_size).with_accumulation(accumulation);
    let loader = loader.with_shuffle(args.job.seed).with_workers(2).init(&group, train, stack)?;
    let mut loader = loader.with_augmentation(recipe.augmentation);
    let mut schedule = recipe.schedule(loader.plan())?;
    let mut objective = Objective::new(args.replay);

    let mut run = run.init(&mut replica, &mut [&mut loader, &mut schedule])?;
    for batch in run.batches(loader.cycle()) {
        let loss = objective.loss(&run, &replica, batch?)?;
        if !loader.ends_step() {
            replica.accumulate(loss)?;
            continue;
        }
        let lr = schedule.step();
        run.guard_step(&mut replica, &[&loader, &schedule])?;
        replica.step_deferred(lr, loss)?;
        if loader.ends_epoch() {
            evaluate(&mut run, &mut replica, &test)?;
        }
        run.end_step(&mut replica, &[&loader, &schedule])?;
    }
    if !loader.ends_epoch() && !run.was_stopped() {
        evaluate(&mut run, &mut replica, &test)?;
    }
    let exit_code = run.exit_code();
    run.finish(&mut replica, &[&loader, &schedule])?;
    Ok(exit_code)
}
