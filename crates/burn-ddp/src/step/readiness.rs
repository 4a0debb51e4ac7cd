//! Turns "gradient i arrived" into "bucket b may leave", for one pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::summary::StepSummary;
use crate::params::Plan;

pub(super) struct Readiness {
    plan: Arc<Plan>,
    /// How many gradients each parameter has had.
    uses: Vec<u32>,
    /// For each bucket, how many of its parameters still expect a gradient.
    incomplete: Vec<usize>,
    /// How many buckets are full, and wait for an earlier one.
    blocked: usize,
    /// Whether a bucket leaves incomplete, so that later ones do not pile up behind it.
    saves_memory: bool,
    /// The buckets before this one have left.
    next: usize,
    arrivals: Vec<usize>,
    /// The buckets that left while a gradient was still to come.
    pub(super) overlapped: usize,
}

impl Readiness {
    pub(super) fn new(plan: Arc<Plan>, saves_memory: bool) -> Self {
        Self {
            blocked: 0,
            // In the first step the order is a guess, and sending incomplete buckets would make most of them travel
            // twice.
            saves_memory: saves_memory && plan.order.is_some(),
            uses: vec![0; plan.uses.len()],
            incomplete: plan.buckets.iter().map(|bucket| bucket.params.len()).collect(),
            next: 0,
            arrivals: Vec::new(),
            overlapped: 0,
            plan,
        }
    }

    /// Notes a gradient, and says whether any bucket takes it.
    pub(super) fn arrive(&mut self, index: usize) -> bool {
        let Some(bucket) = self.plan.bucket_of[index] else { return false };
        self.overlapped = self.next;
        self.arrivals.push(index);
        self.uses[index] += 1;
        if self.uses[index] == self.plan.uses[index] {
            self.incomplete[bucket] -= 1;
            self.blocked += usize::from(self.incomplete[bucket] == 0 && bucket >= self.next);
        }
        true
    }

    /// Ranks can fill buckets in different orders, but collectives match by position, so a full bucket
    /// waits for the ones before it.
    pub(super) fn next_if_ready(&mut self) -> Option<usize> {
        let is_full = *self.incomplete.get(self.next)? == 0;
        if is_full || self.holds_up_others() { self.next_as_it_is() } else { None }
    }

    /// Whether to stop waiting for the next bucket. What it still gets then follows as a remainder.
    fn holds_up_others(&self) -> bool {
        let is_used = || self.plan.buckets[self.next].params.iter().all(|index| self.uses[*index] > 0);
        self.saves_memory && (self.blocked > 1 || (self.blocked == 1 && is_used()))
    }

    /// The next bucket, whether or not it is complete.
    pub(super) fn next_as_it_is(&mut self) -> Option<usize> {
        let bucket = self.next;
        if bucket == self.incomplete.len() {
            return None;
        }
        self.blocked -= usize::from(self.incomplete[bucket] == 0);
        self.next += 1;
        Some(bucket)
    }

    /// The parameters that got gradients, and how many each got, in the order in which they got their last.
    pub(super) fn take_uses(&mut self) -> Vec<(usize, u32)> {
        let counts = self.arrivals.iter().rev().map(|index| (*index, std::mem::take(&mut self.uses[*index])));
        let mut uses: Vec<_> = counts.filter(|(_, count)| *count > 0).collect();
        uses.reverse();
        uses
    }
}

/// The parameters whose expected number of gradients changes, with the new numbers. `fewer` remembers which had
/// fewer than expected in the last step.
///
/// If the plan expects too few, a bucket travels twice. If too many, it waits for the end of backward. So the number
/// rises at once, and falls when two steps in a row have shown the same lower one.
pub(super) fn learn_uses(
    expected: &[u32],
    fewer: &mut BTreeMap<usize, u32>,
    summary: &StepSummary,
) -> Vec<(usize, u32)> {
    let mut changes = Vec::new();
    for (index, expected) in expected.iter().copied().enumerate() {
        let uses = summary.reused.get(&index).copied().unwrap_or(1);
        if (uses, expected) == (1, 1) || summary.absent.contains(&index) {
            continue;
        }
        let before = fewer.remove(&index);
        if uses > expected || before == Some(uses) {
            changes.push((index, uses));
        } else if uses < expected {
            fewer.insert(index, uses);
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;
    use crate::params::Catalog;

    #[test]
    fn buckets_leave_in_order_as_soon_as_they_and_those_before_are_full() {
        let mut rng = ChaCha8Rng::seed_from_u64(5);
        for _ in 0..200 {
            let count = rng.random_range(1..12);
            let uses: Vec<u32> = (0..count).map(|_| rng.random_range(1..4)).collect();
            let plan = Arc::new(Plan::new(&Catalog::of_scalars(count), 12, None, uses.clone()));
            let mut to_come: Vec<_> =
                (0..count).flat_map(|index| vec![index; uses[index] as usize]).collect();
            to_come.shuffle(&mut rng);
            let mut readiness = Readiness::new(plan.clone(), false);
            let mut left = Vec::new();
            while let Some(index) = to_come.pop() {
                assert!(readiness.arrive(index));
                left.extend(std::iter::from_fn(|| readiness.next_if_ready()));
                let first_unfilled = to_come.iter().flat_map(|index| plan.bucket_of[*index]).min();
                assert_eq!(left, Vec::from_iter(0..first_unfilled.unwrap_or(plan.buckets.len())));
            }
            let mut counted = readiness.take_uses();
            counted.sort();
            assert_eq!(counted, Vec::from_iter(uses.into_iter().enumerate()));
        }
    }

    #[test]
    fn the_expected_number_of_gradients_rises_at_once_and_falls_only_to_a_steady_one() {
        let mut expected = [1];
        let mut fewer = BTreeMap::new();
        let mut history = Vec::new();
        for uses in [4, 5, 4, 5, 3, 4, 4, 1, 1] {
            let summary = StepSummary { reused: [(0, uses)].into(), ..StepSummary::default() };
            learn_uses(&expected, &mut fewer, &summary)
                .into_iter()
                .for_each(|(index, uses)| expected[index] = uses);
            history.push(expected[0]);
        }
        assert_eq!(history, [4, 5, 5, 5, 5, 5, 4, 4, 1]);
    }
}
