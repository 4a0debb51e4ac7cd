//! A step of the fast CIFAR-10 recipe, on a batch that stays on the device. `torch_recipe.py` has the same.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_ddp::{DdpConfig, Group, Precision};
use resnet_cifar::airbench::{self, Airbench, GLOBAL_BATCH, MUON_LR};

use super::Step;
use crate::request::RecipeStep;

/// Each rank takes its share of the global batch in micro-batches of `batch`.
pub fn step(group: &Group, RecipeStep { batch, in_bf16, trains_whitening }: RecipeStep) -> Result<Step> {
    let config = DdpConfig::new().with_precision(if in_bf16 { Precision::Bf16 } else { Precision::Full });
    let device = config.device(group);
    let images = || Tensor::<4>::random([batch, 3, 32, 32], Distribution::Normal(0.0, 1.0), &device);
    let model = Airbench::new(images(), 10, &device)?;
    let model = if trains_whitening { model } else { model.freeze_group(airbench::whitening_bias()) };
    let mut replica = config.init(group, model, airbench::optimizer()?)?;
    let images = images().cast(replica.dtype());
    let labels = Tensor::<1, Int>::random([batch], Distribution::Uniform(0.0, 10.0), &device);
    let micro_batches = GLOBAL_BATCH.div_ceil(batch * group.world_size());
    Ok(Box::new(move || {
        for _ in 1..micro_batches {
            replica.accumulate(replica.model().loss(images.clone(), labels.clone()))?;
        }
        let loss = replica.model().loss(images.clone(), labels.clone());
        replica.step_deferred(airbench::learning_rates(0.1 * MUON_LR, GLOBAL_BATCH), loss)?;
        Ok(())
    }))
}
