//! Seeds the device's generator. Its state cannot be saved, so it is only ever at the start of a stream,
//! or on its way from one, and no stream starts twice unless nothing was drawn from it.
//!
//! Whether the generator has been used is found by drawing from it. A run that evaluates or saves therefore equals
//! one that does not, which it would not if every save moved to a new stream.

use std::sync::{Arc, Mutex};

use burn::tensor::Device;
use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_kernels::costs::{self, Cost};
use burn_ddp_launch::internal::lock;

use crate::comm::Comm;
use crate::job::{Generator, SeedPosition};
use crate::params::{Draws, Progress};
use crate::seed::{self, Purpose};

pub(crate) struct Seeds {
    generator: Arc<Mutex<Generator>>,
    replica: usize,
    rank: usize,
    device: Device,
    restarts: u64,
    evaluations: u64,
}

impl Seeds {
    pub(super) fn new(comm: &Comm, progress: &Progress) -> Self {
        let generator = Generator::of(comm.group());
        let device = comm.catalog().device.clone();
        let replica = comm.replica;
        let rank = comm.rank();
        let mut seeds = Self { generator, replica, rank, device, restarts: 0, evaluations: 0 };
        seeds.resume(progress, Draws::default());
        seeds
    }

    pub(super) fn draws(&self) -> Draws {
        let takes_turns = lock(&self.generator).replicas[&self.replica].takes_turns;
        Draws { restarts: self.restarts, evaluations: self.evaluations, takes_turns }
    }

    pub(super) fn resume(&mut self, progress: &Progress, draws: Draws) {
        let position = SeedPosition { takes_turns: draws.takes_turns, ..SeedPosition::default() };
        let mut generator = lock(&self.generator);
        generator.replicas.insert(self.replica, position);
        generator.forget_micro_batches();
        drop(generator);
        self.restarts = draws.restarts;
        self.evaluations = draws.evaluations;
        self.start_stream(progress);
    }

    pub(super) fn start_step(&mut self, progress: &Progress) {
        let own = self.replica;
        let mut generator = lock(&self.generator);
        let others = std::mem::take(&mut generator.replicas.entry(own).or_default().overtaken_by);
        for (number, position) in &mut generator.replicas {
            position.takes_turns |= others.contains(number) || (*number == own && !others.is_empty());
            if *number != own && !position.overtaken_by.contains(&own) {
                position.overtaken_by.push(own);
            }
        }
        generator.forget_micro_batches();
        drop(generator);
        self.restarts = 0;
        self.evaluations = 0;
        self.start_stream(progress);
    }

    /// Puts the generator at the start of a stream, where a checkpoint can put it again. Collective.
    pub(super) fn settle(&mut self, comm: &Comm, progress: &Progress) -> Result<(), GroupError> {
        self.settle_and_tell(comm, progress).map(drop)
    }

    /// Gives an evaluation a stream of its own, so that training does not depend on it. Collective.
    pub(super) fn start_evaluation(&mut self, comm: &Comm, progress: &Progress) -> Result<(), GroupError> {
        self.evaluations += 1;
        let seed = match self.settle_and_tell(comm, progress)? {
            // A program that has just seeded the device itself gets the same draws each time.
            Some(drawn) => drawn,
            None => {
                let generator = lock(&self.generator);
                // The replica's number goes into the seed only if two replicas could otherwise get the same stream.
                let own = &generator.replicas[&self.replica];
                let stream = generator.after_tail.unwrap_or(generator.stream);
                let is_alone = !own.takes_turns && own.seed == stream;
                let place = if is_alone { 0 } else { generator.replicas.range(..=self.replica).count() };
                let which = [self.evaluations, place as u64];
                seed::derive(stream, Purpose::Evaluation, which)
            }
        };
        self.device.seed(seed);
        Ok(())
    }

    pub(super) fn end_evaluation(&self) {
        self.device.seed(lock(&self.generator).stream);
    }

    /// Like `settle`. If this rank had drawn from the generator, it also returns the next number that it would have
    /// drawn.
    fn settle_and_tell(&mut self, comm: &Comm, progress: &Progress) -> Result<Option<u64>, GroupError> {
        let next = seed::draw(&self.device);
        let stream = lock(&self.generator).stream;
        self.device.seed(stream);
        let drawn = (next != seed::draw(&self.device)).then_some(next);
        let is_used = comm.job().merge("use of the generator", &drawn.is_some())?;
        let mut generator = lock(&self.generator);
        if is_used && generator.after_tail.is_none() {
            drop(generator);
            self.restarts += 1;
            self.start_stream(progress);
        } else {
            // No run resumes within a tail, so its move to a new stream needs no record.
            generator.stream = if is_used { tail_after(stream) } else { stream };
            self.device.seed(generator.stream);
        }
        Ok(drawn)
    }

    /// The seed depends on the positions of all the group's replicas, so it does not matter which of them seeds the
    /// device last.
    fn start_stream(&self, progress: &Progress) {
        let mut seed = seed::derive(progress.seed, Purpose::Step, [self.rank as u64, progress.step]);
        if self.restarts > 0 {
            seed = seed::derive(seed, Purpose::Restart, [self.restarts, 0]);
        }
        let mut common = seed::derive(progress.seed, Purpose::MicroBatch, [progress.step, 0]);
        let mut generator = lock(&self.generator);
        let own = generator.replicas.entry(self.replica).or_default();
        own.seed = seed;
        own.common = common;
        if own.takes_turns {
            let all = || generator.replicas.values().filter(|position| position.takes_turns);
            let join = |earlier, later| seed::derive(earlier, Purpose::Turns, [later, 0]);
            seed = all().map(|position| position.seed).reduce(join).unwrap_or(seed);
            common = all().map(|position| position.common).reduce(join).unwrap_or(common);
        }
        generator.common = common;
        let stream = generator.micro_batch.unwrap_or(seed);
        generator.after_tail = generator.after_tail.map(|_| stream);
        generator.stream = if generator.after_tail.is_some() { tail_after(stream) } else { stream };
        // Burn first runs what it has queued, which may still draw from the old stream.
        costs::count(Cost::Flush);
        self.device.seed(generator.stream);
    }
}

impl Drop for Seeds {
    fn drop(&mut self) {
        lock(&self.generator).replicas.remove(&self.replica);
    }
}

/// Seeds the device with the replicas' current stream again, after something else has seeded it.
pub(crate) fn return_to_stream(group: &Group, device: &Device) {
    let generator = Generator::of(group);
    let generator = lock(&generator);
    if !generator.replicas.is_empty() {
        device.seed(generator.stream);
    }
}

fn tail_after(stream: u64) -> u64 {
    seed::derive(stream, Purpose::Tail, [0, 0])
}

/// Gives what a loop does between its step and its next batch a stream of its own. Training then goes on from the start
/// of a stream, as a resumed run does.
pub(crate) fn enter_tail(group: &Group) {
    let generator = Generator::of(group);
    let mut generator = lock(&generator);
    if generator.after_tail.is_none() {
        generator.after_tail = Some(generator.stream);
        generator.stream = tail_after(generator.stream);
        costs::count(Cost::Flush);
        group.device().seed(generator.stream);
    }
}

pub(crate) fn leave_tail(group: &Group) {
    let generator = Generator::of(group);
    let mut generator = lock(&generator);
    if let Some(stream) = generator.after_tail.take() {
        generator.stream = stream;
        costs::count(Cost::Flush);
        group.device().seed(stream);
    }
}
