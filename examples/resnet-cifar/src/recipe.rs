//! The recipe of He et al. (2015), scaled to the global batch as Goyal et al. (2017) do.

use anyhow::{Context, Result, ensure};
use burn::prelude::{Device, Module};
use burn::store::ModuleRecord;
use burn_ddp::{
    BatchGrowth, BatchSize, Decay, FusedOptimizer, FusedSgdConfig, LrScaling, LrScalingConfig, Replica,
    SampleRng, ShardedLoader, ShardedLoaderConfig,
};
use resnet_cifar::{Architecture, ResNet};

use super::args::Args;
use super::data::{self, Batch, Image, Images, Stack};
use super::objective::mean_loss;

/// The global batch, in samples, at which `--lr` applies.
const REFERENCE_BATCH: usize = 128;

type Loader = ShardedLoader<Image, Batch>;

pub struct Recipe<'a> {
    args: &'a Args,
    architecture: Architecture,
    batch_size: usize,
    pub epochs: u64,
    augmentation: fn(Image, &mut SampleRng) -> Image,
}

impl<'a> Recipe<'a> {
    /// Settings that the flags leave out get the defaults for the dataset.
    pub fn new(args: &'a Args) -> Self {
        let is_cifar = args.data.is_some() || args.download.is_some();
        let (architecture, batch_size, epochs) =
            if is_cifar { (Architecture::Resnet20, 128, 164) } else { (Architecture::Resnet8, 32, 12) };
        Self {
            args,
            architecture: args.model.unwrap_or(architecture),
            batch_size: args.batch_size.map_or(batch_size, BatchSize::initial),
            epochs: args.epochs.unwrap_or(epochs),
            augmentation: if is_cifar { data::crop_and_flip } else { |image, _| image },
        }
    }

    /// A new network, or the one that `--weights` names.
    pub fn model(&self, channels: usize, classes: usize, device: &Device) -> Result<ResNet> {
        let model = ResNet::new(self.architecture, channels, classes, device);
        let kind = format!("a {:?} for {channels}-channel images and {classes} classes", self.architecture);
        with_weights(model, self.args, &kind)
    }

    /// The loaders for training and for the test set. Collective.
    pub fn loaders(
        &self,
        replica: &mut Replica<ResNet>,
        train: Images,
        test: Images,
    ) -> Result<(Loader, Loader)> {
        let group = &replica.group().clone();
        let stack = Stack { shape: train.shape, dtype: replica.dtype() };
        let config = ShardedLoaderConfig::new(self.batch_size)
            .with_accumulation(self.args.accumulate)
            .with_shuffle(self.args.job.seed)
            .with_workers(2);
        let mut train =
            self.args.job.loader(config).init(group, train, stack)?.with_augmentation(self.augmentation);
        if self.args.fits_batch_size() {
            train.fit_batch_size(replica, None, |model, batch: Batch| {
                mean_loss(model, (batch.images, batch.labels))
            })?;
        }
        let test = ShardedLoaderConfig::evaluation(train.batch_size()).init(group, test, stack)?;
        let has_two_sizes = train.plan().global_batch > train.batch_size();
        ensure!(
            !self.args.noise_scale || has_two_sizes,
            "--noise-scale needs two micro-batches in a step: make --global-batch larger than the batch size, or \
             without it use two ranks or --accumulate 2"
        );
        Ok((train, test))
    }

    pub fn optimizer(&self) -> Result<FusedOptimizer> {
        Ok(FusedSgdConfig::new().with_momentum(0.9).with_weight_decay(1e-4).init()?)
    }

    pub fn schedule(&self, loader: &mut Loader) -> Result<LrScaling> {
        let plan = loader.plan();
        let reference = if self.args.no_lr_scaling { plan.global_batch } else { REFERENCE_BATCH };
        let epochs = self.epochs as f64;
        let warmup = if plan.global_batch > reference { (epochs / 5.0).min(5.0) } else { 0.0 };
        let config = LrScalingConfig::new(self.args.lr.unwrap_or(0.1), reference)
            .with_warmup_epochs(self.args.warmup_epochs.unwrap_or(warmup))
            .with_decay(Decay::Step { epochs: vec![0.5 * epochs, 0.75 * epochs], factor: 0.1 });
        Ok(match self.args.grow_batch {
            Some(most) => loader.grow_batch(BatchGrowth::UpTo(most), &config)?,
            None => config.init(plan)?,
        })
    }
}

/// `model`, with the weights that `--weights` names if it is given. `kind` describes the model, for an error.
pub fn with_weights<M: Module>(model: M, args: &Args, kind: &str) -> Result<M> {
    let Some(file) = &args.weights else { return Ok(model) };
    let record =
        ModuleRecord::load(file).with_context(|| format!("cannot read a model from {}", file.display()))?;
    model.try_load_record(record).with_context(|| {
        format!(
            "{} is not {kind}: give the --recipe, --model and --data that it was trained with",
            file.display()
        )
    })
}
