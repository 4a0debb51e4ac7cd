//! What decides a step. One rank's summary and many ranks' have the same form, and merge associatively.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::admit::Count;
use super::monitor::Pace;
use super::same_batches::Fingerprints;
use crate::comm::Merge;
use crate::job::StartedEpochs;
use crate::params::{Catalog, Plan, Role};
use crate::reduce::Totals;
use crate::update::Rates;

/// A rank, with its rates.
pub(super) type RatesOf = (usize, Rates);

/// What ranks know of a step, merged over one or more of them. A field that names a rank has the lowest one that it
/// applies to.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct StepSummary {
    /// Whether any rank asked for the step, and was not just joining.
    pub(super) is_asked_for: bool,
    pub(super) stop: bool,
    /// A signal that has asked a rank to stop.
    pub(super) signal: Option<i32>,
    pub(super) epochs: StartedEpochs,
    /// The first rank that gave rates, and the first rank whose rates differ from those.
    pub(super) rates: Option<RatesOf>,
    pub(super) other_rates: Option<RatesOf>,
    /// A rank that gave a loss with a sample count, and one that gave one without.
    pub(super) counts: Option<usize>,
    pub(super) does_not_count: Option<usize>,
    /// A rank whose gradient is not finite.
    pub(super) non_finite: Option<usize>,
    /// Each rank's, in the steps that are checked for ranks with the same batches.
    pub(super) fingerprints: Vec<Fingerprints>,
    /// A rank whose gradient is wrong, and why.
    pub(super) gradient_error: Option<(usize, String)>,
    /// A rank that changes the averaged gradient.
    pub(super) changer: Option<usize>,
    pub(super) totals: Totals,
    pub(super) pace: Option<Pace>,
    /// Whether a loader has taken the step's micro-batches from a global batch.
    pub(super) has_global_batch: bool,
    /// If it assigns them by speed, each rank's seconds for one.
    pub(super) seconds_each: Vec<f64>,
    /// Trainable parameters that had no gradient.
    pub(super) absent: BTreeSet<usize>,
    /// Parameters with several gradients in one pass, and the most that they had.
    pub(super) reused: BTreeMap<usize, u32>,
    /// Whether a gradient was measured in parts, since it had more uses than the plan expects or came late.
    pub(super) is_overused: bool,
    /// The order in which gradients were complete. It is empty once the plan has an order.
    pub(super) order: Vec<usize>,
}

impl StepSummary {
    /// Adds one of `rank`'s micro-batches.
    pub(super) fn note_loss(&mut self, rank: usize, count: Count) {
        match count {
            Count::Samples(samples) => {
                self.counts = Some(rank);
                self.totals.micro_batches += 1;
                self.totals.inverse_samples += 1.0 / samples as f64;
            }
            Count::Uncounted => self.does_not_count = Some(rank),
            Count::Empty => {}
        }
    }

    /// Adds which parameters got gradients in each of a rank's passes, and how many.
    pub(super) fn note_uses(&mut self, passes: &[(usize, u32)], catalog: &Catalog, plan: &Plan) {
        let mut uses = vec![0; catalog.len()];
        for (index, count) in passes.iter().copied() {
            if uses[index] == 0 && plan.order.is_none() {
                self.order.push(index);
            }
            uses[index] = uses[index].max(count);
        }
        let trainable = || catalog.with_role(Role::Trainable).map(|index| (index, uses[index]));
        self.absent = trainable().filter(|(_, uses)| *uses == 0).map(|(index, _)| index).collect();
        self.reused = trainable().filter(|(_, uses)| *uses > 1).collect();
        self.is_overused |= trainable().any(|(index, uses)| uses > plan.uses[index]);
    }

    /// Adds the sum of the squared norms of `rank`'s gradients. Lower ranks come first.
    pub(super) fn note_norms(&mut self, rank: usize, norms_sq: f64) {
        self.non_finite = self.non_finite.or((!norms_sq.is_finite()).then_some(rank));
        self.totals.norms_sq += norms_sq;
    }

    pub(super) fn says_stop(&self) -> bool {
        self.stop || self.signal.is_some()
    }

    /// Which parameters had a gradient.
    pub(super) fn present(&self, catalog: &Catalog) -> Vec<bool> {
        let is_present = |index| catalog[index].role == Role::Trainable && !self.absent.contains(&index);
        (0..catalog.len()).map(is_present).collect()
    }

