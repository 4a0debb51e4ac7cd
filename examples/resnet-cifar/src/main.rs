//! Trains a ResNet across ranks. This file is the whole of the distributed part.

mod args;
mod data;
mod log;
mod metrics;
mod report;

use anyhow::{Result, ensure};
use burn::lr_scheduler::LrScheduler;
use burn::tensor::Tensor;
use burn_ddp::{
    CheckpointConfig, DdpConfig, Decay, FusedSgdConfig, GroupConfig, LrScalingConfig, Replica, ShardedLoader,
    ShardedLoaderConfig, layers,
};
use clap::Parser;
use resnet_cifar::{Architecture, ResNet};

use crate::args::Args;
use crate::data::{Batch, Image, Stack};
use crate::log::Log;

fn main() -> Result<()> {
    let args = Args::parse();
    let group =
        GroupConfig::new().with_ranks(args.ranks).with_hardware(args.device).with_share_gpus(args.share_gpus);
    let group =
        group.with_heartbeat_timeout(args.heartbeat_timeout).with_join_timeout(args.join_timeout).init()?;
    ensure!(
        !args.noise_scale || group.world_size() * args.accumulate > 1,
        "--noise-scale needs two ranks, or --accumulate 2"
    );

    let (train, test) = data::load(&args, &group)?;
    let (shape, classes, is_cifar) =
        (train.shape, train.classes, args.data.is_some() || args.download.is_some());
    let (architecture, batch_size, epochs) =
        if is_cifar { (Architecture::Resnet20, 128, 164) } else { (Architecture::Resnet8, 32, 12) };
    let (batch_size, epochs) = (args.batch_size.unwrap_or(batch_size), args.epochs.unwrap_or(epochs));

    let optimizer = FusedSgdConfig::new().with_momentum(0.9).with_weight_decay(1e-4).init()?;
    let config =
        DdpConfig::new().with_seed(args.seed).with_sharding(args.sharding).with_precision(args.precision);
    let model = ResNet::new(args.model.unwrap_or(architecture), shape[0], classes, &config.device(&group));
    let mut replica = config.with_noise_scale(args.noise_scale).init(&group, model, optimizer)?;

    let stack = Stack { shape, dtype: replica.dtype() };
    let test = ShardedLoaderConfig::evaluation(batch_size).init(&group, test, stack)?;
    let loader =
        ShardedLoaderConfig::new(batch_size).with_accumulation(args.accumulate).with_shuffle(args.seed);
    let mut loader = loader.with_workers(2).init(&group, train, stack)?;
    if is_cifar {
        loader = loader.with_augmentation(data::crop_and_flip);
    }

    let plan = loader.plan();
    let mut lr = LrScalingConfig::new(0.1, if args.no_lr_scaling { plan.global_batch } else { 128 })
        .with_warmup_epochs(args.warmup_epochs.unwrap_or((epochs as f64 / 5.0).min(5.0)))
        .with_decay(Decay::Step { epochs: vec![0.5 * epochs as f64, 0.75 * epochs as f64], factor: 0.1 })
        .init(plan)?;

    let checkpoints = CheckpointConfig::new(args.out.join("checkpoints")).with_resume(args.resume);
    let mut checkpoints = checkpoints.init(&mut replica, &mut [&mut loader, &mut lr])?;
    let max_steps = args.max_steps.unwrap_or(u64::MAX);
    let planned = max_steps.min(epochs.saturating_mul(plan.steps_per_epoch) as u64);
    if planned <= replica.steps() || (args.resume && replica.steps() == 0) {
        log::protect_model(&group, &args.out, planned.max(replica.steps()))?;
    }
    let mut log = Log::start(&group, &args.out, replica.steps(), planned)?;

    let (mut stopped, mut saved, mut score) = (false, replica.steps(), None);
    'epochs: while loader.epoch() < epochs as u64 && replica.steps() < max_steps {
        let epoch = loader.epoch();
        for batch in loader.iter() {
            let batch = batch?;
            let samples = batch.labels.dims()[0];
            let (loss, calls) = layers::paths(|| loss(replica.model(), batch));
            log.layers(&calls);
            if !loader.ends_step() {
                replica.accumulate((loss, samples))?;
                continue;
            }
            let rate = lr.step();
            // The report comes a step late, so that a GPU never waits for the host.
            let taken = replica.step_deferred(rate, (loss, samples))?;
            log.write(taken.previous, None)?;
            log.took_step(epoch, rate);

            stopped = taken.stop;
            let is_scored = !stopped && (loader.epoch() > epoch || taken.step == max_steps);
            let is_saved =
                stopped || args.checkpoint_every.is_some_and(|every| taken.step % every as u64 == 0);
            score = is_scored.then(|| evaluate(&mut replica, &test)).transpose()?;
            if is_scored || is_saved {
                log.write(replica.confirm()?, score)?;
                log.restart_clock();
            }
            if is_saved {
                checkpoints.save(&mut replica, &[&loader, &lr])?;
                saved = taken.step;
            }
            if stopped || taken.step == max_steps {
                break 'epochs;
            }
        }
    }
    if saved != replica.steps() && (args.checkpoint_every.is_some() || args.resume) {
        checkpoints.save(&mut replica, &[&loader, &lr])?;
    }
    checkpoints.wait()?;
    if stopped {
        log.say(format!("stopped and saved at step {saved}: go on with --resume"));
        return Ok(());
    }

    let score = score.map_or_else(|| evaluate(&mut replica, &test), Ok)?;
    replica.export(args.out.join("model.bpk"))?;
    log.finish(replica.steps(), score, &replica.whole_model()?)
}

fn loss(model: &ResNet, batch: Batch) -> Tensor<1> {
    layers::cross_entropy(model.forward(batch.images), batch.labels)
}

/// The accuracy over all ranks' shares of the test set, and its size.
fn evaluate(replica: &mut Replica<ResNet>, test: &ShardedLoader<Image, Batch>) -> Result<(f64, usize)> {
    let (right, seen) = replica.evaluate(|model| {
        test.iter().try_fold((0, 0), |(right, seen), batch| {
            let Batch { images, labels } = batch?;
            let hits = model.forward(images).argmax(1).squeeze_dim::<1>(1).equal(labels);
            anyhow::Ok((right + hits.clone().int().sum().into_scalar::<i64>(), seen + hits.dims()[0]))
        })
    })??;
    Ok((replica.group().mean(right as f64, seen)?, replica.group().sum(seen as f64)? as usize))
}
