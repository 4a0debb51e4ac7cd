//! The checks and the timings. Each is collective, and gives all ranks the same answer.

use std::time::Instant;

use anyhow::{Result, bail};
use burn::tensor::{Distribution, Tensor, TensorData};
use burn_ddp::{Group, Hardware, Reduce};

/// The best of these counts, which leaves out set-up, tuning and passing disturbances.
const TRIES: usize = 7;

/// One step of the ring of ranks.
pub struct Link {
    pub from: usize,
    pub to: usize,
    /// Bytes a second.
    pub speed: f64,
}

pub fn check_sums(group: &Group, len: usize) -> Result<()> {
    const PERIOD: usize = 251;
    // Small whole numbers, whose sums are exact in any order.
    let value = |rank: usize, at: usize| ((at + 3 * rank) % PERIOD) as f32;
    let own = TensorData::new((0..len).map(|at| value(group.rank(), at)).collect(), [len]);
    let sum = group.all_reduce(Tensor::<1>::from_data(own, &group.device()), Reduce::Sum).wait()?;
    let expected = Vec::from_iter(
        (0..PERIOD).map(|at| (0..group.world_size()).map(|rank| value(rank, at)).sum::<f32>()),
    );
    let wrong =
        sum.try_into_data()?.iter::<f32>().enumerate().find(|(at, got)| *got != expected[at % PERIOD]);
    for (rank, wrong) in group.exchange(&wrong)?.into_iter().enumerate() {
        if let Some((at, got)) = wrong {
            bail!(
                "on rank {rank}, element {at} of an all-reduce is {got}, not {}: do not train here. On GPUs, try \
                 NCCL_P2P_DISABLE=1, and if that cures it, turn off the IOMMU or PCI access control",
                expected[at % PERIOD]
            );
        }
    }
    Ok(())
}

/// Each rank's least seconds for `work`, which all start together. It gets what it gave before.
fn seconds<T>(group: &Group, mut state: T, work: impl Fn(T) -> Result<T>) -> Result<Vec<f64>> {
    let mut least = f64::INFINITY;
    for _ in 0..TRIES {
        group.device().sync()?;
        group.barrier()?;
        let start = Instant::now();
        state = work(state)?;
        group.device().sync()?;
        least = least.min(start.elapsed().as_secs_f64());
    }
    Ok(group.exchange(&least)?)
}

/// In bytes a second, as nccl-tests defines it.
pub fn bus_bandwidth(group: &Group, len: usize) -> Result<f64> {
    let ranks = group.vouched_for();
    let size = group.world_size() as f64;
    let reduce = |flat: Tensor<1>| Ok(ranks.all_reduce(flat, Reduce::Sum).wait()?);
    let slowest =
        seconds(group, Tensor::zeros([len], &group.device()), reduce)?.into_iter().fold(0.0, f64::max);
    Ok(4.0 * len as f64 / slowest * 2.0 * (size - 1.0) / size)
}

/// Each rank's link to the next, one at a time.
pub fn links(group: &Group, len: usize) -> Result<Vec<Link>> {
    let ranks = group.vouched_for();
    let size = group.world_size();
    let measure = |from: usize| {
        let to = (from + 1) % size;
        let send = |flat| Ok(ranks.send(flat, from, to).wait()?);
        Ok(Link {
            from,
            to,
            speed: 4.0 * len as f64 / seconds(group, Tensor::zeros([len], &group.device()), send)?[to],
        })
    };
    (0..size).map(measure).collect()
}

/// Each rank's floating-point operations a second.
pub fn products(group: &Group, hardware: Hardware) -> Result<Vec<f64>> {
    let side: usize = match hardware {
        Hardware::Cuda => 4096,
        Hardware::Wgpu if group.equipment().is_software => 64,
        Hardware::Wgpu => 2048,
        _ => 512,
    };
    let sides = group.exchange(&side)?;
    let _first_step_timeout = group.extend_timeout();
    let factor = Tensor::<2>::random([side, side], Distribution::Default, &group.device());
    let times = seconds(group, factor.clone(), |_| Ok(factor.clone().matmul(factor.clone())))?;
    Ok(times.iter().zip(sides).map(|(seconds, side)| 2.0 * (side as f64).powi(3) / seconds).collect())
}
