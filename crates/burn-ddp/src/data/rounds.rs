//! Cuts an epoch into rounds, each of which moves a loader's position once.
//!
//! A round has one micro-batch for each rank. Under a global batch it is a whole step, until that grows to several rounds.
//! The sampler's *entries* are samples, or whole micro-batches under a token budget.

use super::config::Settings;
use super::{DistributedSampler, Remainder};

/// Maps a round, and a micro-batch's number within it, to that micro-batch's entries. Each has its index, and what
/// seeds its augmentation.
pub(super) type Entries = Box<dyn Fn(usize, usize) -> Vec<(usize, usize)> + Send + Sync>;

#[derive(Clone, Copy)]
pub(super) struct Rounds<'a> {
    sampler: &'a DistributedSampler,
    cut: Cut,
}

#[derive(Clone, Copy)]
enum Cut {
    /// Each rank's step has `accumulation` micro-batches of `size` entries.
    PerRank { size: usize, accumulation: usize },
    /// A step has `size` entries in all.
    Global { size: usize, micro_batches: usize },
}

impl<'a> Rounds<'a> {
    pub(super) fn new(settings: Settings, sampler: &'a DistributedSampler, has_token_budget: bool) -> Self {
        let Settings { batch_size, accumulation, global_batch, .. } = settings;
        let cut = match global_batch {
            Some(samples) => {
                let micro_batches = samples.div_ceil(batch_size);
                Cut::Global { size: if has_token_budget { micro_batches } else { samples }, micro_batches }
            }
            None => Cut::PerRank { size: if has_token_budget { 1 } else { batch_size }, accumulation },
        };
        Self { sampler, cut }
    }

    /// How far a round moves the position.
    pub(super) fn stride(self) -> usize {
        match self.cut {
            Cut::PerRank { size, .. } => size * self.sampler.world_size,
            Cut::Global { size, .. } => size,
        }
    }

    /// Over all ranks, in a full step.
    pub(super) fn step_entries(self) -> usize {
        match self.cut {
            Cut::PerRank { accumulation, .. } => self.stride() * accumulation,
            Cut::Global { size, .. } => size,
        }
    }

    /// The entries that all ranks get from `offset` to the end of the epoch, with padding.
    pub(super) fn entries_after(self, offset: usize) -> usize {
        let (size, micro_batches) = match self.cut {
            Cut::PerRank { size, accumulation } => return self.sampler.total(offset, size * accumulation),
            Cut::Global { size, micro_batches } => (size, micro_batches),
        };
        let left = self.sampler.len.saturating_sub(offset);
        let rest = left % size;
        // A short last step is padded only until no micro-batch is empty.
        let keeps_rest = rest > 0 && self.sampler.remainder == Remainder::Pad;
        left - rest + if keeps_rest { rest.max(micro_batches) } else { 0 }
    }

    pub(super) fn steps_after(self, offset: usize) -> usize {
        self.entries_after(offset).div_ceil(self.step_entries())
    }

    /// The rounds from `offset` to the end of the epoch in which this rank has a micro-batch.
    pub(super) fn own_after(self, offset: usize) -> usize {
        match self.cut {
            Cut::PerRank { size, accumulation } => {
                self.sampler.own(offset, size * accumulation).div_ceil(size)
            }
            Cut::Global { .. } => self.steps_after(offset),
        }
    }

    /// The rounds of `epoch` from `offset` on. Without a global batch, they have only this rank's micro-batch.
    pub(super) fn entries(self, epoch: u64, offset: usize) -> Result<Entries, String> {
        match self.cut {
            Cut::PerRank { size, accumulation } => {
                let share = self.sampler.share(epoch, offset, size * accumulation)?;
                Ok(Box::new(move |round, _| {
                    let turns = round * size..share.len.min((round + 1) * size);
                    turns.map(|turn| (share.index(turn), share.identity(turn))).collect()
                }))
            }
            Cut::Global { size, micro_batches } => {
                let all = self.sampler.all_shares(epoch, offset, self.entries_after(offset))?;
                Ok(Box::new(move |round, number| {
                    let turns =
                        (round * size + number..all.len.min((round + 1) * size)).step_by(micro_batches);
                    turns.map(|turn| (all.index(turn), all.identity(turn))).collect()
                }))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SampleRng;

    #[test]
    fn a_global_batchs_micro_batches_cover_the_epoch_evenly_and_none_is_empty() {
        let mut rng = SampleRng::new(27);
        for seed in 0..500 {
            let len = 1 + rng.below(60);
            let size = 1 + rng.below(20);
            let micro_batches = 1 + rng.below(size);
            let offset = rng.below(len);
            let remainder = [Remainder::Pad, Remainder::Drop][rng.below(2)];
            let sampler = |rank, ranks| {
                DistributedSampler::new(len, rank, ranks)
                    .unwrap()
                    .with_shuffle(seed)
                    .with_remainder(remainder)
            };
            let left = &sampler(0, 1).indices(2)[offset..];
            let rounds =
                Rounds { sampler: &sampler(rng.below(3), 3), cut: Cut::Global { size, micro_batches } };
            let entries = rounds.entries(2, offset).unwrap();
            let mut joined = Vec::new();
            for round in 0..rounds.own_after(offset) {
                let step: Vec<_> = (0..micro_batches).map(|number| entries(round, number)).collect();
                assert!(step.iter().all(|own| !own.is_empty() && own.len() + 1 >= step[0].len()));
                let count = step.iter().map(Vec::len).sum();
                joined.extend((0..count).map(|at| step[at % micro_batches][at / micro_batches].0));
            }
            assert!(match remainder {
                Remainder::Pad => joined.starts_with(left) && joined.len() < left.len() + micro_batches,
                _ => left.starts_with(&joined) && joined.len() == left.len() / size * size,
            });
        }
    }
}
