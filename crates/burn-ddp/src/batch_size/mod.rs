//! Fits a loader's batch size to the memory of the tightest rank.
//!
//! Ranks rehearse micro-batches of sizes that double, through the real backward pass, and undo them. A size is tried only
//! if the sizes before it say that it fits.

mod gauge;

use burn::module::Module;
use burn::tensor::Tensor;
use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;

use self::gauge::Gauge;
use crate::data::Resizable;
use crate::error::{DdpError, Result};
use crate::job::{Job, agree};
use crate::{MicroBatch, Precision, Replica, ShardedLoader, Sharding, StreamLoader, room};

/// The share of the room that a new choice fills. The rest is for larger batches than the trial's, and for a heap's holes.
const CHOSEN_SHARE: f64 = 0.85;
/// The share up to which a resume keeps an earlier choice.
const KEPT_SHARE: f64 = 0.93;
/// With fewer for each rank, a faster rank could hardly take more than a slower one.
const MICRO_BATCHES_TO_BALANCE: usize = 4;
/// What a GPU's driver and NVIDIA's libraries take, besides Burn's pool.
const GPU_OVERHEAD: usize = 2 << 30;

macro_rules! fit_batch_size {
    ($loader:ident, I: $($bounds:tt)+) => {
        impl<I: $($bounds)+, O: Send + 'static> $loader<I, O> {
            /// Sets the batch size to the largest that fits every rank's memory and leaves no rank idle. It needs a global
            /// batch, and comes before the run's `init`. Collective.
            ///
            /// `limit` is the most bytes that this rank may hold, if that is less than its share of the machine, the
            /// container or the GPU. `loss` is that of the training loop. Measuring changes no weight, buffer or random draw.
            /// A checkpoint keeps the choice.
            ///
            /// On the CPU, a single sample that exhausts the machine's or the container's memory ends the process, with the
            /// same advice as the error has.
            pub fn fit_batch_size<M: Module, L: Into<MicroBatch>>(
                &mut self,
                replica: &mut Replica<M>,
                limit: Option<usize>,
                loss: impl Fn(&M, O) -> L,
            ) -> Result<()> {
                fit(self, replica, limit, |model, batch| loss(model, batch).into())
            }
        }
    };
}

