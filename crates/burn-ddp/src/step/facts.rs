//! What decides a step. One rank's facts and many ranks' have the same form, and merge associatively.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::admit::Count;
use super::mode::WaitReason;
use super::pace::Pace;
use super::same_batches::Fingerprints;
use super::terms::{self, Terms};
use crate::comm::Merge;
use crate::job::StartedEpochs;
use crate::params::{Catalog, Plan, Role};
use crate::update::Rates;

/// When a rank learns what became of the step.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Timing {
    /// Before the update.
    Now(WaitReason),
    /// After the update, because the device decides. All ranks must defer together.
    Deferred,
    /// At the same time as the other ranks. This is for a rank that is joining.
    Follows,
}

impl Default for Timing {
    fn default() -> Self {
        Self::Now(WaitReason::NotAsked)
    }
}

impl Timing {
    /// Why a step with this timing was decided by the host.
    pub(super) fn reason_to_wait(self) -> WaitReason {
        match self {
            Self::Now(reason) => reason,
            Self::Deferred => WaitReason::NoSamples,
            Self::Follows => WaitReason::NotAsked,
        }
    }
}

/// What a rank wants of the step.
#[derive(Debug, Clone, Default)]
pub(crate) struct Intent {
    /// `None` for a rank that is joining, and for a reducer, whose caller applies the step.
    pub(crate) rates: Option<Rates>,
    /// It is out of data, and takes part only if another rank has some.
    pub(crate) joining: bool,
    pub(crate) timing: Timing,
    /// It wants the mean loss in the report.
    pub(crate) wants_loss: bool,
    /// It has a change to make to the averaged gradient.
    pub(super) changes: bool,
    pub(super) stop: bool,
    pub(super) signal: Option<i32>,
    pub(super) epochs: StartedEpochs,
}

impl Intent {
    pub(crate) fn to_step(rates: Option<Rates>) -> Self {
        Self { rates, ..Self::default() }
    }

    pub(crate) fn to_join() -> Self {
        Self { joining: true, ..Self::default() }
    }
}

/// This rank's micro-batches of a step.
#[derive(Debug, Default)]
pub(super) struct Tally {
    /// How many came with a sample count, and how many without.
    counted: usize,
    uncounted: usize,
    /// The sum of one over their counts.
    inverse_samples: f64,
    /// For each pass in turn, the parameters that got gradients, and how many each got.
    uses: Vec<(usize, u32)>,
    /// Why a pass's gradients are wrong.
    objection: Option<String>,
}

impl Tally {
    pub(super) fn note_loss(&mut self, count: Count) {
        match count {
            Count::Samples(samples) => {
                self.counted += 1;
                self.inverse_samples += 1.0 / samples as f64;
            }
            Count::Uncounted => self.uncounted += 1,
            Count::Empty => {}
        }
    }

    /// How many had samples.
    pub(super) fn micro_batches(&self) -> usize {
        self.counted + self.uncounted
    }

    pub(super) fn note_objection(&mut self, objection: Option<String>) {
        self.objection = self.objection.take().or(objection);
    }

    pub(super) fn has_gradient(&self, index: usize) -> bool {
        self.uses.iter().any(|(used, _)| *used == index)
    }

    pub(super) fn note_uses(&mut self, uses: Vec<(usize, u32)>) {
        self.uses.extend(uses);
    }
}

/// A rank, with its rates.
pub(super) type RatesOf = (usize, Rates);

/// What ranks know of a step, merged over one or more of them. A field that names a rank has the lowest one that it
/// applies to.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Facts {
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
    pub(super) objection: Option<(usize, String)>,
    /// A rank that changes the averaged gradient.
    pub(super) changer: Option<usize>,
    /// Sums over the micro-batches that have sample counts: their number, the inverses of their counts, and their
    /// squared norms.
    pub(super) micro_batches: usize,
    pub(super) inverse_samples: f64,
    pub(super) norms_sq: f64,
    /// Over the ranks that want the loss: its weighted sum, and the sum of the weights.
    pub(super) loss: (f64, f64),
    /// Under exact sums, each micro-batch's loss, squared norm and largest gradient.
    pub(super) terms: Option<Terms>,
    pub(super) pace: Option<Pace>,
    /// Whether a loader has dealt the step's micro-batches from a global batch.
    pub(super) has_global_batch: bool,
    /// If it deals them by speed, each rank's seconds for one.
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

