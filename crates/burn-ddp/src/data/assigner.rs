//! Assigns the micro-batches of a global batch to whatever ranks there are.
//!
//! A step's micro-batches are numbered. Each rank takes a range of the numbers, in rank order, and at least one.
//! With more ranks than micro-batches, the numbers run on past the last, and those ranks are idle: their micro-batch is
//! *spare*, and the step counts it as empty.

use std::cell::Cell;
use std::ops::Range;

use burn_ddp_allreduce::Group;
use burn_ddp_launch::internal::say;

use super::config::Settings;
use crate::job::balance::even_shares;
use crate::job::clock::Mark;
use crate::job::{Assignment, Job, MicroBatchId};
use crate::seed::{self, Purpose};

pub(super) struct MicroBatchAssigner {
    job: Job,
    number: usize,
    assignment: Assignment,
    pub(super) global_batch: usize,
    /// In a step of that size, over all ranks.
    pub(super) micro_batches: Cell<usize>,
    /// When this rank's first micro-batch of the step was handed out.
    began: Cell<Mark>,
}

impl MicroBatchAssigner {
    /// `None` without a global batch.
    pub(super) fn new(
        group: &Group,
        Settings { batch_size, global_batch, balance, .. }: Settings,
    ) -> Option<Self> {
        let global_batch = global_batch?;
        let job = Job::of(group);
        let assigner = Self {
            number: job.next_number("loader with a global batch"),
            job,
            assignment: if balance { Assignment::Balanced } else { Assignment::Even },
            global_batch,
            micro_batches: Cell::default(),
            began: Cell::new(Mark::now(group)),
        };
        assigner.set_batch_size(batch_size);
        Some(assigner)
    }

    pub(super) fn set_batch_size(&self, batch_size: usize) {
        let Self { job, global_batch, .. } = self;
        let micro_batches = global_batch.div_ceil(batch_size);
        let ranks = job.group.world_size();
        self.micro_batches.set(micro_batches);
        if ranks > micro_batches && job.next_number("loader with idle ranks") == 1 {
            say::warn_for_job(format!(
                "ranks from {micro_batches} up are idle, because a global batch of {global_batch} samples at a batch \
                 size of {batch_size} has no micro-batch for them: more micro-batches in a step would use them"
            ));
        }
        let is_needless = self.assignment == Assignment::Balanced && (ranks == 1 || ranks >= micro_batches);
        if is_needless && job.next_number("needless balance") == 1 {
            say::warn_for_job("`balance` has no effect: it needs several ranks, and more micro-batches");
        }
    }

    /// How many micro-batches each rank takes in the next step, which has this `multiple` of the global batch. All ranks
    /// get the same answer.
    pub(super) fn shares(&self, multiple: usize) -> Vec<usize> {
        let micro_batches = multiple * self.micro_batches.get();
        let ranks = self.job.group.world_size();
        match self.assignment {
            Assignment::Balanced => self.job.assignments().balancer(micro_batches, ranks).shares().to_vec(),
            _ => even_shares(micro_batches, ranks),
        }
    }

    /// This rank's number of micro-batches in such a step, if ranks are equally fast.
    pub(super) fn even_share(&self, multiple: usize) -> usize {
        even_shares(multiple * self.micro_batches.get(), self.job.group.world_size())[self.job.group.rank()]
    }

    /// The numbers of this rank's micro-batches in the next step.
    pub(super) fn own(&self, multiple: usize) -> Range<usize> {
        let shares = self.shares(multiple);
        let rank = self.job.group.rank();
        let start = shares[..rank].iter().sum();
        start..start + shares[rank]
    }

    /// Tells the step that micro-batch `number` comes next, and gives the device that micro-batch's random stream.
    pub(super) fn announce(&self, number: usize, own: Range<usize>, multiple: usize) {
        if number == own.start {
            self.began.set(Mark::now(&self.job.group));
        }
        self.job.assignments().newest = Some(MicroBatchId {
            serial: self.job.next_number("micro-batch"),
            loader: self.number,
            assignment: self.assignment,
            number,
            own,
            count: multiple * self.micro_batches.get(),
            began: self.began.get(),
        });
        let mut generator = self.job.generator();
        // Before there is a replica, the generator is the program's own.
        if generator.replicas.is_empty() {
            return;
        }
        let place = generator.place_of(self.number);
        let seed = seed::derive(generator.common, Purpose::MicroBatch, [place as u64, number as u64]);
        generator.micro_batch = Some(seed);
        generator.after_tail = None;
        generator.switch_to(seed, &self.job.training_device());
    }
}
