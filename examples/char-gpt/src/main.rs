//! Trains a character-level GPT with sharded state and token-weighted accumulation.

mod text;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::LrScheduler;
use burn::module::ParamGroup;
use burn::prelude::*;
use burn_ddp::{
    DdpConfig, FusedAdamWConfig, GroupConfig, Hardware, LrScalingConfig, Precision, ScalingRule,
    ShardedLoaderConfig, Sharding, StepReport,
};
use char_gpt::{Gpt, Sizes};
use clap::Parser;

use crate::text::{Pad, Text};

/// Trains a character-level GPT across ranks.
#[derive(Parser)]
struct Args {
    /// Ranks to start. Leave it out under torchrun, mpirun or srun.
    #[arg(long)]
    ranks: Option<usize>,
    /// cpu or cuda.
    #[arg(long, default_value = "cpu")]
    device: Hardware,
    /// Lets ranks share GPUs, for a test run.
    #[arg(long)]
    share_gpus: bool,
    /// none, optimizer, gradients or parameters.
    #[arg(long, default_value = "parameters")]
    sharding: Sharding,
    /// full or bf16.
    #[arg(long, default_value = "full")]
    precision: Precision,
    /// A UTF-8 text file. [default: the Apache licence]
    #[arg(long, alias = "data")]
    text: Option<PathBuf>,
    /// Steps to take.
    #[arg(long, alias = "steps", default_value_t = 200)]
    max_steps: u64,
    /// Passages in one rank's micro-batch.
    #[arg(long, default_value_t = 4)]
    batch_size: usize,
    /// Micro-batches in a step.
    #[arg(long, default_value_t = 2)]
    accumulate: usize,
    /// The most characters that the model sees at once.
    #[arg(long, default_value_t = 64)]
    context: usize,
    /// A multiple of 32, which is the width of a head.
    #[arg(long, default_value_t = 96)]
    width: usize,
    /// Transformer blocks.
    #[arg(long, default_value_t = 2)]
    layers: usize,
    /// Seeds the weights and the order.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Writes the trained model to this file, for plain Burn.
    #[arg(long)]
    export: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        args.width > 0 && args.width.is_multiple_of(32),
        "--width is {}, but must be a positive multiple of 32",
        args.width
    );
    ensure!(args.context > 0 && args.layers > 0, "--context and --layers must be at least 1");
    let group = GroupConfig::new()
        .with_ranks(args.ranks)
        .with_hardware(args.device)
        .with_share_gpus(args.share_gpus)
        .init()?;
    // A closed pipe must not end the run before it has saved.
    let say = |line: String| (group.rank() == 0).then(|| drop(writeln!(std::io::stdout(), "{line}")));

    let Text { alphabet, train, test } = Text::read(args.text.as_deref(), args.context)?;
    let prompt = train[0][..train[0].len().min(8)].to_vec();
    let loader =
        ShardedLoaderConfig::new(args.batch_size).with_accumulation(args.accumulate).with_shuffle(args.seed);
    let loader = loader.init(&group, InMemDataset::new(train), Pad)?;
    let test = ShardedLoaderConfig::evaluation(args.batch_size).init(&group, InMemDataset::new(test), Pad)?;
    let mut lr = LrScalingConfig::new(2e-3, 16)
        .with_rule(ScalingRule::SquareRoot)
        .with_warmup_epochs(1.0)
        .init(loader.plan())?;

    let sizes = Sizes {
        vocabulary: alphabet.len(),
        context: args.context,
        width: args.width,
        heads: args.width / 32,
        layers: args.layers,
    };

    let config = DdpConfig::new()
        .with_sharding(args.sharding)
        .with_precision(args.precision)
        .with_max_grad_norm(1.0)
        .with_seed(args.seed);
    let model = Gpt::new(sizes, &config.device(&group));
    let estimate = config.estimate_memory(&model, group.world_size(), 2)?;
    say(format!("{} parameters, sharding {:?}", model.num_params(), args.sharding));
    let vectors = ParamGroup::from_any_predicates(vec!["bias", "gamma", "beta"]);
    let optimizer = FusedAdamWConfig::new().with_weight_decay(0.1).init()?.without_decay(vectors);
    let mut replica = config.init(&group, model, optimizer)?;

    let show = |report: Option<StepReport>| {
        if let Some(StepReport { step, loss: Some(loss), .. }) = report.filter(|report| report.step % 20 == 1)
        {
            say(format!("step {step}: loss {loss:.3}"));
        }
    };

    // Passages differ in length, so each loss comes with its number of tokens.
    let mut batches = std::iter::repeat_with(|| loader.iter()).flatten();
    while replica.steps() < args.max_steps {
        let batch = batches.next().expect("epochs never run out")?;
        let loss = replica.model().loss(batch.tokens, batch.targets);
        if !loader.ends_step() {
            replica.accumulate((loss, batch.count))?;
            continue;
        }
        let taken = replica.step_deferred(lr.step(), (loss, batch.count))?;
        show(taken.previous);
        if taken.stop {
            break;
        }
    }
    show(replica.confirm()?);

    let (total, count) = replica.evaluate(|model| {
        test.iter().try_fold((0.0, 0), |(total, count), batch| {
            let batch = batch?;
            anyhow::Ok((
                total + model.loss(batch.tokens, batch.targets).into_scalar::<f64>() * batch.count as f64,
                count + batch.count,
            ))
        })
    })??;
    say(format!("held-out loss {:.4}", group.mean(total, count)?));
    // Only rank 0 runs the model here. The others serve it their shards.
    let sample = replica.evaluate(|model| {
        (group.rank() == 0).then(|| continue_text(model, prompt, args.context, &group.device()))
    })?;
    say(format!(
        "sample: {:?}",
        sample.iter().flatten().map(|token| alphabet[*token as usize]).collect::<String>()
    ));
    for (rank, peak) in group.exchange(&burn_ddp::peak_bytes(&group.device()))?.iter().enumerate() {
        let state = (estimate.total() - estimate.buckets) as f64 / 1e6;
        let peak = peak.map_or("unknown".into(), |bytes| format!("{:.1} MB", bytes as f64 / 1e6));
        say(format!(
            "memory of rank {rank}: {state:.1} MB of model state by the estimate, {peak} at the peak"
        ));
    }
    Ok(args.export.map_or(Ok(()), |file| replica.export(file))?)
}

fn continue_text(model: &Gpt, mut tokens: Vec<i32>, context: usize, device: &Device) -> Vec<i32> {
    for _ in 0..80 {
        let recent = &tokens[tokens.len().saturating_sub(context)..];
        let logits = model.forward(Tensor::<1, Int>::from_data(recent, device).unsqueeze());
        tokens.push(logits.narrow(1, recent.len() - 1, 1).argmax(2).into_scalar());
    }
    tokens
}
