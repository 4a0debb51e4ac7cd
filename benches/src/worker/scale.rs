//! The requests that count what a rank's share of a large job costs.

use anyhow::{Context, Result, bail};
use burn::tensor::DType;
use burn_ddp::{DdpConfig, FusedSgdConfig, Group, GroupError, Sharding};
use burn_ddp_allreduce::internal::Exchange;

use super::LR;
use super::models::{Input, Net};
use crate::request::Work;

const REPEATS: usize = 20;

/// What `work` adds to `counter`, on average.
pub fn growth_each(counter: impl Fn() -> u64, work: &mut dyn FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let before = counter();
    (0..REPEATS).try_for_each(|_| work())?;
    Ok((counter() - before) as f64 / REPEATS as f64)
}

pub fn merges(group: &Group, count: usize, bytes: usize) -> Result<()> {
    // A number travels with a byte for its type.
    let value = vec![0.5; bytes.div_ceil(9)];
    Ok((0..count).try_for_each(|_| Exchange::new(group, "facts").merge(&value).map(drop))?)
}

pub fn shared_memory() -> Result<f64> {
    let size = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    Ok(maps.lines().filter(|line| line.contains("/dev/shm/")).filter_map(size).sum::<u64>() as f64)
}

pub fn culprit(group: &Group) -> Result<f64> {
    match group.barrier() {
        Err(GroupError::Failed(fault)) => Ok(fault.rank().context("the fault names no rank")? as f64),
        other => bail!("there was no fault, but {other:?}"),
    }
}

/// Over a step of two micro-batches.
pub fn across_copies(group: &Group, work: Work, shard_size: usize) -> Result<f64> {
    let config = DdpConfig::new().with_sharding(Sharding::Parameters).with_shard_size(shard_size);
    let device = config.device(group);
    let mut replica = config.init(group, Net::new(work, &device), FusedSgdConfig::new().init()?)?;
    let input = Input::new(work, &device, DType::F32);
    let before = replica.bytes_across_copies();
    replica.accumulate(replica.model().loss(&input))?;
    replica.step(LR, replica.model().loss(&input))?;
    Ok((replica.bytes_across_copies() - before) as f64)
}
