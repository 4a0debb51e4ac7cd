//! What the steps of this process add up to.

use burn_ddp_allreduce::Group;
use burn_ddp_optim::NoiseScale;

use super::advice::Diagnosis;
use crate::clock::Times;
use crate::comm::serve_pending_gathers;
use crate::error::Result;
use crate::step::Entry;

#[derive(Default)]
pub(super) struct Totals {
    samples: usize,
    seconds: f64,
    steps: usize,
    /// This rank's times, and the ranks' spread. The first step compiles kernels, so it counts only while
    /// there is no other.
    own: Times,
    spread: f64,
    pub(super) noise: Option<NoiseScale>,
}

impl Totals {
    pub(super) fn add(&mut self, entries: &[Entry]) {
        for Entry { report, pace, times, .. } in entries {
            if self.steps == 1 {
                (self.own, self.spread) = (Times::default(), 0.0);
            }
            self.steps += 1;
            self.samples += report.samples.unwrap_or(0);
            self.seconds += pace.mean().total();
            self.own = self.own.plus(*times);
            self.spread += pace.spread();
            // Noise can drown the gradient for a few steps, and then the last estimate stands.
            self.noise =
                report.noise.filter(|noise| noise.noise_scale.is_some()).or(self.noise).or(report.noise);
        }
    }

    /// `None` if the steps' losses came without counts.
    pub(super) fn samples_per_second(&self) -> Option<f64> {
        (self.samples > 0 || self.steps == 0)
            .then(|| self.samples as f64 / self.seconds.max(f64::MIN_POSITIVE))
    }

    /// `None` before the first step, and on other ranks than 0. Collective.
    pub(super) fn diagnose(&self, group: &Group) -> Result<Option<Diagnosis>> {
        let share = 1.0 / self.steps.saturating_sub(1).max(1) as f64;
        serve_pending_gathers(group)?;
        let ranks = group.gather_on_first("a run's times", &self.own.times(share))?;
        Ok((self.steps > 0 && group.rank() == 0).then_some(Diagnosis {
            ranks,
            spread: self.spread * share,
            noise: self.noise,
        }))
    }
}
