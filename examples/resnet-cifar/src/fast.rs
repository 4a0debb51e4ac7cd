//! `--recipe fast`: the loop, augmentation and evaluation around [`airbench`].

use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ops::PadMode;
use burn_ddp::{
    BatchSize, Decay, Extra, Group, Hardware, LrScalingConfig, Remainder, Replica, Run, ShardedLoader,
    ShardedLoaderConfig,
};
use resnet_cifar::airbench::{self, Airbench};

use super::args::Args;
use super::data::{self, Batch, Image, Images, Stack};
use super::objective::{Objective, count_right};
use super::recipe;

const EPOCHS: u64 = 8;
/// The images whose patches the first layer whitens.
const WHITENED: usize = 5000;

pub fn train(args: &Args, group: &Group, train: Images, test: Images) -> Result<ExitCode> {
    ensure!(train.shape == [3, 32, 32], "--recipe fast needs CIFAR: give --data or --download");
    let epochs = args.epochs.unwrap_or(EPOCHS);
    let global_batch = args.job.global_batch.map_or(airbench::GLOBAL_BATCH, usize::from);
    // Exact sums need the same micro-batches on any number of ranks, and balancing needs several for each rank.
    let takes_whole_share = args.job.device != Hardware::Cpu && !args.job.exact && !args.job.balance;
    let whole_share = global_batch.div_ceil(group.world_size());
    let usual = if takes_whole_share { whole_share } else { airbench::MICRO_BATCH.min(global_batch) };
    let batch_size = args.batch_size.map_or(usual, BatchSize::initial);

    let config = args.ddp();
    let images = (0..train.len().min(WHITENED)).map(|index| train.get(index)).collect::<Result<_, _>>()?;
    let images = Stack { shape: train.shape, dtype: DType::F32 }.batch(images, &Device::flex()).images;
    let model = Airbench::new(images, train.classes, &config.device(group))?;
    let model = recipe::with_weights(model, args, "the network of --recipe fast")?;
    let mut replica = config.init(group, model, airbench::optimizer()?)?;

    let stack = Stack { shape: train.shape, dtype: replica.dtype() };
    let loader = args.job.loader(ShardedLoaderConfig::new(batch_size)).with_global_batch(global_batch);
    let loader = loader.with_shuffle(args.job.seed).with_remainder(Remainder::Drop);
    let mut loader = loader.init(group, train, stack)?.with_augmentation(data::shift_and_alternate);
    if args.fits_batch_size() {
        loader.fit_batch_size(&mut replica, None, |model, batch: Batch| {
            model.loss(batch.images, batch.labels)
        })?;
    }
    let test = ShardedLoaderConfig::evaluation(loader.batch_size()).init(group, test, stack)?;
    let schedule = LrScalingConfig::new(airbench::MUON_LR, global_batch)
        .with_decay(Decay::Linear { epochs: epochs as f64 });
    let schedule = Extra::new(schedule.init(loader.plan())?);
    let mut objective =
        Objective::new(|model: &Airbench, (images, labels)| model.loss(images, labels), args.replay);

    let run = args.run().with_epochs(epochs);
    let mut run = run.init(&mut replica, &[("loader", &loader), ("schedule", &schedule)])?;
    for batch in run.batches(loader.cycle()) {
        let loss = objective.loss(&run, &replica, batch?)?;
        if loader.ends_step() {
            run.step(&mut replica, airbench::learning_rates(schedule.step(), global_batch), loss)?;
        } else {
            replica.accumulate(loss)?;
        }
        // Its learning rate is zero from here on, and backward can then end a layer earlier.
        if loader.ends_epoch() && loader.epoch() as f64 >= airbench::WHITENING_SHARE * epochs as f64 {
            replica.freeze(airbench::whitening_bias())?;
        }
    }
    if !run.was_stopped() {
        evaluate(&mut run, &mut replica, &test)?;
    }
    Ok(run.finish(&mut replica)?)
}

/// Scores the test set by the mean logits of six views of each image, and by the plain view alone.
fn evaluate(
    run: &mut Run,
    replica: &mut Replica<Airbench>,
    test: &ShardedLoader<Image, Batch>,
) -> Result<()> {
    let ([of_six, of_one], seen) = count_right(replica, test, |model, images| {
        let mirrored = |images: Tensor<4>| model.forward(images.flip([3]));
        let padded = images.clone().pad([(1, 1); 2], PadMode::Reflect);
        let [up, down] = [0, 2].map(|start| {
            let shifted = padded.clone().narrow(2, start, 32).narrow(3, start, 32);
            model.forward(shifted.clone()) + mirrored(shifted)
        });
        let plain = model.forward(images.clone());
        [(plain.clone() + mirrored(images)) * 2.0 + up + down, plain]
    })?;
    run.score(&mut *replica, "test_accuracy", of_six, seen)?;
    run.score(&mut *replica, "test_accuracy_one_view", of_one, seen)?;
    run.note("test_samples", replica.group().sum(seen as f64)? as u64);
    Ok(())
}
