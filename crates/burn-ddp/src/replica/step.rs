//! The step, from top to bottom. Every way to take one calls [`step`].

use std::sync::{Arc, Mutex};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn_ddp_launch::internal::lock;

use crate::checkpoint::{Call, Guard};
use crate::error::Result;
use crate::params::Role;
use crate::step::mode::{self, Conditions};
use crate::step::together::{self, Member};
use crate::step::{Driver, Intent, Timing};
use crate::update::{Change, Gradients, Rates};
use crate::{DdpError, MicroBatch, StepMode, StepReport};

/// What takes part in a step: a replica whose last step is confirmed, or a reducer with the caller's model.
pub(crate) trait Stepper {
    fn driver(&self) -> &Driver;

    /// Its model and its driver.
    fn member(&mut self) -> Member<'_>;

    /// Whether its last step said to stop.
    fn is_stopping(&self) -> bool;

    fn has_fused_optimizer(&self) -> bool;

    fn guarded(&self) -> Option<&Guarded>;

    /// Comes before each micro-batch.
    fn note_call(&self, _call: Call) {}

    /// The step has failed before its update.
    fn note_failure(&self, _error: &DdpError) {}

    /// Applies a step that counts. If `is_secured`, the result may be saved after a fault.
    fn update(
        &mut self,
        lr: Option<&ModuleLearningRate>,
        committed: Committed,
        is_secured: bool,
    ) -> Result<StepReport>;
}

/// A run's guard, and the replica's position in the run.
#[derive(Clone)]
pub(crate) struct Guarded {
    pub(crate) guard: Arc<Mutex<Guard>>,
    pub(crate) position: usize,
}

/// A step that counts, and its gradients unless it is skipped.
pub(crate) type Committed = (StepReport, Option<Gradients>);

