//! Deals the micro-batches of a global batch to whatever ranks there are.
//!
//! A step's micro-batches are numbered. Each rank takes a range of the numbers, in rank order, and at least one.

use std::cell::Cell;
use std::ops::Range;

use burn_ddp_allreduce::Group;
use burn_ddp_common::require;
use burn_ddp_kernels::costs::{self, Cost};
use burn_ddp_launch::internal::lock;

use crate::job::clock::Mark;
use crate::job::{Dealing, Generator, Job, Ticket};
use crate::seed::{self, Purpose};

const MOST_MICRO_BATCHES: usize = 1 << 16;

/// The settings that say how large a loader's micro-batches and steps are.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) batch_size: usize,
    pub(crate) accumulation: usize,
    pub(crate) global_batch: Option<usize>,
    pub(crate) balance: bool,
    pub(crate) is_for_evaluation: bool,
}

impl Sizes {
    pub(crate) fn validate(self) -> Result<(), String> {
        let within =
            |key, value, most| require((1..=most).contains(&value), key, value, &format!("from 1 to {most}"));
        within("batch_size", self.batch_size, 1 << 30)?;
        within("accumulation", self.accumulation, MOST_MICRO_BATCHES)?;
        let Some(global_batch) = self.global_batch else {
            return require(!self.balance, "balance", true, "off without a `global_batch` to share out");
        };
        within("global_batch", global_batch, self.batch_size.saturating_mul(MOST_MICRO_BATCHES))?;
        let unset = "left unset with a `global_batch`, which decides it";
        require(self.accumulation == 1, "accumulation", self.accumulation, unset)?;
        require(!self.is_for_evaluation, "global_batch", global_batch, "left unset for evaluation")
    }
}

pub(crate) struct Dealer {
    group: Group,
    number: u64,
    dealing: Dealing,
    pub(crate) global_batch: usize,
    /// In a step, over all ranks.
    pub(crate) micro_batches: usize,
    /// When this rank's first micro-batch of the step was handed out.
    began: Cell<Mark>,
}

impl Dealer {
    /// `None` without a global batch.
    pub(crate) fn new(group: &Group, sizes: Sizes) -> Result<Option<Self>, String> {
        let Sizes { batch_size, global_batch: Some(global_batch), balance, .. } = sizes else {
            return Ok(None);
        };
        let micro_batches = global_batch.div_ceil(batch_size);
        let ranks = group.world_size();
        if ranks > micro_batches {
            return Err(format!(
                "the job has {ranks} ranks, but a global batch of {global_batch} at a batch size of {batch_size} has only \
                 {micro_batches} micro-batches: use fewer ranks, or a smaller batch size"
            ));
        }
        Ok(Some(Self {
            group: group.clone(),
            number: Job::of(group).number_dealer(),
            dealing: if balance { Dealing::Balanced } else { Dealing::Even },
            global_batch,
            micro_batches,
            began: Cell::new(Mark::now(group)),
        }))
    }

    /// How many micro-batches each rank takes in the next step. All ranks get the same answer.
    pub(crate) fn shares(&self) -> Vec<usize> {
        Job::of(&self.group).shares(self.micro_batches, self.dealing)
    }

    /// The numbers of this rank's micro-batches in the next step.
    pub(crate) fn own(&self) -> Range<usize> {
        let shares = self.shares();
        let rank = self.group.rank();
        let start = shares[..rank].iter().sum();
        start..start + shares[rank]
    }

    /// Tells the step that micro-batch `number` comes next, and gives the device that micro-batch's random stream.
    pub(crate) fn hand_out(&self, number: usize, own: Range<usize>) {
        if number == own.start {
            self.began.set(Mark::now(&self.group));
        }
        let job = Job::of(&self.group);
        job.issue(Ticket {
            serial: 0,
            dealer: self.number,
            dealing: self.dealing,
            number,
            own,
            of: self.micro_batches,
            began: self.began.get(),
        });
        let generator = Generator::of(&self.group);
        let mut generator = lock(&generator);
        // Before there is a replica, the generator is the program's own.
        if generator.replicas.is_empty() {
            return;
        }
        let place = generator.place_of(self.number);
        let seed = seed::derive(generator.common, Purpose::MicroBatch, [place as u64, number as u64]);
        generator.micro_batch = Some(seed);
        generator.stream = seed;
        generator.after_tail = None;
        costs::count(Cost::Flush);
        job.training_device().seed(seed);
    }
}