    /// The rank whose buffers all get. Under a global batch that is rank 0, which has micro-batch 0.
    pub(super) fn rank_with_buffers(&self) -> usize {
        if self.has_global_batch { 0 } else { self.first_rank_with_samples().unwrap_or(0) }
    }

    pub(super) fn first_rank_with_samples(&self) -> Option<usize> {
        self.counts.into_iter().chain(self.does_not_count).min()
    }
}

impl Merge for StepSummary {
    fn merge(mut self, later: Self) -> Self {
        let mut given = [self.rates, self.other_rates, later.rates, later.other_rates].into_iter().flatten();
        let rates = given.next();
        let other_rates = given.find(|(_, other)| rates.as_ref().is_some_and(|(_, first)| first != other));
        for (index, uses) in later.reused {
            self.reused.entry(index).and_modify(|most| *most = uses.max(*most)).or_insert(uses);
        }
        let listed: BTreeSet<_> = self.order.iter().copied().collect();
        self.order.extend(later.order.into_iter().filter(|index| !listed.contains(index)));
        Self {
            is_asked_for: self.is_asked_for || later.is_asked_for,
            stop: self.stop || later.stop,
            signal: self.signal.or(later.signal),
            epochs: self.epochs.merge(later.epochs),
            rates,
            other_rates,
            counts: self.counts.or(later.counts),
            does_not_count: self.does_not_count.or(later.does_not_count),
            non_finite: self.non_finite.or(later.non_finite),
            fingerprints: [self.fingerprints, later.fingerprints].concat(),
            gradient_error: self.gradient_error.or(later.gradient_error),
            changer: self.changer.or(later.changer),
            totals: self.totals + later.totals,
            pace: self.pace.merge(later.pace),
            has_global_batch: self.has_global_batch || later.has_global_batch,
            seconds_each: [self.seconds_each, later.seconds_each].concat(),
            absent: &self.absent & &later.absent,
            reused: self.reused,
            is_overused: self.is_overused || later.is_overused,
            order: self.order,
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    /// A random summary. The numbers are powers of two, so that their sums are exact.
    fn draw(rank: usize, catalog: &Catalog, plan: &Plan, rng: &mut ChaCha8Rng) -> StepSummary {
        let rates =
            rng.random_bool(0.7).then(|| Rates::of(&f64::from(rng.random_range(1..4)).into(), catalog));
        let [data, compute, waiting] = [(); 3].map(|()| f64::from(rng.random_range(0..4)));
        let mut summary = StepSummary {
            rates: rates.map(|rates| (rank, rates)),
            is_asked_for: rng.random(),
            changer: rng.random_bool(0.5).then_some(rank),
            stop: rng.random(),
            signal: rng.random_bool(0.3).then_some(rank as i32),
            gradient_error: rng.random_bool(0.2).then(|| (rank, rank.to_string())),
            pace: Some(Pace::of_rank(rank, crate::job::clock::Times { data, compute, waiting })),
            ..StepSummary::default()
        };
        let mut uses = Vec::new();
        for _ in 0..rng.random_range(0..3) {
            let samples = Count::Samples(1 << rng.random_range(0..4));
            summary.note_loss(rank, if rng.random_bool(0.8) { samples } else { Count::Uncounted });
            uses.extend((0..3).map(|_| (rng.random_range(0..4), rng.random_range(1..5))));
        }
        summary.note_uses(&uses, catalog, plan);
        summary.note_norms(rank, [0.5, 2.0, f64::INFINITY][rng.random_range(0..3)]);
        summary
    }

    #[test]
    fn the_ranks_summaries_may_be_merged_in_any_grouping() {
        let mut rng = ChaCha8Rng::seed_from_u64(6);
        let catalog = Catalog::of_scalars(4);
        let plan = Plan::new(&catalog, 8, None, vec![1, 2, 3, 3]);
        for _ in 0..500 {
            let mut parts: Vec<_> = (0..6).map(|rank| draw(rank, &catalog, &plan, &mut rng)).collect();
            let in_turn = parts.iter().cloned().reduce(Merge::merge).unwrap();
            while parts.len() > 1 {
                let at = rng.random_range(1..parts.len());
                let later = parts.remove(at);
                parts[at - 1] = parts[at - 1].clone().merge(later);
            }
            assert_eq!(parts[0], in_turn);
        }
    }
}
