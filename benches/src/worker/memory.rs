//! The requests that measure memory. Each must be its job's first.

use std::path::Path;

use anyhow::{Context, Result};
use burn::tensor::DType;
use burn_ddp::{DdpConfig, FusedAdamWConfig, Group, Optimizer, Precision, SafetensorsConfig, Sharding};

use super::LR;
use super::models::{Input, Net};
use crate::request::{Trainer, Work};

const PUBLISHED: &str = "published.safetensors";

pub fn peak(group: &Group) -> Result<f64> {
    Ok(burn_ddp::peak_bytes(&group.device()).context("the system does not report peak memory")? as f64)
}

/// The peak of three steps.
pub fn training(
    group: &Group,
    work: Work,
    sharding: Sharding,
    optimizer: Optimizer,
    micro_batches: usize,
) -> Result<f64> {
    let config = DdpConfig::new().with_sharding(sharding);
    let device = config.device(group);
    let mut replica = config.init(group, Net::new(work, &device), optimizer)?;
    let input = Input::new(work, &device, DType::F32);
    for _ in 0..3 {
        (1..micro_batches).try_for_each(|_| replica.accumulate(replica.model().loss(&input)))?;
        replica.step(LR, replica.model().loss(&input))?;
    }
    peak(group)
}

pub fn estimate(work: Work, sharding: Sharding, ranks: usize) -> Result<usize> {
    let net = Net::new(work, &burn::tensor::Device::flex().autodiff());
    Ok(DdpConfig::new().with_sharding(sharding).estimate_memory(&net, ranks, 2)?.total())
}

/// Writes the model in bf16, as most are published.
pub fn publish(group: &Group, work: Work, folder: &Path) -> Result<()> {
    let files = SafetensorsConfig::new().with_dtype(DType::BF16);
    Ok(files.save(&Net::new(work, &group.device()), folder.join(PUBLISHED))?)
}

/// The growth while the published model is loaded, and then perhaps exported in both formats.
pub fn files(group: &Group, work: Work, exports: bool, folder: &Path) -> Result<f64> {
    let idle = peak(group)?;
    let files = SafetensorsConfig::new();
    let config = DdpConfig::new().with_sharding(Sharding::Parameters);
    let net = files.load(folder.join(PUBLISHED), Net::new(work, &config.device(group)))?;
    let mut replica = config.init(group, net, FusedAdamWConfig::new().init()?)?;
    if exports {
        replica.export_safetensors(&files, folder.join("exported"))?;
        replica.export(folder.join("exported.bpk"))?;
    }
    Ok(peak(group)? - idle)
}

/// The peak of three steps of LoRA on the published model.
pub fn adapting(group: &Group, work: Work, trainer: Trainer, as_stored: bool, folder: &Path) -> Result<f64> {
    let precision = if trainer == Trainer::Bf16 { Precision::Bf16 } else { Precision::Full };
    let config = DdpConfig::new().with_sharding(Sharding::Parameters).with_precision(precision);
    let device = config.device(group);
    let files = SafetensorsConfig::new().with_frozen_as_stored(as_stored);
    let net = files.load(folder.join(PUBLISHED), Net::new(work, &device).for_trainer(trainer))?;
    let mut replica = config.init(group, net, FusedAdamWConfig::new().init()?)?;
    let input = Input::new(work, &device, DType::F32);
    (0..3).try_for_each(|_| replica.step(LR, replica.model().loss(&input)).map(drop))?;
    peak(group)
}

/// What one sample adds to the graph.
pub fn activations(group: &Group, work: Work, trainer: Trainer) -> Result<f64> {
    let device = DdpConfig::new().with_sharding(Sharding::Parameters).device(group);
    let net = Net::new(work, &device).for_trainer(trainer);
    let loss = |batch| net.loss(&Input::new(Work { batch, ..work }, &device, DType::F32));
    Ok(burn_ddp::activation_bytes(&device, loss)? as f64)
}
