//! Trains a character-level GPT with sharded state and token-weighted accumulation.

mod args;
mod earlier;
mod text;

use std::process::ExitCode;

use anyhow::Result;
use burn::data::dataset::InMemDataset;
use burn::module::ParamGroup;
use burn::prelude::*;
use burn_ddp::{
    BatchGrowth, BatchSize, Extra, FusedAdamWConfig, LrScalingConfig, ScalingRule, ShardedLoaderConfig,
};
use char_gpt::Gpt;
use clap::Parser;

use self::text::{Pad, Passage, Text};

pub(crate) fn main() -> Result<ExitCode> {
    let args = args::Args::parse();
    args.check()?;
    let group = args.job.group().init()?;

    let Text { alphabet, train, test, prompt, source } = Text::read(args.text.as_deref(), args.context)?;
    let loader = args.loader().init(&group, InMemDataset::new(train), Pad)?;
    let mut loader = loader.with_source(source).with_augmentation(Passage::slide);
    let schedule = LrScalingConfig::new(args.lr, 16)
        .with_rule(ScalingRule::SquareRoot)
        .with_warmup_steps(args::WARMUP_STEPS)
        .with_warmup_from_zero(true)
        .with_decay(args.decay());
    let schedule = match args.grow_batch {
        Some(most) => loader.grow_batch(BatchGrowth::UpTo(most), &schedule)?,
        None => schedule.init(loader.plan())?,
    };
    let schedule = Extra::new(schedule);

    let config = args.job.ddp().with_max_grad_norm(1.0).with_noise_scale(args.noise_scale);
    let sizes = args.sizes(alphabet.len());
    let device = config.device(&group);
    let model = match &args.weights {
        // The other ranks get rank 0's weights, and may not see the folder.
        Some(folder) if group.rank() == 0 => earlier::model(folder, sizes, &alphabet, &device)?,
        _ => Gpt::new(sizes, &device),
    };
    let parameters = model.num_params();
    let estimate = config.estimate_memory(&model, config.shard_count(&group)?, 2)?;
    let vectors = ParamGroup::from_any_predicates(vec!["bias", "gamma", "beta"]);
    let optimizer = FusedAdamWConfig::new().with_weight_decay(0.1).init()?.without_decay(vectors);
    let mut replica = config.init(&group, model, optimizer)?;
    if args.batch_size == BatchSize::Auto {
        loader.fit_batch_size(&mut replica, None, |model, batch| model.loss(batch.tokens, batch.targets))?;
    }
    let test =
        ShardedLoaderConfig::evaluation(loader.batch_size()).init(&group, InMemDataset::new(test), Pad)?;
    let mut run = args.run().init(&mut replica, &[("loader", &loader), ("schedule", &schedule)])?;
    if let Some(folder) = args.folder()
        && group.rank() == 0
    {
        earlier::record_alphabet(&folder, &alphabet)?;
    }
    run.say(format!("{parameters} parameters, sharding {:?}", args.job.sharding));

    for batch in run.batches(loader.cycle()) {
        let batch = batch?;
        // Passages differ in length, so each loss comes with its number of tokens.
        let loss = (replica.model().loss(batch.tokens, batch.targets), batch.count);
        if loader.ends_step() {
            run.step(&mut replica, schedule.step(), loss)?;
        } else {
            replica.accumulate(loss)?;
        }
    }

    if run.was_stopped() {
        return Ok(run.finish(&mut replica)?);
    }

    let (total, count) = replica.evaluate(|model| {
        test.iter().try_fold((0.0, 0), |(total, count), batch| {
            let batch = batch?;
            anyhow::Ok((
                total + model.loss(batch.tokens, batch.targets).into_scalar::<f64>() * batch.count as f64,
                count + batch.count,
            ))
        })
    })??;
    run.score(&mut replica, "held-out loss", total, count)?;
    // Only rank 0 runs the model here. The other ranks send it their shards.
    let sample = replica.evaluate(|model| {
        (group.rank() == 0).then(|| continue_text(model, prompt, args.context, &group.device()))
    })?;
    let sample: String = sample.iter().flatten().map(|token| alphabet[*token as usize]).collect();
    run.say(format!("sample: {sample:?}"));
    run.note("sample", sample);
    for (rank, peak) in group.exchange(&burn_ddp::peak_bytes(&group.device()))?.iter().enumerate() {
        let state = (estimate.total() - estimate.buckets) as f64 / 1e6;
        let peak = peak.map_or("unknown".into(), |bytes| format!("{:.1} MB", bytes as f64 / 1e6));
        run.say(format!(
            "memory of rank {rank}: {state:.1} MB of model state by the estimate, {peak} at the peak"
        ));
    }
    Ok(run.finish(&mut replica)?)
}

fn continue_text(model: &Gpt, mut tokens: Vec<i32>, context: usize, device: &Device) -> Vec<i32> {
    for _ in 0..80 {
        let recent = &tokens[tokens.len().saturating_sub(context)..];
        let logits = model.forward(Tensor::<1, Int>::from_data(recent, device).unsqueeze());
        tokens.push(logits.narrow(1, recent.len() - 1, 1).argmax(2).into_scalar());
    }
    tokens
}