fit_batch_size!(ShardedLoader, I: Send + Sync + Clone + 'static);
fit_batch_size!(StreamLoader, I: Send + 'static);

fn fit<M: Module, L: Resizable>(
    loader: &mut L,
    replica: &mut Replica<M>,
    limit: Option<usize>,
    loss: impl Fn(&M, L::Batch) -> MicroBatch,
) -> Result<()> {
    let global_batch = loader.global_batch()?;
    let group = replica.group().clone();
    let job = Job::of(&group);
    let gauge = Gauge::start(group.device());
    let [free, allowed] = room_of(&group, &gauge, limit)?;
    let to_come = replica.bytes_to_come()?;
    let rank = group.rank();
    let room = allowed.checked_sub(to_come).filter(|room| *room > 0).ok_or_else(|| {
        format!(
            "the optimizer's state and a checkpoint need {} MiB more on rank {rank}, where {} MiB are left: {}",
            to_come >> 20,
            allowed >> 20,
            cure_for_state(replica)
        )
    });
    let room = agree::on_success(&group, "room for the state", room, DdpError::Config)?;
    let ranks = group.world_size();
    let each = if ranks > 1 && loader.is_balanced() { MICRO_BATCHES_TO_BALANCE } else { 1 };
    // The noise meter compares a micro-batch with the step.
    let fewest = (each * ranks).max(if replica.config().noise_scale { 2 } else { 1 });
    let largest_useful = evenly(global_batch, usize::MAX, fewest);

    let cure = cure(replica);
    // A pass cannot be interrupted, and the system would soon kill this process or another one without a word.
    let give_up = || {
        say::error(format!(
            "one sample needs more than the {} MiB that are free for rank {rank}: {cure}",
            free >> 20
        ));
        std::process::exit(1)
    };

    let mut line = Line::default();
    let mut size = 1;
    let [chosen, kept] = loop {
        let mut trial = || measure(loader, replica, &gauge, size, &loss);
        let [bytes, of_forward] = match size {
            1 => gauge.with_alarm((KEPT_SHARE * free as f64) as usize, give_up, trial)?,
            _ => trial()?,
        };
        line = line.through(size, bytes, of_forward);
        let own = [CHOSEN_SHARE, KEPT_SHARE].map(|share| line.largest_within(share * room as f64));
        let all = job.exchange("the batch sizes that fit")?.all_gather(&(own, line.bytes, room))?;
        let (rank, (_, needed, room)) =
            all.iter().enumerate().min_by_key(|(_, (own, ..))| own[1]).expect("a rank");
        let [chosen, kept] = [0, 1].map(|kind| all.iter().map(|(own, ..)| own[kind]).min().unwrap_or(0));
        if kept == 0 {
            return Err(DdpError::Config(format!(
                "one sample needs {} MiB on rank {rank}, where {} MiB are left beside the model's state and a checkpoint's copy of it: {cure}",
                needed >> 20,
                room >> 20,
            )));
        }
        let next = largest_useful.min(2 * size);
        if size == next || chosen < next {
            break [chosen.max(1), kept];
        }
        size = next;
    };
    let batch_size = evenly(global_batch, chosen, fewest);
    loader.resize(batch_size, kept);
    if group.rank() == 0 {
        let reason = if batch_size == largest_useful { "the global batch allows" } else { "fits in memory" };
        say::info(format!("a batch size of {batch_size} is the largest that {reason}"));
    }
    Ok(())
}

/// The most bytes that micro-batches of this size add, and those of their forward pass alone. Collective.
fn measure<M: Module, L: Resizable>(
    loader: &L,
    replica: &mut Replica<M>,
    gauge: &Gauge,
    size: usize,
    loss: impl Fn(&M, L::Batch) -> MicroBatch,
) -> Result<[usize; 2]> {
    let group = replica.group().clone();
    let failed = format!("in a micro-batch of {size}. If it has run out of memory, {}", cure(replica));
    let mut peak = gauge.watch();
    let mut of_batch = 0;
    let mut of_forward = 0;
    // The second micro-batch of a step has the first one's gradients beside it.
    replica.rehearse(2, |model| {
        let before = gauge.in_use();
        let batch = loader.trial_batch(size).map_err(|error| error.to_string());
        let batch = agree::on_success(&group, "a trial batch", batch, DdpError::Data)?;
        of_batch = of_batch.max(gauge.in_use().saturating_sub(before));
        let micro_batch = loss(model, batch);
        // CubeCL reports a buffer that it could not allocate only when a result of it is read.
        let read = micro_batch.loss.clone().map(Tensor::try_into_data).transpose();
        let read = read.map_err(|error| format!("{error}, {failed}"));
        agree::on_success(&group, "a trial's loss", read, DdpError::Device)?;
        of_forward = of_forward.max(gauge.in_use().saturating_sub(before));
        peak.look();
        Ok(micro_batch)
    })?;
    let ahead = if gauge.is_of_host() { of_batch * loader.batches_ahead() } else { 0 };
    Ok([peak.end() + ahead, of_forward])
}

/// The size of the fewest equal micro-batches of at most `most` samples that give every rank one.
fn evenly(global_batch: usize, most: usize, ranks: usize) -> usize {
    let size = global_batch.div_ceil(global_batch.div_ceil(most).max(ranks));
    if global_batch.div_ceil(size) < ranks { (size - 1).max(1) } else { size }
}

/// The settings that would make room for a sample.
fn cure<M: Module>(replica: &Replica<M>) -> String {
    let in_bf16 =
        if replica.config().precision == Precision::Full { ", compute with `Precision::Bf16`" } else { "" };
    format!("`recompute` the activations{in_bf16}, shorten the samples, or {}", cure_for_state(replica))
}

fn cure_for_state<M: Module>(replica: &Replica<M>) -> &'static str {
    if replica.group().world_size() > 1 && replica.config().sharding != Sharding::Parameters {
        "shard the state with `Sharding::Parameters`, which is `--sharding parameters` in the examples"
    } else {
        "shard the state over more machines or GPUs"
    }
}

/// The bytes that this rank can add to what it holds, and those that the `limit` also allows. Ranks share a machine's or a
/// GPU's evenly. Collective.
fn room_of(group: &Group, gauge: &Gauge, limit: Option<usize>) -> Result<[usize; 2]> {
    let equipment = group.equipment();
    let place = (group.machine(), equipment.gpu.map(|(_, id)| id));
    let all =
        Job::of(group).exchange("the ranks that share memory")?.all_gather(&(place.clone(), gauge.start))?;
    let held = Vec::from_iter(all.iter().filter(|(other, _)| *other == place).map(|(_, held)| *held));
    let free = match equipment.gpu_bytes {
        _ if gauge.is_of_host() => Some(room::free_bytes()),
        0 => None,
        total => Some(total.saturating_sub(held.iter().map(|held| held + GPU_OVERHEAD).sum())),
    };
    let free = free.map(|free| free / held.len());
    let allowed = free.into_iter().chain(limit.map(|limit| limit.saturating_sub(gauge.start))).min();
    let own = allowed.map(|allowed| [free.unwrap_or(allowed), allowed]);
    let own = own.ok_or("this device does not say how much memory it has: give a limit".into());
    agree::on_success(group, "the free memory", own, DdpError::Config)
}

/// A micro-batch's bytes as a straight line through its last two sizes.
#[derive(Clone, Copy, Default)]
struct Line {
    size: usize,
    bytes: usize,
    for_each_sample: f64,
}

impl Line {
    /// Backward takes less than `of_forward` again, which bounds the slope at the first size.
    fn through(self, size: usize, bytes: usize, of_forward: usize) -> Self {
        let growth = if self.size == 0 { 2 * of_forward } else { bytes.saturating_sub(self.bytes) };
        Self { size, bytes, for_each_sample: growth.max(1) as f64 / (size - self.size) as f64 }
    }

    fn largest_within(self, room: f64) -> usize {
        (self.size as f64 + (room - self.bytes as f64) / self.for_each_sample) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_size_is_within_the_most_leaves_no_rank_idle_and_has_the_fewest_micro_batches() {
        for (global_batch, most, ranks) in (1..60usize)
            .flat_map(|all| (1..40).flat_map(move |most| (1..9).map(move |ranks| (all, most, ranks))))
        {
            let count = |size: usize| global_batch.div_ceil(size);
            let serves = |size: &usize| count(*size) >= ranks.min(global_batch);
            let size = evenly(global_batch, most, ranks);
            assert!(size <= most && serves(&size), "{global_batch} {most} {ranks}");
            assert_eq!((1..=most).filter(serves).map(count).min(), Some(count(size)));
        }
    }
}
