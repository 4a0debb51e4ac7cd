//! Fine-tunes a model from the Hugging Face Hub, and writes one that `transformers` loads.

mod args;
mod hub;
mod judge;
mod origin;
mod pretrained;
mod publish;
mod text;

use std::process::ExitCode;

use anyhow::Result;
use burn::tensor::Device;
use burn_ddp::{CheckpointConfig, Extra, FusedAdamWConfig, Group, MicroBatch, Replica, StreamLoaderConfig};
use clap::Parser;
use finetune::Llama;

use crate::args::Args;
use crate::origin::Origin;
use crate::pretrained::{Pretrained, on_rank_0};
use crate::text::{Corpus, Pad};

const WARMUP_STEPS: f64 = 5.0;
/// PyTorch's default for AdamW. Burn's 1e-5 is as large as a pretrained model's gradients, and would halve the steps.
const EPSILON: f64 = 1e-8;

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    args.check()?;
    let group = args.job.group().init()?;
    let context = args.context.get();
    let batch_size = args.batch_size.get();
    let source = find_base(&group, &args)?;
    let corpus = Corpus::open(&group, &args.text, &source, context)?;
    let tokenizer = corpus.tokenizer.clone();
    let held_out = corpus.held_out()?;
    let loader = StreamLoaderConfig::new(batch_size).with_accumulation(args.accumulate.get());
    let loader = loader.with_shuffle(args.job.seed).init(&group, corpus, Pad)?;

    let config = args.ddp();
    let model = load(&args, &source, &config.device(&group))?;
    let estimate = config.estimate_memory(&model, config.shard_count(&group)?, 2)?.total() >> 20;
    let published_bytes = publish::bytes(&model, &source);
    let optimizer = FusedAdamWConfig::new().with_epsilon(EPSILON).with_weight_decay(0.0).init()?;
    let mut replica = config.init(&group, model, optimizer)?;

    let origin = Extra::new(Origin::new(&source, on_rank_0(&group, || source.digest())?));
    // Another job may have finished in this folder since `find_base` checked it. So lock it, and check again.
    let _claim = CheckpointConfig::new(args.out.join("checkpoints")).open(&group, &[])?;
    on_rank_0(&group, || publish::protect(&args.out, args.manifest().is_some()))?;
    let mut run = args.run().init(&mut replica, &[("loader", &loader), ("origin", &origin)])?;
    let reserve = run.reserve(published_bytes)?;
    on_rank_0(&group, || origin::record_revision(&args.out, &source))?;
    run.say(format!("{}: about {estimate} MiB a rank, and the activations", source.name));
    let before = match origin.with(|origin| origin.loss) {
        Some(loss) => loss,
        None => judge::held_out_loss(&mut run, &mut replica, &held_out, batch_size)?,
    };
    origin.with(|origin| origin.loss = Some(before));

    for batch in run.batches(loader.cycle()) {
        let loss = batch?.map_or(MicroBatch::empty(), |batch| {
            (replica.model().loss(batch.tokens, batch.targets), batch.count).into()
        });
        if !loader.ends_step() {
            replica.accumulate(loss)?;
            continue;
        }
        let warmth = ((replica.steps() + 1) as f64 / WARMUP_STEPS).min(1.0);
        run.step(&mut replica, args.lr() * warmth, loss)?;
    }

    if !run.was_stopped() {
        drop(reserve);
        if let Err(error) = publish_all(&mut replica, &args, &source) {
            if run.save(&mut replica).is_ok() {
                run.say("the run is saved: --resume writes the model");
            }
            return Err(error);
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
    Ok(run.finish(&mut replica)?)
}

/// The model that the run starts from, or that it started from if it resumes. Collective.
fn find_base(group: &Group, args: &Args) -> Result<Pretrained> {
    let manifest = args.manifest();
    let revision = manifest.as_ref().and_then(|_| origin::recorded_revision(&args.out, &args.model));
    publish::protect(&args.out, manifest.is_some())?;
    let mut base = Pretrained::find(group, &args.model, revision)?;
    publish::protect_base(&args.out, &base)?;
    args.check_against(&base.config)?;
    // A run goes on with the output layer that its checkpoints have.
    let has_own_head = || {
        Ok(manifest.map_or_else(
            || Llama::has_own_head(&base.config, &base.folder),
            |manifest| manifest.contains("\"lm_head.weight\""),
        ))
    };
    if base.config.tie_word_embeddings && on_rank_0(group, has_own_head)? {
        base.untie();
    }
    Ok(base)
}

fn load(args: &Args, base: &Pretrained, device: &Device) -> Result<Llama> {
    let model = Llama::new(&base.config, args.context.get(), device).with_recompute(args.recompute);
    let mut model = model.files().load(&base.folder, model)?;
    if let Some((rank, alpha)) = args.lora() {
        model = model.with_lora(rank, alpha);
    }
    match &args.weights {
        Some(checkpoint) => Ok(burn_ddp::load_weights(checkpoint, model)?),
        None => Ok(model),
    }
}

/// Collective.
fn publish_all(replica: &mut Replica<Llama>, args: &Args, base: &Pretrained) -> Result<()> {
    publish::model(replica, base, &args.out)?;
    args.lora().map_or(Ok(()), |lora| publish::adapter(replica, &base.name, lora, &args.out))
}
