//! From an averaged gradient to new weights, in an order that lets the survivors of a fault save.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::tensor::Device;
use burn_ddp_launch::internal::lock;

use super::Core;
use super::deferred::Secured;
use super::step::{Committed, Guarded};
use crate::error::Result;
use crate::params::State;
use crate::params::buffers::Snapshot;
use crate::update::{Gradients, Rates};
use crate::{DdpError, StepReport};

/// How far this rank's update has come.
enum Update {
    Complete,
    /// This rank's own elements are updated, but the gather after that failed.
    GatherFailed(DdpError),
    /// The weights are those of no step. A broken collective on a GPU may have given no error yet.
    Unsound(Result<()>),
}

impl<M: Module> Core<M> {
    pub(super) fn update(
        &mut self,
        lr: Option<&ModuleLearningRate>,
        (report, mut gradients): Committed,
        is_secured: bool,
    ) -> Result<StepReport> {
        if let Some(gradients) = &mut gradients {
            self.driver.finish_verdict(gradients, is_secured)?;
        }
        let earlier_mark = self.begin_change();
        let update =
            gradients.map_or(Update::Complete, |gradients| self.run_optimizer(lr, gradients, is_secured));
        if is_secured && !matches!(update, Update::Unsound(_)) {
            match self.driver.is_unconfirmed() {
                true => self.secured = Some(Secured { earlier_mark }),
                false => self.mark_this_step(),
            }
        }
        match update {
            Update::Complete => {}
            Update::GatherFailed(error) if is_secured && self.holds_back(&error, true) => return Ok(report),
            Update::GatherFailed(error) => return Err(error),
            Update::Unsound(outcome) => outcome?,
        }
        self.stopping = report.stop.then_some(report);
        match self.driver.check_drift(self.model.get(), report.step) {
            Err(error) if !(is_secured && self.holds_back(&error, false)) => Err(error),
            _ => Ok(report),
        }
    }

    fn run_optimizer(
        &mut self,
        lr: Option<&ModuleLearningRate>,
        mut gradients: Gradients,
        is_secured: bool,
    ) -> Update {
        let plan = gradients.plan.clone();
        let catalog = &self.driver.layout().catalog;
        // A rank that joins takes the other ranks' rates, because nothing has checked its own.
        let own =
            lr.filter(|lr| gradients.rates.as_ref().is_none_or(|rates| *rates == Rates::of(lr, catalog)));
        let others = || gradients.rates.as_ref().expect("a rank has given rates").for_model(catalog);
        let lr = &own.map_or_else(others, Clone::clone);
        // A GPU's collective can still break after its wait.
        let is_in_doubt = is_secured && catalog.device != Device::flex();
        let comm = self.driver.comm();
        let mut updated = 0;
        let mut has_received = false;
        self.weights.keep_own_copy(is_in_doubt);
        let outcome = comm.traced("optimizer", || {
            self.weights.update(&mut self.model, &self.skeleton, &plan.buckets, |bucket, weights| {
                self.updater.update(bucket, lr, weights, &mut gradients);
                if comm.has_copies() && self.updater.has_one_owner(bucket) {
                    let flat = comm.first_copy(weights.take_flat(bucket))?;
                    weights.put_flat(bucket, flat);
                    has_received = true;
                }
                updated += 1;
                Ok(())
            })
        });
        let is_sound =
            !(is_in_doubt && has_received) || (catalog.device.sync().is_ok() && comm.check().is_ok());
        let is_complete = updated == plan.buckets.len();
        if is_complete && !self.driver.is_unconfirmed() {
            self.count_update(&gradients.present);
        }
        match outcome {
            _ if !(is_complete && is_sound) => Update::Unsound(outcome),
            Ok(()) => Update::Complete,
            Err(error) => Update::GatherFailed(error),
        }
    }

    /// Tells the guard that the tensors are those of the step that it has agreed on.
    pub(super) fn mark_this_step(&self) {
        self.mark(Some(self.bare_state(Snapshot::default())));
    }

    /// The tensors are about to change. It gives the guard's mark of them.
    pub(super) fn begin_change(&self) -> Option<State> {
        self.note_change();
        self.mark(None)
    }

    /// [`Guard::mark`](crate::checkpoint::Guard::mark).
    pub(super) fn mark(&self, state: Option<State>) -> Option<State> {
        self.guarded.as_ref().and_then(|Guarded { guard, position }| lock(guard).mark(*position, state))
    }
}

impl<M: Module> Drop for Core<M> {
    fn drop(&mut self) {
        if self.secured.is_some() && self.group().check().is_err() {
            // The error can only be the fault, or come after it.
            let _ = self.wait_for_deferred();
        }
        let Some(Guarded { guard, position }) = self.guarded.take() else { return };
        lock(&guard).save_on_drop(position, |mark, has_tensors| self.complete(mark, has_tensors));
    }
}
