//! Batches of samples with similar lengths, under a budget of tokens.
//!
//! Each epoch sorts the samples by length and breaks ties anew. The cuts between batches therefore never
//! move, and every epoch has equally many.

use sha2::{Digest, Sha256};

use crate::seed::{self, Purpose};

pub(super) struct TokenBatches {
    lengths: Vec<usize>,
    /// Batch `b` is `cuts[b]..cuts[b + 1]` of the sorted samples.
    cuts: Vec<usize>,
    /// A hash of the batches, to compare between ranks and with a checkpoint.
    pub(super) digest: String,
}

impl TokenBatches {
    /// Cuts the samples into batches of at most `tokens`. Each sample counts as long as its batch's longest, as it
    /// is after padding.
    pub(super) fn new(lengths: &[usize], tokens: usize, most_samples: usize) -> Result<Self, String> {
        if let Some(index) = lengths.iter().position(|length| *length > tokens) {
            let length = lengths[index];
            return Err(format!("sample {index} has {length} tokens, and a batch's budget is {tokens}"));
        }
        let mut sorted = lengths.to_vec();
        let mut cuts = vec![0];
        sorted.sort_unstable();
        for (place, length) in sorted.into_iter().enumerate() {
            let samples = place + 1 - cuts[cuts.len() - 1];
            if samples > most_samples || samples.saturating_mul(length) > tokens {
                cuts.push(place);
            }
        }
        cuts.extend((!lengths.is_empty()).then_some(lengths.len()));
        let mut digest = Sha256::new();
        lengths.iter().chain(&cuts).for_each(|number| digest.update((*number as u64).to_le_bytes()));
        Ok(Self { lengths: lengths.to_vec(), cuts, digest: format!("{:x}", digest.finalize()) })
    }

    pub(super) fn batches(&self) -> usize {
        self.cuts.len() - 1
    }

    /// The samples of `epoch`, shortest first.
    pub(super) fn sorted(&self, seed: Option<u64>, epoch: u64) -> Vec<usize> {
        let tie = |index: usize| seed.map(|seed| seed::derive(seed, Purpose::Ties, [epoch, index as u64]));
        let mut samples: Vec<_> = (0..self.lengths.len()).collect();
        samples.sort_by_cached_key(|index| (self.lengths[*index], tie(*index)));
        samples
    }

    pub(super) fn batch<'a>(&self, sorted: &'a [usize], batch: usize) -> &'a [usize] {
        &sorted[self.cuts[batch]..self.cuts[batch + 1]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SampleRng;

    #[test]
    fn batches_hold_every_sample_once_and_are_as_full_as_the_budget_allows() {
        let mut rng = SampleRng::new(5);
        for seed in 0..300 {
            let tokens = 1 + rng.below(60);
            let most = 1 + rng.below(12);
            let lengths: Vec<_> = (0..rng.below(80)).map(|_| rng.below(tokens.min(20) + 1)).collect();
            let packing = TokenBatches::new(&lengths, tokens, most).unwrap();
            let sorted = packing.sorted(Some(seed), 1);
            let batches: Vec<_> = (0..packing.batches()).map(|batch| packing.batch(&sorted, batch)).collect();
            let fits = |batch: &[usize]| {
                batch.len() <= most && batch.iter().all(|index| lengths[*index] * batch.len() <= tokens)
            };
            assert!(batches.iter().all(|batch| !batch.is_empty() && fits(batch)));
            assert!(batches.windows(2).all(|pair| !fits(&[pair[0], &pair[1][..1]].concat())));
            let mut all = batches.concat();
            all.sort();
            assert_eq!(all, Vec::from_iter(0..lengths.len()));
        }
    }
}
