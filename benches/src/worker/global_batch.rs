//! Steps on a global batch, through a loader whose batches are only counts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::prelude::*;
use burn_ddp::{DdpConfig, FusedSgdConfig, Group, ShardedLoaderConfig};

use super::models::{Input, Net};
use super::{LR, Step};
use crate::request::GlobalStep;

/// Enough for balanced shares to settle.
const WARM_UP: usize = 6;

struct Count;

impl Batcher<(), usize> for Count {
    fn batch(&self, items: Vec<()>, _: &Device) -> usize {
        items.len()
    }
}

/// The slow rank is a simulation. Before each micro-batch, it sleeps for a multiple of the last one that it has timed.
pub fn warm_step(group: &Group, request: GlobalStep) -> Result<Step> {
    let GlobalStep { work, micro_batches, exact, balance, slowdown } = request;
    // Clipping has the step measure its norm, as a run's does.
    let config = DdpConfig::new().with_exact_sums(exact).with_max_grad_norm(1e9);
    let device = config.device(group);
    let optimizer = FusedSgdConfig::new().with_momentum(0.9).init()?;
    let mut replica = config.init(group, Net::new(work, &device), optimizer)?;
    let input = Input::new(work, &device, replica.dtype());
    let global_batch = micro_batches * work.batch;
    let loader = ShardedLoaderConfig::new(work.batch).with_global_batch(global_batch).with_balance(balance);
    let loader = loader.init(group, InMemDataset::new(vec![(); global_batch]), Count)?;

    let sleeps_for = if group.rank() + 1 == group.world_size() { slowdown - 1 } else { 0 };
    let mut last_pass = Duration::ZERO;
    let mut step: Step = Box::new(move || {
        let mut batches = loader.iter();
        loop {
            let samples = batches.next().context("the epoch ended within a step")??;
            std::thread::sleep(last_pass * sleeps_for);
            let start = Instant::now();
            let loss = (replica.model().loss(&input), samples);
            if loader.ends_step() {
                return Ok(replica.step_deferred(LR, loss).map(drop)?);
            }
            replica.accumulate(loss)?;
            if sleeps_for > 0 {
                device.sync()?;
                last_pass = start.elapsed();
            }
        }
    });
    (0..WARM_UP).try_for_each(|_| step())?;
    Ok(step)
}
