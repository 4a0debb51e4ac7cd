//! From an averaged gradient to new weights, in an order that lets the survivors of a fault save.

use std::sync::{Arc, Mutex};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::tensor::Device;
use burn_ddp_launch::internal::lock;

use super::{AnyReplica, Replica};
use crate::StepReport;
use crate::checkpoint::{Guard, Share};
use crate::error::Result;
use crate::params::State;
use crate::params::buffers::Snapshot;
use crate::step::Averaged;
use crate::update::{Gradients, Rates};

/// A run's guard, and the replica's position in the run.
#[derive(Clone)]
pub(crate) struct Guarded {
    pub(crate) guard: Arc<Mutex<Guard>>,
    pub(crate) position: usize,
}

/// A step that counts, and its gradients unless it is skipped.
pub(crate) type Committed = (StepReport, Option<Gradients>);

/// Ends a step that these replicas take together.
pub(super) fn apply(
    replicas: &mut [&mut dyn AnyReplica],
    rates: &[ModuleLearningRate],
    averaged: Vec<Averaged>,
) -> Result<Vec<StepReport>> {
    let commit = |(replica, averaged): (&mut &mut dyn AnyReplica, _)| {
        let (model, driver) = replica.member();
        driver.commit(model, averaged)
    };
    let committed = replicas.iter_mut().zip(averaged).map(commit).collect::<Result<Vec<_>>>()?;
    let is_secured = secure(replicas)?;
    // One's error, such as drift, must not leave another halfway through its step.
    let each = replicas.iter_mut().zip(rates).zip(committed);
    let outcomes: Vec<_> =
        each.map(|((replica, lr), committed)| replica.update(lr, committed, is_secured)).collect();
    outcomes.into_iter().collect()
}

fn secure(replicas: &[&mut dyn AnyReplica]) -> Result<bool> {
    let mut members: Vec<_> =
        replicas.iter().filter_map(|replica| Some((replica.guarded()?, replica.driver()))).collect();
    members.sort_by_key(|(guarded, _)| guarded.position);
    let Some((Guarded { guard, .. }, first)) = members.first().copied() else { return Ok(false) };
    let of_this_run = members.iter().filter(|(guarded, _)| Arc::ptr_eq(&guarded.guard, guard));
    let buffers: Vec<_> = of_this_run.map(|(_, driver)| driver.buffers()).collect();
    let is_secured = lock(guard).secure(first.steps(), &buffers)?;
    Ok(is_secured && buffers.len() == members.len())
}

impl<M: Module> Replica<M> {
    pub(super) fn apply(&mut self, lr: ModuleLearningRate, averaged: Averaged) -> Result<StepReport> {
        Ok(apply(&mut [self], &[lr], vec![averaged])?[0])
    }

    pub(super) fn update(
        &mut self,
        lr: &ModuleLearningRate,
        (report, gradients): Committed,
        is_secured: bool,
    ) -> Result<StepReport> {
        self.mark(None);
        let (is_whole, outcome) = match gradients {
            Some(gradients) => self.run_optimizer(lr, gradients, is_secured),
            None => (true, Ok(())),
        };
        if is_secured && is_whole {
            self.mark(Some(self.bare_state(Snapshot::default())));
        }
        outcome?;
        self.stopping = report.stop.then_some(report);
        self.driver.check_drift(self.model.get(), report.step)?;
        Ok(report)
    }

    /// It says whether this rank's own elements were all updated, which they can be though a gather fails.
    fn run_optimizer(
        &mut self,
        lr: &ModuleLearningRate,
        mut gradients: Gradients,
        is_secured: bool,
    ) -> (bool, Result<()>) {
        let (plan, catalog) = (gradients.plan.clone(), &self.driver.layout().catalog);
        // A rank that joins has had its rates compared with no one's.
        let others = gradients.rates.take().filter(|rates| *rates != Rates::of(lr, catalog));
        let lr = &others.map_or_else(|| lr.clone(), |rates| rates.for_model(catalog));
        // A GPU's collective can still break after its wait.
        let is_in_doubt = is_secured && catalog.device != Device::flex();
        let (comm, mut updated, mut has_received) = (self.driver.comm(), 0, false);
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
        (is_complete && is_sound, outcome)
    }

    /// Whether the coming step is guarded.
    pub(super) fn is_armed(&self) -> bool {
        self.guarded.as_ref().is_some_and(|guarded| lock(&guarded.guard).is_armed())
    }

    /// [`Guard::mark`].
    pub(super) fn mark(&self, state: Option<State>) -> Option<State> {
        self.guarded.as_ref().and_then(|Guarded { guard, position }| lock(guard).mark(*position, state))
    }
}

impl<M: Module> Drop for Replica<M> {
    fn drop(&mut self) {
        let Some(Guarded { guard, position }) = self.guarded.take() else { return };
        lock(&guard).take_leave(position, |mark, has_tensors| {
            let state = if has_tensors { self.with_tensors(mark)? } else { mark };
            Ok(Share { state, layout: self.layout().clone(), precision: self.driver.config().precision })
        });
    }
}
