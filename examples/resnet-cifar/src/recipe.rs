//! The recipe of He et al. (2015), scaled to the global batch as Goyal et al. (2017) do.

use anyhow::{Context, Result, ensure};
use burn::prelude::{Device, Module};
use burn::store::ModuleRecord;
use burn_ddp::{
    BatchPlan, Decay, FusedOptimizer, FusedSgdConfig, LrScaling, LrScalingConfig, Replica, SampleRng,
    ShardedLoader, ShardedLoaderConfig,
};
use resnet_cifar::{Architecture, ResNet};

use super::args::Args;
use super::data::{self, Batch, Image, Images, Stack};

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
            batch_size: args.batch_size.unwrap_or(batch_size),
            epochs: args.epochs.unwrap_or(epochs),
            augmentation: if is_cifar { data::crop_and_flip } else { |image, _| image },
        }
    }

    /// A new network, or the one that `--weights` names.
    pub fn model(&self, channels: usize, classes: usize, device: &Device) -> Result<ResNet> {
        let model = ResNet::new(self.architecture, channels, classes, device);
        let Some(file) = &self.args.weights else { return Ok(model) };
        let record = ModuleRecord::load(file)
            .with_context(|| format!("cannot read a model from {}", file.display()))?;
        model.try_load_record(record).with_context(|| {
            format!(
                "{} is not a {:?} for {channels}-channel images and {classes} classes: \
                 give the --model and --data that it was trained with",
                file.display(),
                self.architecture
            )
        })
    }

    /// The loaders for training and for the test set. Collective.
    pub fn loaders(
        &self,
        replica: &Replica<ResNet>,
        train: Images,
        test: Images,
    ) -> Result<(Loader, Loader)> {
        let group = replica.group();
        let stack = Stack { shape: train.shape, dtype: replica.dtype() };
        let test = ShardedLoaderConfig::evaluation(self.batch_size).init(group, test, stack)?;
        let config = ShardedLoaderConfig::new(self.batch_size)
            .with_accumulation(self.args.accumulate)
            .with_shuffle(self.args.job.seed)
            .with_workers(2);
        let train =
            self.args.job.loader(config).init(group, train, stack)?.with_augmentation(self.augmentation);
        let has_two_sizes = train.plan().global_batch > self.batch_size;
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

    pub fn schedule(&self, plan: BatchPlan) -> Result<LrScaling> {
        let reference = if self.args.no_lr_scaling { plan.global_batch } else { REFERENCE_BATCH };
        let epochs = self.epochs as f64;
        let warmup = if plan.global_batch > reference { (epochs / 5.0).min(5.0) } else { 0.0 };
        Ok(LrScalingConfig::new(self.args.lr, reference)
            .with_warmup_epochs(self.args.warmup_epochs.unwrap_or(warmup))
            .with_decay(Decay::Step { epochs: vec![0.5 * epochs, 0.75 * epochs], factor: 0.1 })
            .init(plan)?)
    }
}
