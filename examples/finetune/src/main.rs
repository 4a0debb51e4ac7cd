//! Fine-tunes a model from the Hugging Face Hub, and writes one that `transformers` loads.

mod args;
mod hub;
mod judge;
mod pretrained;
mod publish;
mod text;

use anyhow::Result;
use burn_ddp::{FusedAdamWConfig, GroupConfig, MicroBatch, Resumable, StreamLoaderConfig};
use clap::Parser;
use finetune::Llama;
use serde::{Deserialize, Serialize};

use crate::pretrained::Pretrained;
use crate::text::{Corpus, Pad};

const WARMUP_STEPS: f64 = 5.0;

fn main() -> Result<()> {
    let args = args::Args::parse();
    args.check()?;
    let group = GroupConfig::new()
        .with_ranks(args.ranks)
        .with_hardware(args.device)
        .with_share_gpus(args.share_gpus)
        .init()?;
    publish::protect(&args.out, args.resume)?;
    let (source, context, batch_size) =
        (Pretrained::find(&group, &args.model)?, args.context.get(), args.batch_size.get());
    args.check_against(&source.config)?;

    let corpus = Corpus::open(&args.text, &source, context)?;
    let (tokenizer, held_out) = (corpus.tokenizer.clone(), corpus.held_out()?);
    let loader = StreamLoaderConfig::new(batch_size).with_accumulation(args.accumulate.get());
    let mut loader = loader.with_shuffle(args.seed).init(&group, corpus, Pad)?;

    let config = args.ddp();
    let model = Llama::new(&source.config, context, &config.device(&group)).with_recompute(args.recompute);
    let mut model = model.files().load(&source.folder, model)?;
    if let Some((rank, alpha)) = args.lora() {
        model = model.with_lora(rank, alpha);
    }
    let estimate = config.estimate_memory(&model, config.shard_count(&group)?, 2)?.total() >> 20;
    let mut replica = config.init(&group, model, FusedAdamWConfig::new().with_weight_decay(0.0).init()?)?;

    let mut origin = Origin { model: source.name.clone(), loss: None };
    let mut run = args.run().init(&mut replica, &mut [&mut loader, &mut origin])?;
    run.say(format!("{}: about {estimate} MiB a rank, and the activations", origin.model));
    let before = match origin.loss {
        Some(loss) => loss,
        None => *origin.loss.insert(judge::held_out_loss(&mut run, &mut replica, &held_out, batch_size)?),
    };

    for batch in run.batches(loader.cycle()) {
        let loss = batch?.map_or(MicroBatch::empty(), |batch| {
            (replica.model().loss(batch.tokens, batch.targets), batch.count).into()
        });
        if !loader.ends_step() {
            replica.accumulate(loss)?;
            continue;
        }
        let warmth = ((replica.steps() + 1) as f64 / WARMUP_STEPS).min(1.0);
        run.guard_step(&mut replica, &[&loader, &origin])?;
        replica.step_deferred(args.lr() * warmth, loss)?;
        run.end_step(&mut replica, &[&loader, &origin])?;
    }

    if !run.was_stopped() {
        publish::model(&mut replica, &source, &args.out)?;
        if let Some(lora) = args.lora() {
            publish::adapter(&mut replica, &origin.model, lora, &args.out)?;
        }
        let after = judge::held_out_loss(&mut run, &mut replica, &held_out, batch_size)?;
        let [prompt, sample] =
            judge::sample(&mut replica, &tokenizer, &held_out[0], context, source.config.end_tokens())?;
        if group.rank() == 0 {
            publish::write_json(&args.out.join("held-out.json"), &serde_json::json!(held_out))?;
        }
        run.say(format!("held-out loss: {before:.4} before, {after:.4} after"));
        if after > before {
            run.say("it rose, as it does when a short text is learned by heart: lower --max-steps or --lr");
        }
        run.say(format!("sample: {prompt:?} goes on with {sample:?}"));
        run.note("held-out loss before", before);
        run.note("sample", prompt + &sample);
    }
    Ok(run.finish(&mut replica, &[&loader, &origin])?)
}

/// Where the first of a run's starts began.
#[derive(Serialize, Deserialize)]
struct Origin {
    model: String,
    /// On the held-out passages.
    loss: Option<f64>,
}

impl Resumable for Origin {
    fn save(&self) -> Result<Vec<u8>, String> {
        serde_json::to_vec(self).map_err(|error| error.to_string())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), String> {
        *self = serde_json::from_slice(saved).map_err(|_| "it is not of this example")?;
        Ok(())
    }

    fn per_rank(&self) -> burn_ddp::PerRank {
        burn_ddp::PerRank::Never
    }
}
