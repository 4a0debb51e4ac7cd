//! The run's iterator, which ends the loop and shows the run where each of its turns ends.

use std::sync::atomic::Ordering::Relaxed;

use burn_ddp_launch::internal::lock;

use super::Run;
use crate::checkpoint::SharedBoundary;
use crate::job::Job;
use crate::job::clock::{self, Activity};
use crate::step;

/// Counts an iterator as being at work.
struct Iterating(SharedBoundary, Job);

impl Drop for Iterating {
    fn drop(&mut self) {
        lock(&self.0).close_iterator();
        step::leave_tail(&self.1);
    }
}

impl<'e> Run<'e> {
    /// The items of `batches` until the run is over. The time that they take counts as data.
    ///
    /// A checkpoint has all that the loop did before it asked for the next item, and the values that it has
    /// [logged](Self::log) by then are on the line of the step before.
    pub fn batches<I: IntoIterator>(&self, batches: I) -> impl Iterator<Item = I::Item> + use<'e, I> {
        let mut batches = batches.into_iter();
        let job = Job::of(&self.group);
        let is_over = self.is_over.clone();
        let extras = self.extras.clone();
        let boundary = self.boundary.clone();
        let epochs = self.config.epochs;
        lock(&boundary).open_iterator();
        let mut iterating = Some(Iterating(boundary.clone(), job.clone()));
        std::iter::from_fn(move || {
            let is_training = !job.usage().is_evaluating;
            if is_training {
                lock(&boundary).assume(&extras);
                step::leave_tail(&job);
            }
            let (least, most) = batches.size_hint();
            let take = || clock::during(&job.group, Activity::Data, || batches.next());
            let mut next = (!is_over.load(Relaxed)).then(take).flatten();
            let mut shared = lock(&boundary);
            if is_training && next.is_some() {
                shared.follow_break(&extras);
                if shared.epoch_after_break().zip(epochs).is_some_and(|(epoch, epochs)| epoch >= epochs) {
                    is_over.store(true, Relaxed);
                    next = None;
                }
            }
            let is_over = is_over.load(Relaxed);
            // A loop over one epoch's batches may go on to evaluate that epoch.
            let has_more = least > 0 || (most != Some(0) && !shared.may_end_epoch());
            if is_training && (next.is_some() || (is_over && has_more)) {
                shared.reach();
            }
            shared.is_loop_done |= is_training && is_over;
            shared.asks_in_vain += u64::from(is_training && is_over);
            drop(shared);
            if next.is_none() {
                iterating.take();
            }
            next
        })
    }
}
