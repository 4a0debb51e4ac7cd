//! One pass while backward runs: it takes each gradient, and lets each bucket go when it is full.

use burn_ddp_allreduce::GroupError;
use burn_ddp_kernels::AnyTensor;

use super::accumulator::Weighting;
use super::open::OpenStep;
use super::readiness::Readiness;
use crate::autodiff::tap::Sink;

/// Where a pass's buckets go.
pub(super) trait Outlet: Send + 'static {
    /// Takes a bucket whose waiting gradients have this `weight`.
    fn take(&mut self, step: &mut OpenStep, bucket: usize, weight: f64) -> Result<(), GroupError>;

    /// Whether it takes buckets while backward is at this point.
    fn is_open(&self) -> bool {
        true
    }

    /// Whether a bucket that it has taken needs less memory than its gradients did.
    fn frees_gradients(&self) -> bool {
        false
    }
}

/// Keeps the buckets on this rank.
pub(super) struct Hold;

impl Outlet for Hold {
    fn take(&mut self, step: &mut OpenStep, bucket: usize, weight: f64) -> Result<(), GroupError> {
        step.gradients.hold(bucket, Weighting { weight, over: step.held_over });
        Ok(())
    }
}

pub(super) struct Backward<O> {
    step: OpenStep,
    outlet: O,
    readiness: Readiness,
    weight: f64,
    overlaps: bool,
    /// Backward cannot be told to stop, so an error waits here until it ends.
    outcome: Result<(), GroupError>,
}

/// A backward pass that has ended. Each of its buckets has been handed to the outlet once.
pub(super) struct Ended<O> {
    pub(super) step: OpenStep,
    pub(super) outlet: O,
    pub(super) weight: f64,
    /// The buckets that left while a gradient was still to come.
    pub(super) overlapped: usize,
}

impl<O: Outlet> Sink for Backward<O> {
    fn arrive(&mut self, index: usize, gradient: AnyTensor) {
        if self.outcome.is_err() || !self.readiness.arrive(index) {
            return;
        }
        self.step.gradients.add(index, gradient, self.weight);
        while self.overlaps
            && self.outcome.is_ok()
            && self.outlet.is_open()
            && let Some(bucket) = self.readiness.next_if_ready()
        {
            self.outcome = self.outlet.take(&mut self.step, bucket, self.weight);
        }
    }
}

impl<O: Outlet> Backward<O> {
    pub(super) fn new(step: OpenStep, outlet: O, weight: f64, overlaps: bool) -> Self {
        let readiness = Readiness::new(step.plan.clone(), outlet.frees_gradients());
        Self { readiness, step, outlet, weight, overlaps, outcome: Ok(()) }
    }

    /// Hands the remaining buckets to the outlet.
    pub(super) fn end(self) -> Result<Ended<O>, GroupError> {
        let Self { mut step, mut outlet, mut readiness, weight, outcome, .. } = self;
        outcome?;
        step.gradients.end_pass();
        while let Some(bucket) = readiness.next_as_it_is() {
            outlet.take(&mut step, bucket, weight)?;
        }
        let arrivals = readiness.into_arrivals();
        step.tally.note_uses(arrivals.uses);
        Ok(Ended { step, outlet, weight, overlapped: arrivals.overlapped })
    }
}

impl Ended<Hold> {
    /// Adds the gradients that came after their buckets had left.
    pub(super) fn close(self) -> OpenStep {
        let Self { mut step, weight, .. } = self;
        for bucket in step.gradients.unpacked() {
            step.gradients.hold(bucket, Weighting { weight, over: step.held_over });
        }
        step
    }
}
