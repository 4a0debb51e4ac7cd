//! Shares a step's micro-batches among ranks by their speeds. It is a pure function of the measurements.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

/// A rank's speed is its median over so many steps. One slow step then moves nothing, and a new speed counts after
/// three.
const WINDOW: usize = 5;
const LEAST_STEPS: usize = WINDOW / 2 + 1;
/// The share of a step that new shares must save. A change costs the loader what it has read ahead.
const LEAST_GAIN: f64 = 0.05;

/// The first ranks get what does not divide evenly. A rank that would get none gets a spare one.
pub(crate) fn even_shares(micro_batches: usize, ranks: usize) -> Vec<usize> {
    (0..ranks).map(|rank| (micro_batches.max(ranks) - rank).div_ceil(ranks)).collect()
}

pub(crate) struct Balancer {
    shares: Vec<usize>,
    /// For each of the last steps, every rank's seconds for a micro-batch.
    history: VecDeque<Vec<f64>>,
}

impl Balancer {
    pub(super) fn new(micro_batches: usize, ranks: usize) -> Self {
        Self { shares: even_shares(micro_batches, ranks), history: VecDeque::new() }
    }

    pub(crate) fn shares(&self) -> &[usize] {
        &self.shares
    }

    /// Takes one step's measurements. `is_lockstep` says that ranks wait for each other after every micro-batch, as they
    /// do with sharded gradients.
    pub(crate) fn observe(&mut self, seconds_each: &[f64], is_lockstep: bool) {
        if self.history.len() == WINDOW {
            self.history.pop_front();
        }
        self.history.push_back(seconds_each.to_vec());
        if self.history.len() < LEAST_STEPS {
            return;
        }
        let seconds: Vec<_> = (0..self.shares.len()).map(|rank| self.median(rank)).collect();
        let duration = |shares: &[usize]| duration(shares, &seconds, is_lockstep);
        let micro_batches = self.shares.iter().sum();
        let even = even_shares(micro_batches, seconds.len());
        let fastest = fastest_shares(micro_batches, &seconds);
        let best = if duration(&fastest) < duration(&even) { fastest } else { even };
        if duration(&best) < (1.0 - LEAST_GAIN) * duration(&self.shares) {
            self.shares = best;
        }
    }

    fn median(&self, rank: usize) -> f64 {
        let mut seconds: Vec<_> = self.history.iter().map(|step| step[rank]).collect();
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2]
    }
}

/// Every rank gets one micro-batch, so that its speed stays known. Each further one goes to the rank that would end it
/// first.
fn fastest_shares(micro_batches: usize, seconds: &[f64]) -> Vec<usize> {
    let mut shares = vec![1; seconds.len()];
    // The bits of positive floats are ordered as the floats are.
    let next_end =
        |rank: usize, share: usize| Reverse((((share + 1) as f64 * seconds[rank]).to_bits(), rank));
    let mut ends: BinaryHeap<_> = (0..seconds.len()).map(|rank| next_end(rank, 1)).collect();
    for _ in seconds.len()..micro_batches {
        let Reverse((_, rank)) = ends.pop().expect("a group has a rank");
        shares[rank] += 1;
        ends.push(next_end(rank, shares[rank]));
    }
    shares
}

/// The seconds until all ranks have ended their shares.
fn duration(shares: &[usize], seconds: &[f64], is_lockstep: bool) -> f64 {
    let ranks = || shares.iter().zip(seconds);
    if !is_lockstep {
        return ranks().map(|(share, seconds)| *share as f64 * seconds).fold(0.0, f64::max);
    }
    let slowest_in =
        |round| ranks().filter(|(share, _)| **share > round).map(|(_, seconds)| *seconds).reduce(f64::max);
    (0..).map_while(slowest_in).sum()
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    #[test]
    fn shares_cover_the_step_and_no_move_of_a_micro_batch_would_shorten_it() {
        let mut rng = ChaCha8Rng::seed_from_u64(27);
        for _ in 0..500 {
            let ranks = rng.random_range(1..7);
            let micro_batches = ranks + rng.random_range(0..30);
            let seconds: Vec<f64> = (0..ranks).map(|_| rng.random_range(0.1..3.0)).collect();
            let shares = fastest_shares(micro_batches, &seconds);
            for shares in [&shares, &even_shares(micro_batches, ranks)] {
                assert!(!shares.contains(&0) && shares.iter().sum::<usize>() == micro_batches);
            }
            for from in (0..ranks).filter(|from| shares[*from] > 1) {
                let mut moved = shares.clone();
                moved[from] -= 1;
                moved[rng.random_range(0..ranks)] += 1;
                assert!(duration(&shares, &seconds, false) <= duration(&moved, &seconds, false));
            }
        }
    }

    #[test]
    fn shares_follow_a_new_speed_within_three_steps_and_ignore_one_slow_step() {
        let mut balancer = Balancer::new(8, 2);
        let mut shares_after = |seconds: [f64; 2], steps: usize| {
            (0..steps).for_each(|_| balancer.observe(&seconds, false));
            balancer.shares().to_vec()
        };
        assert_eq!(shares_after([9.0, 1.0], 1), [4, 4]);
        assert_eq!(shares_after([1.0, 1.2], 9), [4, 4]);
        assert_eq!(shares_after([1.0, 3.0], 3), [6, 2]);
        assert_eq!(shares_after([3.0, 1.0], 3), [2, 6]);
        assert_eq!(shares_after([1.0, 1.0], 3), [4, 4]);
    }

    #[test]
    fn ranks_in_lockstep_keep_even_shares_unless_others_are_faster_there_too() {
        for (slow, expected) in [(1.5, [4, 4]), (3.0, [6, 2])] {
            let mut balancer = Balancer::new(8, 2);
            (0..WINDOW).for_each(|_| balancer.observe(&[1.0, slow], true));
            assert_eq!(balancer.shares(), expected);
        }
    }
}
