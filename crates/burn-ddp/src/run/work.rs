//! How far a run has come if its batch grows. Its later steps then take longer.

use super::RunConfig;
use crate::checkpoint::Extras;
use crate::extra::ComingSteps;

/// The name of the metric that has each step's size.
pub(super) const GROWN_BATCH: &str = "global_batch";
/// The end of a longer run is not worked out.
const MOST_STEPS: u64 = 1 << 24;

/// What is left of a run as it starts or resumes, in steps of the batch's first size.
pub(super) struct Work {
    coming: ComingSteps,
    step: u64,
    done: u64,
    pub(super) total: u64,
}

impl Work {
    /// `None` if the batch does not grow. Otherwise also the steps that are left after `step`, if the end is known.
    pub(super) fn left(config: &RunConfig, extras: &Extras, step: u64) -> Option<(Self, Option<u64>)> {
        let until_last_epoch =
            config.epochs.zip(extras.data_position()).and_then(|(epochs, at)| at.steps_until(epochs));
        let most_steps = config.max_steps.map(|most| most.saturating_sub(step));
        let mut work = Self { coming: extras.coming_steps()?, step, done: 0, total: 0 };
        if until_last_epoch.or(most_steps).is_none() {
            return Some((work, None));
        }
        for (steps, multiple) in (0..MOST_STEPS).zip(extras.coming_steps()?) {
            if most_steps == Some(steps) || until_last_epoch.is_some_and(|end| work.total >= end) {
                return Some((work, Some(steps)));
            }
            work.total += multiple as u64;
        }
        Some((work, None))
    }

    /// What has been done of it after `step`.
    pub(super) fn done_after(&mut self, step: u64) -> u64 {
        let steps = step.saturating_sub(std::mem::replace(&mut self.step, step));
        self.done += self.coming.by_ref().take(steps as usize).sum::<usize>() as u64;
        self.done
    }
}
