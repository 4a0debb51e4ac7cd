//! How far a run has come if its batch grows. Its later steps then take longer.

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
    /// Also gives the real steps that are left after `step`, if `base_steps` are.
    pub(super) fn new(extras: &Extras, step: u64, base_steps: Option<u64>) -> (Option<Self>, Option<u64>) {
        let (Some(coming), Some(walked), Some(end)) =
            (extras.coming_steps(), extras.coming_steps(), base_steps)
        else {
            return (None, base_steps);
        };
        let mut total = 0;
        for (steps, multiple) in (0..MOST_STEPS).zip(walked) {
            if total >= end {
                return (Some(Self { coming, step, done: 0, total }), Some(steps));
            }
            total += multiple as u64;
        }
        (None, None)
    }

    /// What has been done of it after `step`.
    pub(super) fn done_after(&mut self, step: u64) -> u64 {
        let steps = step.saturating_sub(std::mem::replace(&mut self.step, step));
        self.done += self.coming.by_ref().take(steps as usize).sum::<usize>() as u64;
        self.done
    }
}