impl Facts {
    pub(super) fn of_rank(
        rank: usize,
        intent: &Intent,
        tally: &Tally,
        catalog: &Catalog,
        plan: &Plan,
    ) -> Self {
        let mut uses = vec![0; catalog.len()];
        let mut order = Vec::new();
        for (index, count) in tally.uses.iter().copied() {
            if uses[index] == 0 && plan.order.is_none() {
                order.push(index);
            }
            uses[index] = uses[index].max(count);
        }
        let trainable = || catalog.with_role(Role::Trainable).map(|index| (index, uses[index]));
        Self {
            is_asked_for: !intent.joining,
            stop: intent.stop,
            signal: intent.signal,
            epochs: intent.epochs.clone(),
            rates: intent.rates.clone().map(|rates| (rank, rates)),
            other_rates: None,
            counts: (tally.counted > 0).then_some(rank),
            does_not_count: (tally.uncounted > 0).then_some(rank),
            non_finite: None,
            fingerprints: Vec::new(),
            objection: tally.objection.clone().map(|reason| (rank, reason)),
            changer: intent.changes.then_some(rank),
            micro_batches: tally.counted,
            inverse_samples: tally.inverse_samples,
            norms_sq: 0.0,
            loss: (0.0, 0.0),
            terms: None,
            pace: None,
            has_global_batch: false,
            seconds_each: Vec::new(),
            absent: trainable().filter(|(_, uses)| *uses == 0).map(|(index, _)| index).collect(),
            reused: trainable().filter(|(_, uses)| *uses > 1).collect(),
            is_overused: trainable().any(|(index, uses)| uses > plan.uses[index]),
            order,
        }
    }

    /// Adds the sum of the squared norms of `rank`'s gradients. Lower ranks come first.
    pub(super) fn note_norms(&mut self, rank: usize, norms_sq: f64) {
        self.non_finite = self.non_finite.or((!norms_sq.is_finite()).then_some(rank));
        self.norms_sq += norms_sq;
    }

    /// Under exact sums, replaces the sums that merging has made by ones that do not depend on the ranks.
    pub(super) fn add_up_terms(&mut self) {
        if let Some(terms) = &self.terms {
            self.loss.0 = terms::sum(&terms.losses);
            self.inverse_samples = terms::sum(&terms.inverse_samples);
            self.norms_sq = terms::sum(&terms.norms_sq);
        }
    }

    /// Which parameters had a gradient.
    pub(super) fn present(&self, catalog: &Catalog) -> Vec<bool> {
        let is_present = |index| catalog[index].role == Role::Trainable && !self.absent.contains(&index);
        (0..catalog.len()).map(is_present).collect()
    }

    /// The rank whose buffers all get. Under a global batch that is rank 0, which has micro-batch 0.
    pub(super) fn rank_with_buffers(&self) -> usize {
        self.first_rank_with_samples().filter(|_| !self.has_global_batch).unwrap_or(0)
    }

    pub(super) fn first_rank_with_samples(&self) -> Option<usize> {
        self.counts.into_iter().chain(self.does_not_count).min()
    }
}

impl Merge for Facts {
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
            objection: self.objection.or(later.objection),
            changer: self.changer.or(later.changer),
            micro_batches: self.micro_batches + later.micro_batches,
            inverse_samples: self.inverse_samples + later.inverse_samples,
            norms_sq: self.norms_sq + later.norms_sq,
            loss: self.loss.merge(later.loss),
            terms: self.terms.merge(later.terms),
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

    /// Random facts. The numbers are powers of two, so that their sums are exact.
    fn draw(rank: usize, catalog: &Catalog, plan: &Plan, rng: &mut ChaCha8Rng) -> Facts {
        let mut tally = Tally::default();
        for _ in 0..rng.random_range(0..3) {
            let samples = Count::Samples(1 << rng.random_range(0..4));
            tally.note_loss(if rng.random_bool(0.8) { samples } else { Count::Uncounted });
            tally.note_objection(rng.random_bool(0.2).then(|| rank.to_string()));
            tally.note_uses((0..3).map(|_| (rng.random_range(0..4), rng.random_range(1..5))).collect());
        }
        let rates =
            rng.random_bool(0.7).then(|| Rates::of(&f64::from(rng.random_range(1..4)).into(), catalog));
        let intent = Intent {
            rates,
            joining: rng.random(),
            changes: rng.random(),
            stop: rng.random(),
            signal: rng.random_bool(0.3).then_some(rank as i32),
            ..Intent::default()
        };
        let mut facts = Facts::of_rank(rank, &intent, &tally, catalog, plan);
        let [data, compute, waiting] = [(); 3].map(|()| f64::from(rng.random_range(0..4)));
        facts.pace = Some(Pace::of_rank(rank, crate::job::clock::Times { data, compute, waiting }));
        facts.note_norms(rank, [0.5, 2.0, f64::INFINITY][rng.random_range(0..3)]);
        facts
    }

    #[test]
    fn ranks_may_be_merged_in_any_grouping() {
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
