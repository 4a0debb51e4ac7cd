//! Decides what becomes of a step. Every rank decides from the same messages, and so alike.

use burn::tensor::Tensor;
use burn_ddp_allreduce::internal::even_cuts;
use burn_ddp_optim::clip_factor;
use burn_ddp_support::pack::SquaredNorm;
use burn_ddp_support::{AnyTensor, lock};

use super::messages::Summary;
use super::{Averager, Bucket, Intent};
use crate::column::Column;
use crate::error::Result;
use crate::model::Role;
use crate::{DdpError, NonFinite, StepReport};

/// What every rank said in a step's last round.
pub(super) struct Round {
    pub(super) intents: Vec<Intent>,
    pub(super) summaries: Vec<Summary>,
}

/// A step's gradient, over the elements that this rank owns.
pub(crate) struct Averaged {
    pub(crate) buckets: Vec<Bucket>,
    pub(crate) gradients: Column,
    /// Which parameters had a gradient on any rank. None do in a skipped step.
    pub(crate) present: Vec<bool>,
    /// What clipping multiplies the gradients by. It is not applied yet.
    pub(crate) scale: f64,
    pub(crate) report: StepReport,
}

impl Averaged {
    /// Removes the bucket's clipped gradients, without those that no rank had.
    pub(crate) fn take_parts(&mut self, bucket: &Bucket) -> Vec<(usize, AnyTensor)> {
        if self.scale != 1.0 {
            let clipped = self.gradients.take_flat(bucket).mul_scalar(self.scale);
            self.gradients.put_flat(bucket, clipped);
        }
        let mut parts = self.gradients.take_parts(bucket);
        parts.retain(|(index, _)| self.present[*index]);
        parts
    }
}

impl Averager {
    pub(super) fn judge(&mut self, Round { intents, summaries }: Round) -> Result<Option<Averaged>> {
        let (tally, flats) = lock(&self.buckets).finish();
        let signalled = intents.iter().any(|intent| intent.signalled);
        let stop = signalled || intents.iter().any(|intent| intent.stop);
        if tally.sent == 0.0 && intents.iter().all(|intent| intent.joining) {
            self.stop_requested = stop;
            return Ok(None);
        }
        if std::mem::replace(&mut self.signal_reported, signalled) {
            return Err(DdpError::Interrupted);
        }
        let mut present = self.presence(&summaries);
        self.check(&intents, &summaries, tally.sent > 0.0 && !present.contains(&true))?;
        let step = self.progress.step + 1;
        let poisoned = summaries.iter().position(|summary| !summary.norms_sq.is_finite());
        let poisoned = poisoned.filter(|_| self.config.non_finite != NonFinite::Ignore);
        if let (Some(rank), NonFinite::Stop) = (poisoned, self.config.non_finite) {
            return Err(DdpError::NonFinite { rank, step });
        }

        let skipped = poisoned.is_some() || tally.sent == 0.0;
        let mut report =
            StepReport { step, skipped, stop, overlapped_buckets: tally.overlapped, ..Default::default() };
        if skipped {
            present.fill(false);
        } else if self.config.max_grad_norm.is_some() || self.config.noise_scale {
            let norm_sq = self.global_norm_sq(&flats)?;
            report.grad_norm = Some(norm_sq.sqrt());
            if self.config.noise_scale && summaries.iter().all(|summary| summary.overused.is_empty()) {
                // A micro-batch's squared norm is linear in one over its size, so the mean norm
                // belongs to the harmonic mean of the sizes.
                let sum = |value: fn(&Summary) -> f64| summaries.iter().map(value).sum::<f64>();
                let count = sum(|summary| summary.counted as f64);
                let size =
                    if count == 1.0 { tally.sent } else { count / sum(|summary| summary.inverse_weights) };
                let local = (size, sum(|summary| summary.norms_sq) / count);
                report.noise = Some(self.progress.noise.observe(local, (tally.sent, norm_sq)));
            }
        }
        let scale =
            report.grad_norm.zip(self.config.max_grad_norm).map_or(1.0, |(norm, max)| clip_factor(norm, max));

        let mut gradients = Column::new(&self.layout);
        self.plan().buckets.iter().zip(flats).for_each(|(bucket, flat)| gradients.put_flat(bucket, flat));
        self.learn(&summaries, &mut gradients);
        self.progress.step = step;
        Ok(Some(Averaged { buckets: self.plan().buckets, gradients, present, scale, report }))
    }

    fn presence(&self, summaries: &[Summary]) -> Vec<bool> {
        let catalog = &self.layout.catalog;
        let mut absences = vec![0; catalog.len()];
        summaries.iter().flat_map(|summary| &summary.absent).for_each(|index| absences[*index] += 1);
        let present =
            |index: usize| catalog[index].role == Role::Trainable && absences[index] < summaries.len();
        (0..catalog.len()).map(present).collect()
    }

    fn check(&self, intents: &[Intent], summaries: &[Summary], disconnected: bool) -> Result<()> {
        let refuse = |reason: String| Err(DdpError::Step(reason));
        let rates: Vec<_> =
            intents.iter().enumerate().filter_map(|(rank, intent)| Some((rank, intent.lr?))).collect();
        for (rank, lr) in &rates {
            if !(lr.is_finite() && *lr >= 0.0) {
                return refuse(format!("the learning rate is {lr} on rank {rank}"));
            }
            if let Some((first, theirs)) = rates.first().filter(|first| first.1 != *lr) {
                return refuse(format!(
                    "the learning rate is {lr} on rank {rank}, but {theirs} on rank {first}"
                ));
            }
        }
        if let Some(rank) = summaries.iter().position(|summary| summary.uncounted > 0) {
            let needs = |who| {
                refuse(format!(
                    "rank {rank} gave a loss with no sample count, but {who}: pass `(loss, samples)`"
                ))
            };
            if let Some(other) = summaries.iter().position(|summary| summary.counted > 0) {
                return needs(format!("rank {other} gave one with a count in the same step"));
            }
            if self.config.noise_scale {
                return needs("the noise meter needs it".into());
            }
        }
        if disconnected {
            return refuse("no loss of this step depends on the current weights: is it from a clone of the model made before the last step?".into());
        }
        Ok(())
    }

    /// Each rank measures a share, so the work divides and all get the same bits.
    fn global_norm_sq(&self, flats: &[Tensor<1>]) -> Result<f64> {
        let share = |flat: &Tensor<1>| {
            let (cuts, rank) = (even_cuts(flat.dims()[0], self.group.world_size()), self.group.rank());
            let share = if self.layout.is_divided() {
                flat.clone()
            } else {
                AnyTensor::section(flat, cuts[rank]..cuts[rank + 1])
            };
            (SquaredNorm::of(share.into()), 1.0)
        };
        let own = SquaredNorm::total(flats.iter().map(share)).map_err(|error| self.group.abort(error))?;
        Ok(self.group.exchange_as("gradient norm", &own)?.iter().sum())
    }

    /// The order is learned from the first gradients, and so before any optimizer state exists.
    fn learn(&mut self, summaries: &[Summary], gradients: &mut Column) {
        let mut buckets = lock(&self.buckets);
        for (index, uses) in summaries.iter().flat_map(|summary| &summary.overused) {
            buckets.plan.uses[*index] = buckets.plan.uses[*index].max(*uses);
        }
        let order: Vec<_> = summaries.iter().flat_map(|summary| &summary.order).copied().collect();
        if !order.is_empty() {
            let uses = buckets.plan.uses.clone();
            drop(buckets);
            gradients.loosen();
            self.replan(Some(order), uses);
        }
    }
}
