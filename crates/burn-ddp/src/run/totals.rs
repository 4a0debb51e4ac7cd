//! What the steps of this process add up to.

use burn_ddp_allreduce::Group;
use burn_ddp_optim::NoiseScale;

use super::advice::Diagnosis;
use crate::error::Result;
use crate::job::clock::Times;
use crate::job::{Assignment, Job};
use crate::step::{Entry, StepReport};

#[derive(Default)]
pub(super) struct Totals {
    samples: usize,
    seconds: f64,
    steps: usize,
    /// This rank's times, and the ranks' spread. The first step compiles kernels, so it counts only while
    /// there is no other.
    own: Times,
    spread: f64,
    /// This rank's micro-batches in the same steps.
    micro_batches: usize,
    assignment: Assignment,
    /// The newest estimate, with the batch sizes of a full step.
    pub(super) noise: Option<NoiseScale>,
    previous_samples: Option<usize>,
}

impl Totals {
    pub(super) fn add(&mut self, entries: &[Entry]) {
        for Entry { report, pace, own, .. } in entries {
            if self.steps == 1 {
                self.own = Times::default();
                self.spread = 0.0;
                self.micro_batches = 0;
            }
            self.steps += 1;
            self.samples += report.samples.unwrap_or(0);
            self.seconds += pace.mean().total();
            self.own = self.own + own.times;
            self.spread += pace.spread();
            self.micro_batches += own.micro_batches;
            self.assignment = own.assignment;
            self.note_noise(report);
        }
    }

    fn note_noise(&mut self, report: &StepReport) {
        let is_short = report.samples < self.previous_samples;
        self.previous_samples = report.samples;
        let Some(newest) = report.noise else { return };
        match &mut self.noise {
            // Noise can drown the gradient for a few steps, and then the last estimate stands.
            Some(_) if newest.noise_scale.is_none() => {}
            // Most runs end on an epoch's remainder, whose small batches would overstate how many ranks pay.
            Some(kept) if is_short => {
                (kept.noise_scale, kept.is_settled) = (newest.noise_scale, newest.is_settled)
            }
            kept => *kept = Some(newest),
        }
    }

    /// `None` if the steps' losses came without counts.
    pub(super) fn samples_per_second(&self) -> Option<f64> {
        (self.samples > 0 || self.steps == 0)
            .then(|| self.samples as f64 / self.seconds.max(f64::MIN_POSITIVE))
    }

    /// `None` before the first step, and on other ranks than 0. Collective.
    pub(super) fn diagnose(&self, group: &Group, has_plain_copies: bool) -> Result<Option<Diagnosis>> {
        let share = 1.0 / self.steps.saturating_sub(1).max(1) as f64;
        let own = (self.own * share, self.micro_batches as f64 * share, group.machine());
        let all = Job::of(group).exchange("a run's times")?.gather(&own)?;
        let spans_machines = all.iter().any(|(.., machine)| *machine != group.machine());
        Ok((self.steps > 0 && group.rank() == 0).then_some(Diagnosis {
            ranks: all.iter().map(|(times, ..)| *times).collect(),
            micro_batches: all.iter().map(|(_, micro_batches, _)| *micro_batches).collect(),
            assignment: self.assignment,
            could_compress: has_plain_copies && spans_machines,
            spread: self.spread * share,
            noise: self.noise,
        }))
    }
}

#[cfg(test)]
mod tests {
    use burn_ddp_optim::NoiseMeter;

    use super::*;

    /// What is kept after steps of four micro-batches, each given as its samples and its true noise scale.
    fn noise_after(steps: &[(usize, f64)]) -> NoiseScale {
        let mut totals = Totals::default();
        for &(samples, scale) in steps {
            let at = |batch: usize| (batch as f64, 1.0 + scale / batch as f64);
            let noise = NoiseMeter::new(0.0).observe(at(samples / 4), at(samples));
            let report = StepReport { samples: Some(samples), noise: Some(noise), ..StepReport::default() };
            totals.note_noise(&report);
        }
        totals.noise.unwrap()
    }

    #[test]
    fn a_short_last_step_gives_its_estimate_but_not_its_batch_sizes() {
        let noise = noise_after(&[(64, 100.0), (8, 200.0)]);
        assert!((noise.noise_scale.unwrap() - 200.0).abs() < 1e-9);
        assert!((noise.efficiency().unwrap() - 200.0 / 264.0).abs() < 1e-9);
        assert_eq!(noise.largest_useful_world_size(), Some(200 / 16));
    }

    #[test]
    fn a_batch_that_stays_smaller_becomes_the_full_one() {
        let noise = noise_after(&[(64, 100.0), (32, 100.0), (32, 100.0)]);
        assert_eq!(noise.largest_useful_world_size(), Some(100 / 8));
    }
}