/// What the program has asked for. Rates are in the order of the steppers, and a reducer has none.
pub(crate) enum Request<'a> {
    /// A step that reports at once. The [`Change`] may alter the averaged gradient.
    Step(Vec<ModuleLearningRate>, Option<Change<'a>>),
    /// A step that the device decides, if it can.
    Deferred(ModuleLearningRate),
    /// This rank is out of data. It takes a step, and asks for its rates, only if another rank has some.
    Join(Box<dyn FnOnce() -> Vec<ModuleLearningRate> + 'a>),
}

/// Takes one step, and gives each stepper's report. There are none if all ranks were joining. Collective.
pub(crate) fn step<S: Stepper + ?Sized>(
    steppers: &mut [&mut S],
    micro_batch: MicroBatch,
    request: Request,
) -> Result<Vec<StepReport>> {
    if matches!(request, Request::Join(_)) && steppers.iter().any(|stepper| stepper.is_stopping()) {
        return Ok(Vec::new());
    }

    let call = if matches!(request, Request::Join(_)) { Call::Join } else { Call::Train };
    steppers.iter().for_each(|stepper| stepper.note_call(call));

    // 1. Choose the mode.
    let mut intents: Vec<_> =
        (0..steppers.len()).map(|position| intent(steppers, position, &request)).collect();
    let (rates, change): (Box<dyn FnOnce() -> _>, _) = match request {
        Request::Step(rates, change) => (Box::new(|| rates), change),
        Request::Deferred(rate) => (Box::new(|| vec![rate]), None),
        Request::Join(rates) => (rates, None),
    };

    // 2. Run backward, average the gradients over all ranks, and decide to update, skip or fail.
    let leader = leader(steppers);
    intents.swap(0, leader);
    let averaged = together::average(&mut members(steppers, leader), micro_batch, intents, change);
    let mut averaged =
        averaged.inspect_err(|error| steppers.iter().for_each(|stepper| stepper.note_failure(error)))?;
    if averaged.is_empty() {
        return Ok(Vec::new());
    }
    if call == Call::Join {
        steppers.iter().for_each(|stepper| stepper.note_call(Call::Train));
    }
    averaged.swap(0, leader);
    let rates = rates();

    // 3. Count the step.
    let mut committed = Vec::new();
    for (stepper, averaged) in steppers.iter_mut().zip(averaged) {
        let (model, driver) = stepper.member();
        committed.push(driver.commit(model, averaged)?);
    }

    // 4. Leave with a peer what would be lost with this rank.
    let is_secured = secure(steppers)?;

    // 5. Update. An error in one stepper, such as drift, must not leave another halfway through its step.
    let mut reports = Vec::new();
    for (position, committed) in committed.into_iter().enumerate() {
        reports.push(steppers[position].update(rates.get(position), committed, is_secured));
    }
    reports.into_iter().collect()
}

/// Runs backward for a micro-batch that is not the step's last.
pub(crate) fn accumulate<S: Stepper + ?Sized>(
    steppers: &mut [&mut S],
    micro_batch: MicroBatch,
) -> Result<()> {
    steppers.iter().for_each(|stepper| stepper.note_call(Call::Train));
    let leader = leader(steppers);
    together::accumulate(&mut members(steppers, leader), micro_batch)
}

/// What the stepper at `position` tells the other ranks that it wants.
fn intent<S: Stepper + ?Sized>(steppers: &[&mut S], position: usize, request: &Request) -> Intent {
    let stepper = &steppers[position];
    let to_step =
        |lr: Option<_>| Intent::to_step(lr.map(|lr| Rates::of(lr, &stepper.driver().layout().catalog)));
    let (mut intent, is_asked_to_defer) = match request {
        Request::Step(rates, _) => (to_step(rates.get(position)), false),
        Request::Deferred(rate) => (to_step(Some(rate)), true),
        // The ranks that have data may defer, unless they step several replicas.
        Request::Join(_) => (Intent::to_join(), steppers.len() == 1),
    };
    let mode = mode::choose(Conditions {
        is_asked_to_defer,
        has_burn_optimizer: !stepper.has_fused_optimizer(),
        ..stepper.driver().conditions()
    });
    intent.wants_loss = matches!(request, Request::Deferred(_));
    intent.timing = match mode {
        StepMode::Waiting(reason) => Timing::Now(reason),
        StepMode::Deferred if intent.joining => Timing::Follows,
        StepMode::Deferred => Timing::Deferred,
    };
    intent
}

/// The position of the stepper with the most gradients. Only its buckets overlap with backward.
fn leader<S: Stepper + ?Sized>(steppers: &[&mut S]) -> usize {
    let bytes = |position: &usize| {
        let catalog = &steppers[*position].driver().layout().catalog;
        catalog.with_role(Role::Trainable).map(|index| catalog[index].bytes()).sum::<usize>()
    };
    match steppers.len() {
        1 => 0,
        count => (0..count).max_by_key(bytes).expect("there is at least one"),
    }
}

/// With the leader first.
fn members<'a, S: Stepper + ?Sized>(steppers: &'a mut [&mut S], leader: usize) -> Vec<Member<'a>> {
    let mut members: Vec<_> = steppers.iter_mut().map(|stepper| stepper.member()).collect();
    members.swap(0, leader);
    members
}

/// Returns true if this step can be saved after a fault.
fn secure<S: Stepper + ?Sized>(steppers: &[&mut S]) -> Result<bool> {
    let mut members: Vec<_> =
        steppers.iter().filter_map(|stepper| Some((stepper.guarded()?, stepper.driver()))).collect();
    members.sort_by_key(|(guarded, _)| guarded.position);
    let Some((Guarded { guard, .. }, first)) = members.first().copied() else { return Ok(false) };
    let of_this_run = members.iter().filter(|(guarded, _)| Arc::ptr_eq(&guarded.guard, guard));
    let buffers: Vec<_> = of_this_run.map(|(_, driver)| driver.buffers()).collect();
    let is_secured = lock(guard).secure(first.comm(), first.steps(), &buffers, first.is_unconfirmed())?;
    Ok(is_secured && buffers.len() == members.len())
}
