//! Seeds the device's generator. Its state cannot be saved, so it is only ever at the start of a stream,
//! or on its way from one, and no stream starts twice unless nothing was drawn from it.
//!
//! Whether the generator has been used is found by drawing from it. A run that evaluates or saves therefore equals
//! one that does not, which it would not if every save moved to a new stream.

use burn::tensor::Device;
use burn_ddp_allreduce::GroupError;

use crate::comm::Comm;
use crate::job::{Job, SeedPosition};
use crate::params::{Draws, Progress};
use crate::seed::{self, Purpose};

pub(crate) struct Seeds {
    job: Job,
    replica: usize,
    device: Device,
    draws: Draws,
}

impl Seeds {
    pub(super) fn new(comm: &Comm, progress: &Progress) -> Self {
        let device = comm.catalog().device.clone();
        let mut seeds =
            Self { job: comm.job().clone(), replica: comm.replica, device, draws: Draws::default() };
        seeds.resume(progress, Draws::default());
        seeds
    }

    pub(super) fn draws(&self) -> Draws {
        let takes_turns = self.job.generator().replicas[&self.replica].takes_turns;
        Draws { takes_turns, ..self.draws }
    }

    pub(super) fn resume(&mut self, progress: &Progress, draws: Draws) {
        let position = SeedPosition { takes_turns: draws.takes_turns, ..SeedPosition::default() };
        let mut generator = self.job.generator();
        generator.replicas.insert(self.replica, position);
        generator.forget_micro_batches();
        drop(generator);
        self.draws = draws;
        self.start_stream(progress);
    }

    pub(super) fn start_step(&mut self, progress: &Progress) {
        let own = self.replica;
        let mut generator = self.job.generator();
        let others = std::mem::take(&mut generator.replicas.entry(own).or_default().overtaken_by);
        for (number, position) in &mut generator.replicas {
            position.takes_turns |= others.contains(number) || (*number == own && !others.is_empty());
            if *number != own && !position.overtaken_by.contains(&own) {
                position.overtaken_by.push(own);
            }
        }
        generator.forget_micro_batches();
        drop(generator);
        self.draws = Draws::default();
        self.start_stream(progress);
    }

    /// Gives an evaluation a stream of its own, so that training does not depend on it. Collective.
    pub(super) fn start_evaluation(&mut self, progress: &Progress) -> Result<(), GroupError> {
        self.draws.evaluations += 1;
        let seed = match self.settle(progress)? {
            // A program that has just seeded the device itself gets the same draws each time.
            Some(drawn) => drawn,
            None => {
                let generator = self.job.generator();
                // The replica's number goes into the seed only if two replicas could otherwise get the same stream.
                let own = &generator.replicas[&self.replica];
                let stream = generator.after_tail.unwrap_or(generator.stream);
                let is_alone = !own.takes_turns && own.seed == stream;
                let place = if is_alone { 0 } else { generator.replicas.range(..=self.replica).count() };
                let which = [self.draws.evaluations, place as u64];
                seed::derive(stream, Purpose::Evaluation, which)
            }
        };
        self.device.seed(seed);
        Ok(())
    }

    pub(super) fn end_evaluation(&self) {
        self.device.seed(self.job.generator().stream);
    }

    /// Puts the generator at the start of a stream, where a checkpoint can put it again. If this rank had drawn from
    /// it, the result is the next number that it would have drawn. Collective.
    pub(super) fn settle(&mut self, progress: &Progress) -> Result<Option<u64>, GroupError> {
        let next = seed::draw(&self.device);
        let stream = self.job.generator().stream;
        self.device.seed(stream);
        let drawn = (next != seed::draw(&self.device)).then_some(next);
        let is_used = self.job.merge("use of the generator", &drawn.is_some())?;
        let mut generator = self.job.generator();
        if is_used && generator.after_tail.is_none() {
            drop(generator);
            self.draws.restarts += 1;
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
        let mut seed =
            seed::derive(progress.seed, Purpose::Step, [self.job.group.rank() as u64, progress.step]);
        if self.draws.restarts > 0 {
            seed = seed::derive(seed, Purpose::Restart, [self.draws.restarts, 0]);
        }
        let mut common = seed::derive(progress.seed, Purpose::MicroBatch, [progress.step, 0]);
        let mut generator = self.job.generator();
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
        let stream = if generator.after_tail.is_some() { tail_after(stream) } else { stream };
        generator.switch_to(stream, &self.device);
    }
}

impl Drop for Seeds {
    fn drop(&mut self) {
        self.job.generator().replicas.remove(&self.replica);
    }
}

/// Seeds the device with the replicas' current stream again, after something else has seeded it.
pub(crate) fn return_to_stream(job: &Job, device: &Device) {
    let generator = job.generator();
    if !generator.replicas.is_empty() {
        device.seed(generator.stream);
    }
}

fn tail_after(stream: u64) -> u64 {
    seed::derive(stream, Purpose::Tail, [0, 0])
}

/// Gives what a loop does between its step and its next batch a stream of its own. Training then continues from the
/// start of a stream, as a resumed run does.
pub(crate) fn enter_tail(job: &Job) {
    let mut generator = job.generator();
    if generator.after_tail.is_none() {
        let stream = generator.stream;
        generator.after_tail = Some(stream);
        generator.switch_to(tail_after(stream), &job.group.device());
    }
}

pub(crate) fn leave_tail(job: &Job) {
    let mut generator = job.generator();
    if let Some(stream) = generator.after_tail.take() {
        generator.switch_to(stream, &job.group.device());
    }
}
